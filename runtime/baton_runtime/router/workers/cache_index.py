"""The cache index: which prefixes each worker has, and in which tier. No I/O and no clock."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from baton_runtime.load import TierLoad, WorkerLoad
from baton_runtime.protocol.block_hash import SNAPSHOT_MARK, snapshot_hash
from baton_runtime.protocol.messages import LoadReport
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.block_table import BlockTable, HashArray

# Pages beyond a hybrid model's last snapshot save this prompt no computing. But they need not travel, and
# they show the worker where to take a snapshot for the next prompt that shares them.
PAGES_WITHOUT_SNAPSHOT = 0.5
# A report may have left the worker before it saw our message; the one after it cannot have.
REPORTS_IN_FLIGHT = 2
MEASURED_SECONDS = 0.5  # of computing prompts, before their rate is trusted


class LoadCost(NamedTuple):
    """Of loading a token from a tier, as a share of computing it."""

    unmeasured: float
    least: float


HOST_COST = LoadCost(0.1, 0.02)
# However fast the store is, it evicts without telling anyone. So a worker that has a prefix itself is safer.
STORE_COST = LoadCost(0.5, 0.25)


class PrefixReach(NamedTuple):
    """How many of a prompt's blocks a worker has, counting each tier together with those before it."""

    device: int
    host: int
    store: int


class CacheIndex:
    """The part that all workers' caches share. It takes 36 MiB, however many they are and however large."""

    def __init__(self) -> None:
        self.host, self.stores = BlockTable(22), BlockTable(20)
        self.seen = BlockTable(22)  # all that any worker has had, to tell evicted blocks from new ones
        self._owners = itertools.count()
        self._last: tuple[Sequence[int], HashArray] = (), np.zeros(0, np.uint64)

    def new_owner(self) -> int:
        return xxh3_64_intdigest(next(self._owners).to_bytes(8))

    def as_array(self, blocks: Sequence[int]) -> HashArray:
        """Placement asks every worker about the same list."""
        if self._last[0] is not blocks:
            self._last = blocks, np.array(blocks, np.uint64)
        return self._last[1]


class WorkerCache:
    """One worker's prefix cache: what it has reported, and the prompts that this router has just sent it."""

    def __init__(self, info: WorkerInfo, index: CacheIndex) -> None:
        self._info, self._index = info, index
        self._device: set[int] = set()
        self._expected: Counter[int] = Counter()
        self._released: list[list[Sequence[int]]] = [[] for _ in range(REPORTS_IN_FLIGHT)]
        self._owner = index.new_owner()
        self._store, self._pool = (xxh3_64_intdigest(x.encode()) for x in (info.store_id, info.fingerprint))
        # What a token in each tier saves, as a share of computing it. None if it cannot load from that tier.
        self._host_worth: float | None = None
        self._store_worth: float | None = None

    def tokens(self, blocks: Sequence[int]) -> int:
        """How many tokens of a prompt it would not compute."""
        return self._usable(blocks, self._reach(blocks).store) * self._info.block_tokens

    def value(self, blocks: Sequence[int]) -> float:
        """What it is worth to a prompt, in tokens: those that are not computed, less the cost of loading."""
        reach = self._reach(blocks)
        usable, paged = self._worth(reach, self._usable(blocks, reach.store)), self._worth(reach, reach.store)
        return (usable + PAGES_WITHOUT_SNAPSHOT * (paged - usable)) * self._info.block_tokens

    def reported_tokens(self, blocks: Sequence[int]) -> int:
        """The prefix whose pages it has reported in its own memory. What the store still has is uncertain."""
        return self._reach(blocks, expects=False).host * self._info.block_tokens

    def seen_tokens(self, blocks: Sequence[int], known: int) -> int:
        """The prefix that any worker of its pool has ever reported, if that is more than `known` tokens."""
        size = self._info.block_tokens
        return max(
            known, size * self._index.seen.reach(self._pool, self._index.as_array(blocks), known // size)
        )

    def expect(self, blocks: Sequence[int]) -> None:
        """Count a prompt as cached, until `release` and the reports that may follow it."""
        self._expected.update(blocks)

    def release(self, blocks: Sequence[int]) -> None:
        self._released[-1].append(blocks)

    def update(self, report: LoadReport) -> None:
        index, load = self._index, report.load
        self._device.difference_update(report.evicted)
        self._device.update(report.cached)
        index.seen.add(self._pool, report.cached)
        tiers = (index.host, self._owner, report.host), (index.stores, self._store, report.store)
        for table, owner, changes in tiers:
            if changes:
                table.remove(owner, changes.evicted)
                table.add(owner, changes.cached)
                index.seen.add(self._pool, changes.cached)
        self._host_worth = _worth_of(load.host, load, HOST_COST)
        self._store_worth = _worth_of(load.store, load, STORE_COST)
        self._released.append([])
        for block in itertools.chain.from_iterable(self._released.pop(0)):
            if (count := self._expected[block]) > 1:
                self._expected[block] = count - 1
            else:
                self._expected.pop(block)

    def _reach(self, blocks: Sequence[int], expects: bool = True) -> PrefixReach:
        cached, expected = self._device, self._expected if expects else ()
        if self._info.caches_windows:  # it needs only a prefix's end, and may never have had the rest
            ends = range(len(blocks), 0, -1)
            device = next((n for n in ends if blocks[n - 1] in cached or blocks[n - 1] in expected), 0)
        else:
            missing = (n for n, block in enumerate(blocks) if block not in cached and block not in expected)
            device = next(missing, len(blocks))
        return self._beyond(self._index.as_array(blocks), device)

    def _beyond(self, blocks: HashArray, device: int) -> PrefixReach:
        index = self._index
        host = device if self._host_worth is None else index.host.reach(self._owner, blocks, device)
        store = host if self._store_worth is None else index.stores.reach(self._store, blocks, host)
        return PrefixReach(device, host, store)

    def _usable(self, blocks: Sequence[int], paged: int) -> int:
        """A model with a recurrent state can start only from a snapshot of it."""
        if not self._info.states_total:
            return paged
        device = next((n for n in range(paged, 0, -1) if snapshot_hash(blocks[n - 1]) in self._device), 0)
        return self._beyond(self._index.as_array(blocks)[:paged] ^ np.uint64(SNAPSHOT_MARK), device).store

    def _worth(self, reach: PrefixReach, end: int) -> float:
        """Of the blocks before `end`."""
        device, host = min(reach.device, end), min(reach.host, end)
        return device + (host - device) * (self._host_worth or 0) + (end - host) * (self._store_worth or 0)


def _worth_of(tier: TierLoad | None, load: WorkerLoad, cost: LoadCost) -> float | None:
    if not tier or not tier.available:
        return None
    if not tier.tokens_per_second or load.prefill_seconds < MEASURED_SECONDS:
        return 1 - cost.unmeasured
    share = load.prefill_tokens / load.prefill_seconds / tier.tokens_per_second
    return 1 - min(max(share, cost.least), 1)
