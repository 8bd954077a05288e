"""How fast pages move between the KV pool and the host cache, beside one plain copy of pinned memory.

Usage: python benchmarks/host_cache.py [--gib N]

It needs no weights. The pages are scattered over the pool, and their slots lie in runs of 512 tokens, as
those of a conversation's turns do. Without a GPU it runs on the CPU, where the figures mean little.
"""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from statistics import median
from typing import Any

import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_transfer.tiers.budget import GIB, HostBudget
from baton_runtime.kv_transfer.tiers.commands import AddSegment, CopySlots, DropSegments, TierCommand
from baton_runtime.kv_transfer.tiers.rank_tiers import RankTiers, plan_host_cache
from baton_runtime.model_runner.devices import choose_device
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.protocol.worker_info import KVRegion

PAGE_SIZE, RUN_PAGES, ROUNDS = 16, 32, 5
SHAPES = {
    "Llama 3 8B": tuple(KVRegion(name, (0, 32), (0, 8), 128, "bfloat16") for name in "kv"),
    "The same, one of 8 ranks, FP8": tuple(
        KVRegion(name, (0, 32), (0, 1), 128, "float8_e4m3fn") for name in "kv"
    ),
    "DeepSeek V3": (KVRegion("latent", (0, 61), (0, 1), 576, "bfloat16"),),
}


def serve(tiers: RankTiers, command: TierCommand) -> Any:
    """On the threads and streams that a worker uses."""
    answers: SimpleQueue[Any] = SimpleQueue()
    tiers.serve(command, answers.put)
    return answers.get()


def seconds_of(work: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    return median([once() for _ in range(ROUNDS + 1)][1:])


def plain_rates(size: int, device: torch.device) -> tuple[float, float]:
    """To the device and from it, in GB/s."""
    on_host = torch.zeros(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
    on_device = torch.zeros(size, dtype=torch.uint8, device=device)
    loading = seconds_of(partial(on_device.copy_, on_host, non_blocking=True))
    return size / loading / 1e9, size / seconds_of(partial(on_host.copy_, on_device, non_blocking=True)) / 1e9


def measure(
    regions: tuple[KVRegion, ...], size: int, device: torch.device
) -> tuple[float, float, float, float]:
    """In GB/s: loading, writing, and taking memory on one thread. Then the ms that pinning a segment took."""
    page_bytes = PAGE_SIZE * sum(region.token_bytes for region in regions)
    kernels = Kernels()
    if device.type == "cuda":
        from baton_runtime.kernels.fused import FusedKernels

        kernels = FusedKernels(device)
    pool = KVPool(regions, size // page_bytes, PAGE_SIZE, device, kernels)
    plan = plan_host_cache(pool, budget := HostBudget(size), 0, list)
    assert plan
    run = partial(serve, RankTiers(pool, plan, budget, None))
    slots, began = plan.pages.slots, time.perf_counter()
    segments = list(range(-(-slots // plan.pages.segment_slots)))
    stalls = [run(AddSegment(False, number)) for number in segments]
    growing = time.perf_counter() - began
    starts = range(0, slots, RUN_PAGES)
    # Every other run, so that no two are neighbours, and then the rest.
    halves = [
        [slot for at in starts[odd::2] for slot in range(at, min(slots, at + RUN_PAGES))] for odd in (0, 1)
    ]
    pages = random.sample(range(slots), slots)

    def copy(to_device: bool) -> None:
        for half in filter(None, halves):
            run(CopySlots(False, [pages[slot] for slot in half], half, to_device))

    writing, loading = (seconds_of(partial(copy, to_device)) for to_device in (False, True))
    run(DropSegments(False, segments))
    gigabytes = slots * page_bytes / 1e9
    return gigabytes / loading, gigabytes / writing, gigabytes / growing, 1000 * median(stalls)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=float, default=2, help="of KV for each shape")
    size, device = int(parser.parse_args().gib * GIB), choose_device("auto")
    plain_load, plain_write = plain_rates(min(size, GIB), device)
    print(f"A plain copy on {device}: {plain_load:.1f} GB/s to the device, {plain_write:.1f} GB/s from it\n")
    print("| Pages of | Loading | Of a plain copy | Writing | Growing, one thread | Pinning a segment |")
    print("| --- " * 6 + "|")
    for name, regions in SHAPES.items():
        load, write, growth, stall = measure(regions, size, device)
        cells = f"{load:.1f} GB/s | {load / plain_load:.0%} | {write:.1f} GB/s | {growth:.1f} GB/s"
        print(f"| {name} | {cells} | {stall:.1f} ms |", flush=True)


if __name__ == "__main__":
    main()
