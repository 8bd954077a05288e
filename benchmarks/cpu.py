"""Concurrent streams on the CPU, through HTTP, beside transformers' batched `generate` in this process.

Usage: python -m benchmarks.cpu [MODEL] [--streams 16] [--prompt 128] [--output 128]
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from tests.support.models.checkpoints import SMOLLM, reference
from tests.support.processes.deployment import Deployment

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--output", type=int, default=128)
    flags = parser.parse_args()
    model, cores = reference(flags.model), len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)

    def rate(run: Callable[[list[list[int]]], object]) -> float:
        prompts = [random.choices(range(10, 500), k=flags.prompt) for _ in range(flags.streams)]
        began = time.perf_counter()
        run(prompts)
        return flags.streams * flags.output / (time.perf_counter() - began)

    def generate(prompts: list[list[int]]) -> None:
        ids = torch.tensor(prompts)
        lengths = {"min_new_tokens": flags.output, "max_new_tokens": flags.output}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    def stream(prompts: list[list[int]]) -> None:
        with ThreadPoolExecutor(flags.streams) as threads:
            list(threads.map(lambda prompt: list(service.stream(prompt, flags.output)), prompts))

    with tempfile.TemporaryDirectory() as folder, Deployment(folder, flags.model) as service:
        service.add_worker("decode", environment={"OMP_NUM_THREADS": str(cores)})
        service.wait_ready()
        rounds = [(rate(stream), rate(generate)) for _ in range(ROUNDS)]
    for name, rates in zip(("Baton", "transformers"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: {statistics.median(rates):.0f} tokens/s, the median of {[round(r) for r in rates]}")


if __name__ == "__main__":
    main()
