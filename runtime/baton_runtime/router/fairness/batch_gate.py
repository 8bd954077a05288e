"""`BatchGate`, which keeps batch requests from making the turns of the router's event loop long."""

import asyncio
import math
import time

from baton_runtime.protocol.messages import FairShare
from baton_runtime.protocol.sharing import INTERACTIVE_SECONDS
from baton_runtime.router.fairness.queue import FairQueue

# A turn takes one more for each so many that wait. Or a busy router would do little but read new ones.
WAITING_PER_START = 32


class BatchGate:
    """A request needs some ten turns of the loop to reach its first token, and waits for all that they hold.

    So while interactive requests are expected, each turn starts or refuses few batch requests, usually one.
    """

    def __init__(self) -> None:
        self._expected_until = 0.0
        self._waiting = FairQueue[asyncio.Future[None]]()
        self._is_turn_taken = False

    def expects_interactive(self) -> bool:
        return time.monotonic() < self._expected_until

    async def enter(self, share: FairShare) -> None:
        if not share.is_batch:
            self._expected_until = time.monotonic() + INTERACTIVE_SECONDS
        elif self._is_turn_taken:
            turn = asyncio.get_running_loop().create_future()
            self._waiting.push(turn, share, 1)
            try:
                await turn
            finally:
                self._waiting.discard(turn)
        elif self.expects_interactive():
            self._take_turn()

    def _take_turn(self) -> None:
        self._is_turn_taken = True
        asyncio.get_running_loop().call_soon(self._next_turn)

    def _next_turn(self) -> None:
        self._is_turn_taken = False
        count = math.ceil(len(self._waiting) / WAITING_PER_START)
        for _ in range(count):
            if not (turn := self._waiting.pop()).cancelled():
                turn.set_result(None)
        if count:
            self._take_turn()
