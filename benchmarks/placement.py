"""Replay a trace through the routers' placement code, on simulated workers.

    python benchmarks/placement.py conversation_trace.jsonl

The trace is in the format of Mooncake's FAST 2025 release (github.com/kvcache-ai/Mooncake, Apache-2.0):
a JSON object a line, with `timestamp` in ms, `input_length`, `output_length` and `hash_ids`, one id
for each block of 512 tokens.

A simulated worker has an LRU prefix cache, computes one prompt at a time at a fixed rate, decodes at a
fixed time per token, and reports to every router four times a second. Its host cache and the store are LRU
too, and get a copy of all that it computes.
"""

import argparse
import heapq
import itertools
import random
import statistics
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from operator import add
from pathlib import Path
from typing import NamedTuple

from baton_runtime.load import TierLoad, WorkerLoad
from baton_runtime.protocol.messages import VERSION, CacheChanges, LoadReport
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.cache_index import CacheIndex
from baton_runtime.router.workers.placement import WorkerView, choose
from baton_runtime.tools.bench.traces import BLOCK_TOKENS, TraceError, read_trace

PREFILL_TOKENS_PER_SECOND = 12_000
# Llama 3 8B has 128 KiB of KV for each token. These are 20 GB/s over PCIe, and 3 GB/s over TCP.
HOST_TOKENS_PER_SECOND, STORE_TOKENS_PER_SECOND = 150_000, 23_000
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
    hit_rates: list[float]  # of the device, the host and the store
    imbalance: dict[str, float]  # the busiest worker over the mean, by each measure of load
    ttft_p95: float

    @property
    def hit_rate(self) -> float:
        return sum(self.hit_rates)


class TierBlocks(NamedTuple):
    device: int  # of each worker, as is `host`
    host: int = 0
    store: int = 0


class Cache:
    """One tier."""

    def __init__(self, blocks: int) -> None:
        self.capacity = blocks
        self.blocks: OrderedDict[int, None] = OrderedDict()
        self._changes: dict[int, bool] = {}

    def reach(self, block_hashes: list[int], start: int = 0) -> int:
        return start + sum(1 for _ in itertools.takewhile(self.blocks.__contains__, block_hashes[start:]))

    def add(self, block_hashes: list[int]) -> None:
        if not self.capacity:
            return
        for block_hash in reversed(block_hashes):  # so that a prefix outlives what follows it
            if block_hash not in self.blocks:
                self._changes[block_hash] = True
            self.blocks[block_hash] = None
            self.blocks.move_to_end(block_hash)
        while len(self.blocks) > self.capacity:
            self._changes[self.blocks.popitem(last=False)[0]] = False

    def take_changes(self) -> CacheChanges:
        changes, self._changes = self._changes, {}
        return CacheChanges([d for d in changes if changes[d]], [d for d in changes if not changes[d]])


class Worker:
    def __init__(self, sizes: TierBlocks, store: Cache) -> None:
        self.tiers = Cache(sizes.device), Cache(sizes.host), store
        self.running = 0
        self.busy_until = 0.0
        self.totals = {"requests": 0, "computed tokens": 0, "output tokens": 0}
        self._in_store: list[int] = []

    def use(self, block_hashes: list[int]) -> list[int]:
        """Cache a prompt, and return how many of its tokens each tier gave."""
        ends = [0]
        for tier in self.tiers:
            ends.append(tier.reach(block_hashes, ends[-1]))
        device, host, store = self.tiers
        device.add(block_hashes)
        host.add(block_hashes)
        if store.capacity:  # it sees no use of what the worker had itself, and tells nobody what it evicts
            store.add(block_hashes[ends[2] :])
            self._in_store += block_hashes[ends[2] :]
        return [(end - start) * BLOCK_TOKENS for start, end in itertools.pairwise(ends)]

    def report(self, now: float) -> LoadReport:
        computed, (device, host, store) = self.totals["computed tokens"], self.tiers
        load = WorkerLoad(
            running=self.running,
            pending_tokens=round(max(self.busy_until - now, 0) * PREFILL_TOKENS_PER_SECOND),
            prefill_tokens=computed,
            prefill_seconds=computed / PREFILL_TOKENS_PER_SECOND,
            host=TierLoad(tokens_per_second=HOST_TOKENS_PER_SECOND) if host.capacity else None,
            store=TierLoad(tokens_per_second=STORE_TOKENS_PER_SECOND) if store.capacity else None,
        )
        changes, written, self._in_store = device.take_changes(), CacheChanges(self._in_store), []
        return LoadReport(load, changes.cached, changes.evicted, host=host.take_changes(), store=written)


