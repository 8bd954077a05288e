"""What speculation costs when its drafts are useless: tokens a second through the scheduler and the runner.

Usage: python -m benchmarks.useless_drafts MODEL [ALGORITHM=DRAFT ...] [--device cpu] [ENGINE FLAGS]

Give it a model and drafters with random weights. NGRAM is always measured. Each run has a new scheduler.
"""

import argparse
import gc
import random
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.model_runner import build
from baton_runtime.model_runner.devices import choose_device
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.registry import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.request import Request
from tests.support.runners.in_process import scheduler_for

# Any colder, and a random model falls into loops that NGRAM guesses. Any hotter, and shared noise decides.
TEMPERATURE = 0.4


@dataclass
class Run:
    prompts: float  # seconds until every request has a token
    rate: float  # tokens a second from then on
    summary: str


def measure(runner: ModelRunner, batch: int, prompt: int, output: int) -> Run:
    """As in a worker, another thread launches the steps, and two are in flight."""
    limits, rng, scheduler = runner.limits, random.Random(batch), scheduler_for(runner.limits)
    for seed in range(batch):
        tokens = rng.choices(range(limits.vocab_size), k=prompt)
        params = SamplingParams(output, TEMPERATURE, seed=seed)
        scheduler.add(last := Request.for_generation(tokens, [], params, limits.context_length))
    in_flight: deque[Future[Any]] = deque()
    began, decoding, before, verified = time.perf_counter(), 0.0, 0, 0
    with ThreadPoolExecutor(1, initializer=choose_device, initargs=(str(runner.device),)) as launcher:
        while scheduler.waiting or scheduler.num_active:
            while scheduled := scheduler.schedule():
                steps = scheduled.batches
                in_flight.append(launcher.submit(runner.execute_model, steps[0]))
                verified += bool(steps[0].verification)
            scheduler.commit([in_flight.popleft().result()()])
            if not decoding and len(last.tokens) > prompt:
                decoding, before = time.perf_counter(), scheduler.generated_tokens
        rate = (scheduler.generated_tokens - before) / (time.perf_counter() - decoding)
    accepted = (
        f"{planner.accepted_draft_tokens} of {planner.draft_tokens}"
        if (planner := scheduler.speculation)
        else "no"
    )
    return Run(decoding - began, rate, f"{verified} steps verified, {accepted} drafts accepted")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="*", metavar="ALGORITHM=DRAFT")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--output", type=int, default=512, help="tokens")
    EngineOptions.add_flags(parser)
    flags = parser.parse_args()
    device, checkpoint, most = choose_device(flags.device), Checkpoint(flags.model, None), max(flags.batches)
    length = flags.prompt + flags.output
    sizes = {"max_running_requests": most, "max_total_tokens": (most + 1) * (length + 64)}
    config, build_model, built = read_config(checkpoint.config, length), build.build_model, []

    def build_once(*given: Any) -> Any:
        """Later runners get the first one's model, and a loader that does nothing."""
        if built:
            return built[0], mock.Mock()
        model, loader = build_model(*given)
        built.append(model)
        return model, loader

    print(f"{flags.model} on {torch.cuda.get_device_name() if device.type == 'cuda' else 'a CPU'}")
    baselines: dict[int, Run] = {}
    for drafter in ["NONE", "NGRAM", *flags.drafters]:
        began, (algorithm, _, path) = time.perf_counter(), drafter.partition("=")
        drafting = {"speculative_algorithm": algorithm, "speculative_draft_model_path": path or None}
        own = EngineOptions.from_flags(flags).model_copy(update=sizes | drafting)
        with mock.patch.object(build, "build_model", build_once):
            runner = build.build_runner(config, checkpoint.weight_files(), own, device, 1, samples=True)
        measure(runner, min(2, most), flags.prompt, min(16, flags.output))  # warms up
        gc.collect()
        print(f"{algorithm}, ready in {time.perf_counter() - began:.1f} s", flush=True)
        for batch in flags.batches:
            run = measure(runner, batch, flags.prompt, flags.output)
            base = baselines.setdefault(batch, run)
            print(
                f"{batch:5} requests: {run.rate:8.1f} tokens/s ({run.rate / base.rate - 1:+.1%}); prompts "
                f"{1000 * run.prompts:.0f} ms ({run.prompts / base.prompts - 1:+.0%}); {run.summary}",
                flush=True,
            )


if __name__ == "__main__":
    main()
