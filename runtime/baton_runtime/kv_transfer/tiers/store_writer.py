"""Copying what enters the host cache on to the store."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial

from baton_runtime.kv_cache.host import HostCache
from baton_runtime.kv_transfer.tiers.commands import (
    CallRanks,
    HostPlan,
    SlotPlan,
    Stored,
    WriteStored,
    stored_name,
)
from baton_runtime.kv_transfer.tiers.store_state import StoreState

STORE_BATCH_BYTES, STORE_BATCH_SLOTS = 32 << 20, 1024


def store_batch(plan: SlotPlan) -> int:
    """The most slots in one read or write. It leaves most of even a small host cache to other copies."""
    return min(plan.slots_in(STORE_BATCH_BYTES), STORE_BATCH_SLOTS, max(1, plan.slots // 4))


def store_buffer_bytes(plan: HostPlan) -> int:
    """What Mooncake needs for a read and a write at the same time, with room to spare."""
    return 3 * max(STORE_BATCH_BYTES, plan.pages.slot_bytes, plan.states.slot_bytes)


class StoreWriter:
    """For one pool of one DP rank. What the host cache evicts before its turn is left out."""

    def __init__(
        self,
        host: HostCache,
        is_state: bool,
        plan: SlotPlan,
        state: StoreState,
        ranks: Sequence[int],
        call: CallRanks,
    ) -> None:
        self.written = 0  # slots
        self._host, self._pool, self._is_state, self._plan = host, host.pool(is_state), is_state, plan
        self._state, self._ranks, self._call = state, ranks, call
        self._backlog: OrderedDict[bytes, None] = OrderedDict()  # names
        self._is_writing = False

    @property
    def is_behind(self) -> bool:
        return self._state.is_up and (self._is_writing or bool(self._backlog))

    def offer(self, groups: list[int], hashes: list[bytes]) -> None:
        """Also what was written before: that keeps it in the store, or brings it back after a restart."""
        self._backlog.update(dict.fromkeys(map(stored_name, groups, hashes)))
        while len(self._backlog) > self._plan.slots:
            self._backlog.popitem(last=False)

    def poll(self) -> None:
        if self._is_writing or not self.is_behind:
            return
        names, slots, most = list[bytes](), list[int](), store_batch(self._plan)
        while self._backlog and len(names) < most:
            name, _ = self._backlog.popitem(last=False)
            if (slot := self._host.indexes[name[0]].get(name[1:])) is not None:
                names.append(name)
                slots.append(slot)
        if names:
            lacking = () if self._is_state else self._host.lacks_drafts
            kinds = bytes(Stored.WITHOUT_DRAFTS if slot in lacking else Stored.WHOLE for slot in slots)
            self._pool.hold(slots)
            self._is_writing, command = True, WriteStored(self._is_state, names, slots, kinds)
            self._call(self._ranks, command, bytes | None, partial(self._written, command))

    def _written(self, command: WriteStored, answers: list[bytes | None]) -> None:
        blocks, results = self._pool.block_hashes, self._state.check(answers)
        if not results:
            self._backlog.update(dict.fromkeys(command.names))
        outcomes = list(zip(command.on_host, map(max, zip(*results, strict=True)), strict=False))
        self.written += sum(outcome == Stored.WHOLE for _, outcome in outcomes)
        self._state.failures += any(outcome == Stored.DAMAGED for _, outcome in outcomes)
        self._state.note((blocks[s], outcome != Stored.DAMAGED) for s, outcome in outcomes if s in blocks)
        self._pool.release(command.on_host)
        self._is_writing = False