def simulate(
    trace: list[Request], workers: int, sizes: TierBlocks, routers: int, *, decodes: bool, seed: int = 0
) -> Result:
    """With no routers, requests go round robin. Workers that do not decode are prefill workers."""
    rng, store = random.Random(seed), Cache(sizes.store)
    pool = [Worker(sizes, store) for _ in range(workers)]
    views = [[WorkerView(INFO, index) for _ in pool] for index in [CacheIndex() for _ in range(routers)]]
    events: list[tuple[float, int, Callable[[], None]]] = []
    order = itertools.count()
    hits, ttfts = [0, 0, 0], []

    def at(moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(events, (moment, next(order), action))

    def report(index: int, now: float) -> None:
        message = pool[index].report(now)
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
        _, from_host, from_store = cached = worker.use(request.block_hashes)
        hits = [*map(add, hits, cached)]
        computed = request.prompt_tokens - sum(cached)
        loaded_at = request.at + from_host / HOST_TOKENS_PER_SECOND + from_store / STORE_TOKENS_PER_SECOND
        seconds = computed / PREFILL_TOKENS_PER_SECOND
        first_token_at = max(worker.busy_until, loaded_at) + seconds
        worker.busy_until = max(worker.busy_until, request.at) + seconds  # others compute while it loads
        ttfts.append(first_token_at - request.at)
        worker.running += 1
        for measure, amount in zip(worker.totals, (1, computed, request.output_tokens), strict=True):
            worker.totals[measure] += amount
        decoding = decodes * request.output_tokens * SECONDS_PER_OUTPUT_TOKEN
        at(first_token_at + decoding, partial(finish, worker, view, request.block_hashes))

    loads = {measure: [worker.totals[measure] for worker in pool] for measure in pool[0].totals}
    imbalance = {measure: max(amounts) / statistics.mean(amounts) for measure, amounts in loads.items()}
    prompts = sum(request.prompt_tokens for request in trace)
    return Result([each / prompts for each in hits], imbalance, statistics.quantiles(ttfts, n=20)[-1])


def pooled_hit_rate(trace: list[Request], blocks: int) -> float:
    worker = Worker(TierBlocks(blocks), Cache(0))
    return sum(worker.use(r.block_hashes)[0] for r in trace) / sum(r.prompt_tokens for r in trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--cache-tokens", type=int, nargs="+", default=[500_000, 2_000_000], help="a worker")
    parser.add_argument("--host-tokens", type=int, default=0, help="a worker's host cache")
    parser.add_argument("--store-tokens", type=int, default=0, help="the store that all share")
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
    unlimited = pooled_hit_rate(trace, sum(len(request.block_hashes) for request in trace))
    for tokens in flags.cache_tokens:
        sizes = TierBlocks(*(n // BLOCK_TOKENS for n in (tokens, flags.host_tokens, flags.store_tokens)))
        pooled = pooled_hit_rate(trace, max(flags.workers * max(sizes.device, sizes.host), sizes.store))
        print(f"\n{flags.workers} workers with {tokens:,} tokens on the device")
        print(f"one pooled cache of the largest tier hits {pooled:.1%}, and an unlimited one {unlimited:.1%}")
        columns = "hit rate   device     host    store   pooled  unlimited  TTFT p95"
        print(f"{'':27}{columns}  busiest worker over the mean")
        cases = [("round robin", 0, True)] + [
            (f"{role}, {routers} router{'s' * (routers > 1)}", routers, role == "unified")
            for role in ("unified", "prefill pool")
            for routers in (1, 4)
        ]
        for name, routers, decodes in cases:
            result = simulate(trace, flags.workers, sizes, routers, decodes=decodes, seed=flags.seed)
            loads = ", ".join(f"{ratio:.2f} in {measure}" for measure, ratio in result.imbalance.items())
            shares = [result.hit_rate / best if best else 1 for best in (pooled, unlimited)]
            rates = "".join(f"{rate:9.1%}" for rate in (result.hit_rate, *result.hit_rates, shares[0]))
            print(f"{name:26}{rates}{shares[1]:11.1%}{result.ttft_p95:8.1f} s  {loads}")


if __name__ == "__main__":
    main()
