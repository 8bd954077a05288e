"""The KV connector that loads a prefix from host memory, and through it from the store."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from baton_runtime.kv_cache.host import HostCache
from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.tiers.commands import (
    CallRanks,
    CopySlots,
    HostPlan,
    ReadStored,
    Stored,
    stored_name,
)
from baton_runtime.kv_transfer.tiers.store_state import LoadRate, StoreState
from baton_runtime.kv_transfer.tiers.store_writer import store_batch
from baton_runtime.scheduler.request import Request

# A read from the store is given up after so many times the time that it was allowed, and so many seconds.
PATIENCE_RATIO, PATIENCE_SECONDS = 2, 1.0
NO_MEMORY_SECONDS = 0.25  # for which it waits for the host cache's first segment


class LoadItem(NamedTuple):
    """A page, or the state. That has the entry of the last page, so that it comes last."""

    entry: int
    group: int
    hash: bytes
    on_device: int


@dataclass(slots=True, eq=False)
class HostLoad(KVLoad):
    start: int = 0
    end: int = 0  # it falls when something turns out to be missing
    unread: deque[LoadItem] = field(default_factory=deque)  # what the store is to give
    reading: list[LoadItem] = field(default_factory=list)
    copies: int = 0  # to the device, that are under way
    copy_seconds: float = 0
    started_at: float = 0
    deadline: float = 0
    stored_from: int | None = None  # the first position that the host lacked
    stored_bytes: int = 0  # that were asked of the store
    draft_kv_gap: int | None = None


class HostConnector:
    """For one DP rank. Its cache manager does the matching, since it has the indexes of both tiers.

    The store's bytes go to host slots, and only verified ones go on to the device. So a load can end while a
    read still hangs. A request computes whatever its load has left out.
    """

    def __init__(
        self,
        host: HostCache,
        plan: HostPlan,
        page_size: int,
        rate: LoadRate,
        store: StoreState | None,
        keeps_copies: Callable[[bool], bool],
        ranks: Sequence[int],
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self._host, self._plan, self._page_size, self._rate, self._store = host, plan, page_size, rate, store
        self._ranks, self._call, self._clock = ranks, call, clock
        self._keeps_copies = keeps_copies  # of what the device has, for pages and for states
        self._loads: list[HostLoad] = []

    def start_load(self, request: Request) -> HostLoad:
        start, end, indexes = request.num_computed_tokens, request.kv.host_load_end, self._host.indexes
        load = HostLoad(request, start, start=start, end=end, started_at=self._clock())
        here: list[LoadItem] = []
        for item in self._items(request, end):
            (here if item.hash in indexes[item.group] else load.unread).append(item)
        self._copy(load, here)
        if load.unread and self._store:
            load.unread = deque(sorted(load.unread))
            # Pages save no work without their state.
            load.stored_from = (
                start if request.kv.state else max(start, load.unread[0].entry * self._page_size)
            )
            allowed = PATIENCE_RATIO * self._store.seconds_allowed(load.stored_from, end) + PATIENCE_SECONDS
            load.deadline = load.started_at + allowed
        self._loads.append(load)
        return load

    def cancel(self, load: HostLoad) -> None:
        """It is done once its copies to the device are."""
        self._stop_at(load, [*load.reading, *load.unread])

    def poll(self) -> list[HostLoad]:
        """The loads that are done."""
        for load in self._loads:
            if load.unread or load.reading:
                self._read_more(load)
            if not (load.unread or load.reading or load.copies):
                self._finish(load)
        done = [load for load in self._loads if load.done]
        self._loads = [load for load in self._loads if not load.done]
        return done

    def _items(self, request: Request, end: int) -> list[LoadItem]:
        kv, length = request.kv, end // self._page_size
        assert kv.hashes
        hashes = kv.hashes.of_pages(length, self._page_size)
        items = [
            LoadItem(entry, group, hashes[entry], table.pages[entry])
            for group, table in enumerate(kv.tables)
            for entry in range(table.cached, length)
        ]
        if kv.state and kv.state.source is None:
            items.append(LoadItem(length - 1, self._host.state_group, hashes[length - 1], kv.state.slot))
        return items

    def _copy(self, load: HostLoad, items: list[LoadItem]) -> None:
        host = self._host
        for is_state in False, True:
            if not (own := [item for item in items if (item.group == host.state_group) == is_state]):
                continue
            slots = [host.indexes[item.group][item.hash] for item in own]
            host.pool(is_state).hold(slots)
            if host.lacks_drafts and not is_state:
                pairs = zip(own, slots, strict=True)
                gaps = [item.entry * self._page_size for item, slot in pairs if slot in host.lacks_drafts]
                gaps += [] if load.draft_kv_gap is None else [load.draft_kv_gap]
                load.draft_kv_gap = min(gaps, default=None)
            load.copies += 1
            load.bytes += len(slots) * self._plan.of(is_state).slot_bytes
            command = CopySlots(is_state, [item.on_device for item in own], slots, to_device=True)
            self._call(self._ranks, command, float, partial(self._copied, load, command))

    def _copied(self, load: HostLoad, command: CopySlots, seconds: list[float]) -> None:
        (pool := self._host.pool(command.is_state)).release(reversed(command.on_host))
        if not self._keeps_copies(command.is_state):
            pool.evict_first(command.on_host)
        load.copies -= 1
        load.copy_seconds += max(seconds)

    def _read_more(self, load: HostLoad) -> None:
        store, state_group = self._store, self._host.state_group
        if not (store and store.is_up):
            self.cancel(load)
        elif self._clock() > load.deadline:
            store.failures += 1
            self.cancel(load)
        elif not load.reading:
            is_state = load.unread[0].group == state_group
            pool, plan = self._host.pool(is_state), self._plan.of(is_state)
            most, items = min(store_batch(plan), pool.available), list[LoadItem]()
            while load.unread and len(items) < most and (load.unread[0].group == state_group) == is_state:
                items.append(load.unread.popleft())
            if not pool.total and self._clock() > load.started_at + NO_MEMORY_SECONDS:
                self.cancel(load)
            elif items:
                load.reading, load.stored_bytes = items, load.stored_bytes + len(items) * plan.slot_bytes
                names = [stored_name(item.group, item.hash) for item in items]
                command = ReadStored(is_state, names, sorted(pool.allocate(len(items))))
                self._call(self._ranks, command, bytes | None, partial(self._was_read, load, items, command))

    def _was_read(
        self, load: HostLoad, items: list[LoadItem], command: ReadStored, answers: list[bytes | None]
    ) -> None:
        assert self._store
        host, pool, lacking = self._host, self._host.pool(command.is_state), list[LoadItem]()
        results = self._store.check(answers) or [bytes(len(items))]
        for item, slot, kinds in zip(items, command.on_host, zip(*results, strict=True), strict=True):
            if Stored.NOTHING in kinds or Stored.DAMAGED in kinds:
                lacking.append(item)
            elif item.hash not in host.indexes[item.group]:
                pool.cache(slot, host.indexes[item.group], item.hash)
                if not command.is_state:
                    host.lacks_drafts.discard(slot)
                    host.lacks_drafts.update([slot] if Stored.WITHOUT_DRAFTS in kinds else [])
        self._store.failures += bool(lacking) and self._store.is_up
        if load.reading:
            load.reading = []
            self._copy(load, [item for item in items if not lacking or item.entry < lacking[0].entry])
            if lacking:
                self._stop_at(load, lacking)
        pool.release(reversed(command.on_host))

    def _stop_at(self, load: HostLoad, lacking: list[LoadItem]) -> None:
        """What the store was thought to have is forgotten, so that the request does not try again."""
        if lacking:
            load.end, load.request.kv.stored = min(load.end, lacking[0].entry * self._page_size), None
            load.unread, load.reading = deque(), []

    def _finish(self, load: HostLoad) -> None:
        load.done, load.num_loaded_tokens = True, max(load.start, load.end)
        if self._store and load.stored_from is not None:
            load.store_tokens = max(0, load.num_loaded_tokens - load.stored_from)
            self._store.record_load(load.store_tokens, load.stored_bytes, self._clock() - load.started_at)
        load.host_tokens = load.num_loaded_tokens - load.start - load.store_tokens
        if load.copy_seconds:
            self._rate.record(load.num_loaded_tokens - load.start, load.bytes, load.copy_seconds)
