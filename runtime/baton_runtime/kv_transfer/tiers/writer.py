"""Write-behind: copying cached pages and snapshots to host memory before the device evicts them."""

from collections import deque
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from math import inf

from baton_runtime.kv_cache.host import HostCache
from baton_runtime.kv_cache.page_pool import PageIndex, PagePool
from baton_runtime.kv_transfer.tiers.commands import CallRanks, CopySlots, SlotPlan
from baton_runtime.kv_transfer.tiers.growth import PoolGrowth
from baton_runtime.kv_transfer.tiers.store_writer import StoreWriter

BATCH_BYTES = 256 << 20
MAX_SCANNED = 2048  # entries of a log for one batch, which bounds the pause of the event loop
# While steps run, a small batch waits this long for more pages, since each costs about the same CPU time.
GATHER_SECONDS = 0.05
# Of each rank. That is a sixth of a PCIe 5 link, and a model that computes KV faster has little to gain.
BYTES_PER_SECOND, BURST_SECONDS = 8e9, 0.25


@dataclass(slots=True)
class WriteBatch:
    pages: list[int] = field(default_factory=list)  # those that the host lacks
    # Of these and of those that it has, in the order in which they are to be evicted.
    groups: list[int] = field(default_factory=list)
    hashes: list[bytes] = field(default_factory=list)


class HostWriter:
    """For one pool of one DP rank. `indexes` are the device's, by cache group.

    A page is written once it is near its eviction, so that even a small host cache adds to the device's. No
    page is held for that, and so no request ever waits. If one is evicted during its copy, the copy is void.
    """

    def __init__(
        self,
        device: PagePool,
        indexes: dict[int, PageIndex],
        lacks_drafts: Set[int],
        host: HostCache,
        plan: SlotPlan,
        is_eager: bool,
        store: StoreWriter | None,
        ranks: Sequence[int],
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self.written = 0  # slots
        self._is_state = host.state_group in indexes
        self._device, self._host, self._pool = device, host, host.pool(self._is_state)
        self.growth = PoolGrowth(self._pool, plan, self._is_state, ranks, call, clock)
        self._groups = {id(index): group for group, index in indexes.items()}
        self._lacks_drafts, self._plan, self._is_eager, self._store = lacks_drafts, plan, is_eager, store
        self._ranks, self._call, self._clock = ranks, call, clock
        self._released = device.released = deque(maxlen=2 * device.total)
        # Not all snapshots are worth a copy, and those that are get released at once.
        self._fresh = device.fresh = deque(maxlen=0 if self._is_state else device.total)
        self._is_writing, self._written_at, self._paid_until = False, -inf, -inf

    @property
    def writes_through(self) -> bool:
        """Whether even the pages of running requests are near their eviction."""
        return self._beyond_margin() <= 0

    @property
    def is_behind(self) -> bool:
        return self._is_writing or (any(self._due()) and bool(self._pool.total))

    def poll(self, is_busy: bool) -> None:
        """`is_busy` is whether a step is in flight."""
        released, fresh = self._due()
        wanted = self._plan.slots if self._is_eager else released + fresh + self._plan.segment_slots // 2 + 1
        self.growth.poll(wanted, is_busy)
        if self._is_writing or not (released or fresh):
            return
        now, most = self._clock(), self._plan.slots_in(BATCH_BYTES)
        is_small = released + fresh < most and now - self._written_at < GATHER_SECONDS
        if is_busy and (is_small or now < self._paid_until):
            return
        room = min(most, self._pool.free if self.growth.is_growing else self._pool.available)
        while room and not self._is_writing and any(due := self._due()):
            self._write(self._next_batch(*due, room))
            if is_busy:
                return

    def _beyond_margin(self) -> int:
        """How many of the device's available pages are far from their eviction."""
        slots = self._plan.slots if self.growth.is_growing else self._pool.total
        return 0 if self._store else max(0, self._device.available - slots // 2)

    def _due(self) -> tuple[int, int]:
        """How many entries of each log. The pages that were released last are the last to be evicted."""
        far = self._beyond_margin()
        return max(0, len(self._released) - far), 0 if far else len(self._fresh)

    def _next_batch(self, released: int, fresh: int, room: int) -> WriteBatch:
        batch, watched, listing = WriteBatch(), self._device.watched, self._device.listing
        indexes, groups = self._host.indexes, self._groups
        for log, count in (self._released, released), (self._fresh, fresh):
            for _ in range(min(count, MAX_SCANNED)):
                if len(watched) == room:
                    return batch
                index, page_hash = listing(page := log.popleft())
                if not page_hash or page in watched:
                    continue
                batch.groups.append(group := groups[id(index)])
                batch.hashes.append(page_hash)
                if (slot := indexes[group].get(page_hash)) is None:
                    watched.add(page)
                    batch.pages.append(page)
                elif self._store:  # it may have come from there
                    self._announce(page, slot)
        return batch

    def _write(self, batch: WriteBatch) -> None:
        self._written_at = now = self._clock()
        if not batch.pages:
            self._finish(batch)
            return
        self._refresh(batch)  # so that the new ones do not evict the rest of their own prefix
        slots = sorted(self._pool.allocate(len(batch.pages)))
        seconds = len(slots) * self._plan.slot_bytes / BYTES_PER_SECOND
        self._paid_until = min(max(self._paid_until, now - BURST_SECONDS), now) + seconds
        self._is_writing, lacking = True, self._lacks_drafts & self._device.watched
        command = CopySlots(self._is_state, batch.pages, slots, to_device=False)
        self._call(self._ranks, command, float, partial(self._written, batch, slots, lacking))

    def _written(self, batch: WriteBatch, slots: list[int], lacking: Set[int], seconds: list[float]) -> None:
        device, host, pool = self._device, self._host, self._pool
        if not self._is_state:
            host.lacks_drafts.difference_update(slots)
        for page, slot in zip(batch.pages, slots, strict=True):
            if page not in device.watched:
                continue
            index, page_hash = device.listing(page)
            if page_hash not in (own := host.indexes[self._groups[id(index)]]):
                pool.cache(slot, own, page_hash)
                self._announce(page, slot)
                self.written += 1
                if page in lacking:
                    host.lacks_drafts.add(slot)
        device.watched.clear()
        pool.release(slots)
        self._is_writing = False
        self._finish(batch)

    def _announce(self, page: int, slot: int) -> None:
        if page in self._device.block_hashes and slot not in self._pool.block_hashes:
            self._pool.announce([slot], [self._device.block_hashes[page]])

    def _refresh(self, batch: WriteBatch) -> None:
        indexes = self._host.indexes
        slots = (indexes[group].get(h, -1) for group, h in zip(batch.groups, batch.hashes, strict=True))
        self._pool.refresh(slots)

    def _finish(self, batch: WriteBatch) -> None:
        self._refresh(batch)
        if self._store:
            self._store.offer(batch.groups, batch.hashes)
