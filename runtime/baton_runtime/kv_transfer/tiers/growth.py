"""When a pool of the host cache takes another segment of memory, and when it gives some back."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from baton_runtime.kv_cache.host import HostPool
from baton_runtime.kv_transfer.tiers.commands import AddSegment, CallRanks, DropSegments, SlotPlan

log = logging.getLogger(__name__)

SEGMENTS_AT_ONCE = 8  # one core cannot clear memory as fast as a GPU computes KV
RETRY_SECONDS = 10.0  # after memory was short
# Pinning memory can hold up the launch of a step. A step in flight hides that if it is so many times as long.
HIDING_RATIO = 4
STALL_SHARE = 0.005  # of the time, for which pinning may hold up shorter steps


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
        self._adding, self._was_short = 0, False
        self._stall, self._added_at, self._short_at = 0.0, -inf, -inf

    @property
    def is_growing(self) -> bool:
        """Whether more slots will come, so that nothing need be evicted."""
        return bool(self._adding) or self._may_add()

    def poll(self, wanted: int, step_seconds: float) -> None:
        """Grow towards so many free slots. `step_seconds` is a step's time, or infinity while idle."""
        size = self._plan.segment_slots
        while (
            self._adding < SEGMENTS_AT_ONCE
            and self._pool.free + self._adding * size < wanted
            and self._may_add()
            and (
                step_seconds >= HIDING_RATIO * self._stall
                or (self._clock() - self._added_at) * STALL_SHARE >= self._stall
            )
        ):
            number, self._added_at = self._absent.pop(), self._clock()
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
