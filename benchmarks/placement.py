"""Replay a trace through the routers' placement code, on simulated workers.

    python benchmarks/placement.py conversation_trace.jsonl

The trace is in the format of Mooncake's FAST 2025 release (github.com/kvcache-ai/Mooncake, Apache-2.0):
a JSON object a line, with `timestamp` in ms, `input_length`, `output_length` and `hash_ids`, one id
for each block of 512 tokens.

A simulated worker has an LRU prefix cache, computes one prompt at a time at a fixed rate, decodes at a
fixed time per token, and reports to every router four times a second.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from baton_runtime.load import WorkerLoad
from baton_runtime.protocol.messages import VERSION, LoadReport
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.placement import WorkerView, choose
from baton_runtime.tools.bench.traces import BLOCK_TOKENS, TraceError, read_trace

PREFILL_TOKENS_PER_SECOND = 12_000
SECONDS_PER_OUTPUT_TOKEN = 0.03
REPORT_SECONDS = 0.25

INFO = WorkerInfo(
    VERSION, "", "decode", "", 0, "", 0, "", "", "", False, 1 << 20, 1, 16, 1, BLOCK_TOKENS, 256, 256, ()
)


class Request(NamedTuple):
    at: float
    prompt_tokens: int
    output_tokens: int
    block_hashes: list[int]


class Result(NamedTuple):
    hit_rate: float
    imbalance: dict[str, float]  # the busiest worker over the mean, by each measure of load
    ttft_p95: float


class Cache:
    def __init__(self, blocks: int) -> None:
        self._capacity = blocks
        self._blocks: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[int, bool] = {}

    def use(self, block_hashes: list[int]) -> int:
        """Store a prompt, and return how many of its tokens were there."""
        hits = sum(1 for _ in itertools.takewhile(self._blocks.__contains__, block_hashes))
        for block_hash in reversed(
            block_hashes
        ):  # so that a prefix outlives what follows it, as in a radix tree
            self._blocks[block_hash] = None
            self._blocks.move_to_end(block_hash)
        self._changes.update(dict.fromkeys(block_hashes[hits:], True))
        while len(self._blocks) > self._capacity:
            self._changes[self._blocks.popitem(last=False)[0]] = False
        return hits * BLOCK_TOKENS

    def report(self, load: WorkerLoad) -> LoadReport:
        changes, self._changes = self._changes, {}
        return LoadReport(load, [d for d in changes if changes[d]], [d for d in changes if not changes[d]])


class Worker:
    def __init__(self, blocks: int) -> None:
        self.cache = Cache(blocks)
        self.running = 0
        self.busy_until = 0.0
        self.totals = {"requests": 0, "computed tokens": 0, "output tokens": 0}


def simulate(
    trace: list[Request], workers: int, blocks: int, routers: int, *, decodes: bool, seed: int = 0
) -> Result:
    """With no routers, requests go round robin. Workers that do not decode are prefill workers."""
    rng = random.Random(seed)
    pool = [Worker(blocks) for _ in range(workers)]
    views = [[WorkerView(INFO) for _ in pool] for _ in range(routers)]
    events: list[tuple[float, int, Callable[[], None]]] = []
    order = itertools.count()
    hits, ttfts = 0, []

    def at(moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(events, (moment, next(order), action))

    def report(index: int, now: float) -> None:
        worker = pool[index]
        pending = round(max(worker.busy_until - now, 0) * PREFILL_TOKENS_PER_SECOND)
        message = worker.cache.report(WorkerLoad(running=worker.running, pending_tokens=pending))
        for router in views:
            router[index].update(message, now)
        at(now + REPORT_SECONDS, partial(report, index, now + REPORT_SECONDS))

    def finish(worker: Worker, view: WorkerView | None, block_hashes: list[int]) -> None:
        worker.running -= 1
        if view:
            view.release(block_hashes)

    for index in range(workers):
        offset = rng.uniform(0, REPORT_SECONDS)
        at(offset, partial(report, index, offset))
    for number, request in enumerate(trace):
        while events[0][0] <= request.at:
            heapq.heappop(events)[2]()
        index, view = number % workers, None
        if views:
            router = rng.choice(views)
            view = choose(router, {BLOCK_TOKENS: request.block_hashes}.__getitem__, rng)
            view.claim(request.block_hashes, request.prompt_tokens)
            index = router.index(view)
        worker = pool[index]
        cached = worker.cache.use(request.block_hashes)
        hits += cached
        computed = request.prompt_tokens - cached
        worker.busy_until = max(worker.busy_until, request.at) + computed / PREFILL_TOKENS_PER_SECOND
        ttfts.append(worker.busy_until - request.at)
        worker.running += 1
        for measure, amount in zip(worker.totals, (1, computed, request.output_tokens), strict=True):
            worker.totals[measure] += amount
        decoding = decodes * request.output_tokens * SECONDS_PER_OUTPUT_TOKEN
        at(worker.busy_until + decoding, partial(finish, worker, view, request.block_hashes))

    loads = {measure: [worker.totals[measure] for worker in pool] for measure in pool[0].totals}
    imbalance = {measure: max(amounts) / statistics.mean(amounts) for measure, amounts in loads.items()}
    prompts = sum(request.prompt_tokens for request in trace)
    return Result(hits / prompts, imbalance, statistics.quantiles(ttfts, n=20)[-1])


def pooled_hit_rate(trace: list[Request], blocks: int) -> float:
    cache = Cache(blocks)
    return sum(cache.use(request.block_hashes) for request in trace) / sum(r.prompt_tokens for r in trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[500_000, 2_000_000], help="a worker")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    try:
        rows = read_trace(flags.trace)
    except TraceError as error:
        parser.error(str(error))
    # An id stands for its whole prefix, as a block hash does. Only whole blocks are cached.
    trace = [
        Request(
            row.at, row.prompt_tokens, row.output_tokens, [*row.blocks[: row.prompt_tokens // BLOCK_TOKENS]]
        )
        for row in rows
    ]
    for tokens in flags.cache_tokens:
        blocks = tokens // BLOCK_TOKENS
        pooled = pooled_hit_rate(trace, flags.workers * blocks)
        print(f"\n{flags.workers} workers of {tokens:,} tokens; one pooled cache hits {pooled:.1%}")
        print(f"{'':32}hit rate  of pooled  TTFT p95  busiest worker over the mean")
        cases = [("round robin", 0, True)] + [
            (f"{role}, {routers} router{'s' * (routers > 1)}", routers, role == "unified")
            for role in ("unified", "prefill pool")
            for routers in (1, 4)
        ]
        for name, routers, decodes in cases:
            result = simulate(trace, flags.workers, blocks, routers, decodes=decodes, seed=flags.seed)
            loads = ", ".join(f"{ratio:.2f} in {measure}" for measure, ratio in result.imbalance.items())
            share = result.hit_rate / pooled if pooled else 1
            print(f"{name:32}{result.hit_rate:8.1%}{share:11.1%}{result.ttft_p95:8.1f} s  {loads}")


if __name__ == "__main__":
    main()
