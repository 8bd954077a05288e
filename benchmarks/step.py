"""Time single steps on a GPU, with no scheduler or HTTP around them, beside their floors.

Usage: python -m benchmarks.step MODEL [--attention-backend NAME] [--profile] [--speculative-algorithm NGRAM]
"""

import argparse
import time

import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.model_runner.build import build_runner
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.registry import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.draft_length import depths_for
from baton_runtime.scheduler.output import LAST_SAMPLED, ScheduledBatch, Verification
from benchmarks.floors import device_rates, floor_ms, step_work

GREEDY = SamplingParams(1)
SAMPLED = {
    "temperature 0.7 and top-p 0.9": SamplingParams(1, temperature=0.7, top_p=0.9),
    "top-k 20 too": SamplingParams(1, temperature=0.7, top_p=0.9, top_k=20),
}
# sequences, their length, the tokens that each computes
CASES = [(1, 1152, 1), (8, 1152, 1), (64, 1152, 1), (256, 256, 1), (1, 128, 128), (1, 1024, 1024),
         (8, 1024, 1024), (1, 8192, 8192)]  # fmt: skip
VERIFIED = [(1, 1152), (1, 7168), (8, 1152), (32, 1152)]


def step_of(
    runner: ModelRunner, sequences: int, length: int, count: int, params: SamplingParams
) -> ScheduledBatch:
    """Runs it once, so that the runner knows its pages, and returns it without them."""
    rows, pages = list(range(sequences)), -(-length // runner.limits.page_size)
    tokens = torch.randint(runner.limits.vocab_size, (sequences * count,)).tolist()
    step = ScheduledBatch(
        rows, [length] * sequences, [count] * sequences, tokens, sequences if count == 1 else 0
    )
    step.new_pages = [(row, 0, 0, list(range(row * pages, (row + 1) * pages))) for row in rows]
    step.new_params = [(row, params) for row in rows]
    step.new_states = [(row, row, 0, 0) for row in rows]
    runner.execute_model(step)()
    step.new_pages, step.new_params, step.new_states = [], [], []
    return step


def verification_of(runner: ModelRunner, sequences: int, length: int, depth: int) -> ScheduledBatch:
    """A step that drafts and verifies, which has run once from `length`. It has room for 40 more."""
    step = step_of(runner, sequences, length + 41 * (depth + 1), 1, GREEDY)
    known = torch.randint(runner.limits.vocab_size, (length - 1,)).tolist()
    step.verification = Verification(depth, [(row, length - 1, known) for row in step.rows])
    runner.execute_model(step)()
    step.verification, step.tokens = Verification(depth), [LAST_SAMPLED] * sequences
    return step


def print_verifying(runner: ModelRunner) -> None:
    for sequences, length in VERIFIED:
        ordinary, _ = milliseconds(runner, step_of(runner, sequences, length, 1, GREEDY), 30)
        line = f"{sequences:4} of {length:4} tokens: {ordinary:.3f} ms ordinary"
        for depth in depths_for(runner.limits.drafts, sequences):
            whole, launch = milliseconds(runner, verification_of(runner, sequences, length, depth), 30)
            line += f"; {depth} drafts {whole:.3f} ({whole / ordinary:.2f} times, launch {launch:.2f})"
        print(line, flush=True)


def milliseconds(runner: ModelRunner, step: ScheduledBatch, repeats: int) -> tuple[float, float]:
    """Of a step when two are in flight, and of the CPU's part in launching one."""
    wait, launches = runner.execute_model(step), []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        previous, wait = wait, runner.execute_model(step)
        launches.append((began, time.perf_counter() - began))
        previous()
    wait()
    return 1000 * (launches[-1][0] - launches[1][0]) / (repeats - 1), 1000 * min(t for _, t in launches)


def print_kernels(runner: ModelRunner, step: ScheduledBatch) -> None:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        runner.execute_model(step)()
    for kernel in sorted(profile.key_averages(), key=lambda k: -k.device_time_total)[:11]:
        print(f"    {kernel.device_time_total:9.0f} us {kernel.count:4} x {kernel.key[:70]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", action="store_true", help="list each step's costliest kernels")
    EngineOptions.add_flags(parser)
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("error: this benchmark needs a CUDA GPU")
    rates = device_rates()
    print(f"a copy moves {rates.bytes / 1e12:.2f} TB/s; a product does {rates.operations / 1e12:.0f} TFLOP/s")
    torch.cuda.empty_cache()
    options, checkpoint = EngineOptions.from_flags(flags), Checkpoint(flags.model, None)
    config = read_config(checkpoint.config, options.context_length, options.model_impl)
    runner = build_runner(config, checkpoint.weight_files(), options, torch.device("cuda:0"), 1, samples=True)
    print(f"{flags.model} on {torch.cuda.get_device_name()}, with {runner.attention.name} attention")
    pool = sum(layer.nbytes for layers in runner.pool.layers.values() for layer in layers)
    held = torch.cuda.memory_allocated() - pool
    print(f"the weights and all other tensors but the KV pool take {held / 1e9:.2f} GB")
    for sequences, length, count in reversed(CASES):  # prefills first, so that decodes read real KV
        step = step_of(runner, sequences, length, count, GREEDY)
        whole, launch = milliseconds(runner, step, 30 if count == 1 else 3)
        line = f"{sequences:4} x {count:4} of {length:4} tokens: {whole:8.3f} ms (launch {launch:.2f})"
        floor, bound = floor_ms(step_work(runner, config, sequences, length, count), rates)
        line += f", floor {floor:.3f} by {bound} ({floor / whole:.0%})"
        if count == 1:
            for name, params in SAMPLED.items():
                sampled, _ = milliseconds(runner, step_of(runner, sequences, length, count, params), 30)
                line += f", {sampled:.3f} with {name}"
        print(line, flush=True)
    if drafts := runner.limits.drafts:
        print_verifying(runner)
        if flags.profile:
            print(f"1 x {drafts} drafts:")
            print_kernels(runner, verification_of(runner, *VERIFIED[0], drafts))
    for case in CASES if flags.profile else ():  # last, because the profiler slows all later launches
        print("{0} x {2} of {1} tokens:".format(*case))
        print_kernels(runner, step_of(runner, *case, GREEDY))


if __name__ == "__main__":
    main()
