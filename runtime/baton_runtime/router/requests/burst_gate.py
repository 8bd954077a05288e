"""`BurstGate`, which starts a burst of requests a few at a time."""

import asyncio
import time

from baton_runtime.protocol.messages import FairShare
from baton_runtime.router.fairness.queue import FairQueue

# What a start is taken to cost the event loop, in microseconds.
REQUEST_COST, KIB_COST = 120, 10
TURN_COST = 1500  # of all that one turn starts
# A busy loop starts more in each of its long turns, or requests would pile up here.
SHARE_OF_LONG_TURN = 0.1


class BurstGate:
    """The event loop would take all of a burst through each stage before any reached the next.

    Workers would then idle until the last request was parsed, and no first token would leave before that.
    """

    def __init__(self) -> None:
        self._waiting = FairQueue[tuple[asyncio.Future[None], int]]()
        self._spent = 0  # in this turn; above 0 for as long as `_next_turn` is due
        self._turn_began = 0.0

    def has_waiting(self) -> bool:
        return bool(self._waiting)

    async def enter(self, share: FairShare, body_bytes: int) -> None:
        cost = min(REQUEST_COST + KIB_COST * (body_bytes >> 10), TURN_COST)
        if self._spent < TURN_COST and not self._waiting:
            self._spend(cost)
            return
        entry = asyncio.get_running_loop().create_future(), cost
        self._waiting.push(entry, share, cost)
        try:
            await entry[0]
        finally:
            self._waiting.discard(entry)

    def _spend(self, cost: int) -> None:
        if not self._spent:
            self._turn_began = time.perf_counter()
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._spent += cost

    def _next_turn(self) -> None:
        budget = max(TURN_COST, SHARE_OF_LONG_TURN * 1e6 * (time.perf_counter() - self._turn_began))
        self._spent = 0
        while self._waiting and self._spent < budget:
            turn, cost = self._waiting.pop()
            if not turn.cancelled():
                turn.set_result(None)
                self._spend(cost)
