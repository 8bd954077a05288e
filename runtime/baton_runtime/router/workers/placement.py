"""The cost model that picks a worker by its cached prefix and its load. No I/O and no clock."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from xxhash import xxh3_64_intdigest

from baton_runtime.load import WorkerLoad
from baton_runtime.protocol.messages import LoadReport
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.cache_index import CacheIndex, WorkerCache
from baton_runtime.router.workers.worker_adapters import WorkerAdapters

# Costs are in prompt tokens computed. Waiting behind a token delays this request alone, while computing
# one again also delays those behind it and takes cache from them: so waiting counts for less.
PENDING_TOKEN_COST = 0.1
REQUEST_COST = 256
# Copying an adapter to the device pauses every stream there, and may evict one that is then missed.
ADAPTER_LOAD_COST = 1024
# The lead that a request's `prompt_cache_key` gives one worker, in multiples of what the request adds to it.
KEY_LEAD = 2
# However much it has cached, a worker gets no more while it is this far above the mean.
MAX_LOAD_RATIO = 1.5
MAX_LOAD_SLACK = 4
OVERLOADED_SECONDS = 2.0
RATE_MEMORY = 0.98  # for each report, so a rate is that of the last dozen busy seconds

BlockHashes = Callable[[int], Sequence[int]]  # a prompt's, for a given block size


class WorkerView:
    """One router's view of one worker: its last report, corrected by what this router has done since.

    Other routers' requests show in the reports, so routers need not know of each other.
    """

    def __init__(self, info: WorkerInfo, index: CacheIndex) -> None:
        self.info = info
        self.load = WorkerLoad()
        self.adapters = WorkerAdapters(info)
        self.cache = WorkerCache(info, index)
        self._own_requests = 0
        self.other_requests = 0  # those of other routers
        self._unreported_tokens = 0
        self._busy_tokens = self._busy_seconds = 0.0
        self._reported_at = 0.0

    @property
    def requests(self) -> int:
        return self._own_requests + self.other_requests

    @property
    def free_capacity(self) -> int:
        return max(self.info.max_running + self.info.max_queued - self.requests, 0)

    @property
    def pending_tokens(self) -> int:
        return self.load.pending_tokens + self._unreported_tokens

    @property
    def overloaded(self) -> bool:
        """Whether a prefill worker is full, or its backlog is long at the rate it has shown.

        Only its reports count. What was claimed for it may wait long on a decode worker, or never come.
        """
        full = self.load.running + self.load.waiting >= self.info.max_running + self.info.max_queued
        if self._busy_seconds < OVERLOADED_SECONDS / 2 or not self._busy_tokens:
            return full
        rate = self._busy_tokens / self._busy_seconds
        return full or self.load.pending_tokens > OVERLOADED_SECONDS * rate

    @property
    def short_of_states(self) -> bool:
        """Whether one more request would wait for a state slot. `max_running` is what the slots allow."""
        total = self.info.states_total
        return bool(total) and (self.requests >= self.info.max_running or self.load.states_in_use >= total)

    def claim(self, block_hashes: Sequence[int], tokens: int, adapter_id: str = "") -> None:
        """Count a request that is being sent there, until `release`."""
        self._own_requests += 1
        if adapter_id:
            self.adapters.pooled.add(adapter_id)
        self._unreported_tokens += tokens - self.cache.tokens(block_hashes)
        self.cache.expect(block_hashes)

    def release(self, block_hashes: Sequence[int]) -> None:
        self._own_requests -= 1
        self.cache.release(block_hashes)

    def update(self, report: LoadReport, now: float) -> None:
        load = report.load
        computed = load.prefill_tokens - self.load.prefill_tokens
        # Only a backlog that outlasted the interval shows its rate; otherwise it may have idled.
        if load.pending_tokens and self.load.pending_tokens > computed:
            self._busy_tokens = RATE_MEMORY * self._busy_tokens + computed
            self._busy_seconds = RATE_MEMORY * self._busy_seconds + now - self._reported_at
        self.load, self._reported_at = load, now
        self.adapters.update(report)
        self.other_requests = max(load.running + load.waiting - self._own_requests, 0)
        self._unreported_tokens = 0
        self.cache.update(report)


V = TypeVar("V", bound=WorkerView)


def choose(
    views: Sequence[V], block_hashes: BlockHashes, rng: random.Random, adapter_id: str = "", key: bytes = b""
) -> V:
    """The cheapest worker for a prompt. Those with the same `key` go to the same worker if they can."""
    if len(views) == 1:
        return views[0]
    limit = MAX_LOAD_RATIO * sum(view.requests for view in views) / len(views) + MAX_LOAD_SLACK
    values = {
        view: view.cache.value(block_hashes(view.info.block_tokens))
        for view in views
        if view.requests <= limit
    }
    best, *others = sorted(values.values(), reverse=True)
    home = max(values, key=partial(_rendezvous, key)) if key else None
    if home and values[home] < best - REQUEST_COST:
        home = None  # the prompt's KV is known to be elsewhere

    def cost(view: V) -> float:
        load = REQUEST_COST * view.requests + PENDING_TOKEN_COST * view.pending_tokens
        if adapter_id and adapter_id not in view.adapters.pooled:
            load += ADAPTER_LOAD_COST
        size = view.info.block_tokens
        added = REQUEST_COST + PENDING_TOKEN_COST * len(block_hashes(size)) * size
        if view is home:
            return load - values[view] - KEY_LEAD * added
        # Routers that see the same reports would all rush to the same worker. Noise of up to what one such
        # request adds to the load spreads them over near ties. It never takes a conversation from its worker.
        has_most = others and values[view] > others[0]
        return load - values[view] + (0 if has_most else rng.uniform(0, added))

    return min(values, key=cost)


def _rendezvous(key: bytes, view: WorkerView) -> int:
    """The worker for which this is highest is the same on every router, and seldom changes as others come."""
    return xxh3_64_intdigest(key + view.info.incarnation.encode())
