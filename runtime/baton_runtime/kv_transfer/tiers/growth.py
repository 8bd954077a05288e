"""When a pool of the host cache takes another segment of memory, and when it gives some back."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from baton_runtime.kv_cache.host import HostPool
from baton_runtime.kv_transfer.tiers.commands import AddSegment, CallRanks, DropSegments, SlotPlan

log = logging.getLogger(__name__)

SEGMENTS_AT_ONCE = 2  # while idle; a request that comes then may have to wait for as many
RETRY_SECONDS = 10.0  # after memory was short
# Pinning can hold up any launch. No step is long enough to hide that, since a long one has hundreds of them.
STALL_SHARE = 0.01  # of the time, while steps run
IDLE_SECONDS = 0.2  # without a step; a shorter gap is likely to be between one client's requests


class PoolGrowth:
    """A segment counts only once every rank has it."""

    def __init__(
        self,
        pool: HostPool,
        plan: SlotPlan,
        is_state: bool,
        ranks: Sequence[int],
        call: CallRanks,
        clock: Callable[[], float],
    ) -> None:
        self._pool, self._plan, self._is_state = pool, plan, is_state
        self._ranks, self._call, self._clock = ranks, call, clock
        self._absent = list(reversed(range(-(-plan.slots // plan.segment_slots))))
        self._present: list[int] = []
        self._adding, self._was_short, self._is_throttled = 0, False, False
        self._stall, self._added_at, self._short_at, self._busy_at = 0.0, -inf, -inf, -inf

    @property
    def is_growing(self) -> bool:
        """Whether more slots will come soon, so that nothing need be evicted."""
        return not self._is_throttled and (bool(self._adding) or self._may_add())

    def poll(self, wanted: int, is_busy: bool) -> None:
        """Grow towards so many free slots."""
        now, size = self._clock(), self._plan.segment_slots
        if is_busy:
            self._busy_at = now
        self._is_throttled = self._stall > 0 and now - self._busy_at < IDLE_SECONDS
        is_due = (now - self._added_at) * STALL_SHARE >= self._stall
        most = int(is_due) if self._is_throttled else SEGMENTS_AT_ONCE
        while self._adding < most and self._pool.free + self._adding * size < wanted and self._may_add():
            number, self._added_at = self._absent.pop(), now
            self._adding += 1
            command = AddSegment(self._is_state, number)
            self._call(self._ranks, command, float | None, partial(self._added, number))

    def shrink(self, size: int) -> int:
        """Give back about so many bytes on each rank. Returns how many that was."""
        plan, self._short_at = self._plan, self._clock()
        idle = [number for number in self._present[::-1] if not self._pool.is_held(plan.segment(number))]
        if not (numbers := idle[: -(-plan.slots_in(size) // plan.segment_slots)]):
            return 0
        before = self._pool.total
        self._pool.remove([plan.segment(number) for number in numbers])
        self._present = sorted(set(self._present).difference(numbers))
        self._drop(numbers)
        return (before - self._pool.total) * plan.slot_bytes

    def _may_add(self) -> bool:
        return bool(self._absent) and self._clock() - self._short_at >= RETRY_SECONDS

    def _added(self, number: int, stalls: list[float | None]) -> None:
        self._adding -= 1
        if None in stalls:
            self._short_at = self._clock()
            self._drop([number])
            return
        self._stall = max(stall or 0 for stall in stalls)
        self._present.append(number)
        self._pool.add(self._plan.segment(number))
        if not (self._absent or self._adding or self._is_state or self._was_short):
            log.info("the host cache has taken all of its memory")

    def _drop(self, numbers: list[int]) -> None:
        if not self._was_short:
            log.warning("memory is short, so the host cache stays smaller than planned")
        self._was_short, self._absent = True, self._absent + numbers
        self._call(self._ranks, DropSegments(self._is_state, numbers), None, lambda _: None)
