"""Write coalescing. A write costs far more than a token, so under load each one carries several tokens."""

import asyncio
import time
from collections.abc import Callable

# All streams together. One stream alone never waits; 256 write about every 13 ms.
WRITES_PER_SECOND = 20_000
# Of streams that yield to others. Their rounds are short, since everything else waits for a round.
YIELDING_WRITES_PER_SECOND, YIELDING_ROUND_WRITES = 1000, 8
# While new requests wait to start, the first tokens that they lack matter more than a stream's next ones.
MAX_POSTPONED_SECONDS, POSTPONE_SECONDS = 0.1, 0.002


class WriteCoalescer:
    """`yields` says whether its streams should now leave the event loop to others.

    While `postpones` is true, its rounds are `MAX_POSTPONED_SECONDS` apart.
    """

    def __init__(
        self, yields: Callable[[], bool] = lambda: False, postpones: Callable[[], bool] = lambda: False
    ) -> None:
        self._yields, self._postpones = yields, postpones
        self._due: list[Callable[[], None]] = []
        self._written_at = self._free_at = 0.0

    def schedule(self, wake: Callable[[], None]) -> None:
        """Call `wake` in a coming round. Each starts once the last one is paid for."""
        if not self._due:
            self._plan_round()
        self._due.append(wake)

    def _plan_round(self) -> None:
        loop, delay = asyncio.get_running_loop(), self._free_at - time.monotonic()
        if delay < 0.001:  # finer than the loop's timers
            loop.call_soon(self._round)
        else:
            loop.call_later(delay, self._round)

    def _round(self) -> None:
        if self._postpones() and time.monotonic() < self._written_at + MAX_POSTPONED_SECONDS:
            asyncio.get_running_loop().call_later(POSTPONE_SECONDS, self._round)
            return
        rate, count = WRITES_PER_SECOND, len(self._due)
        if self._yields():
            rate, count = YIELDING_WRITES_PER_SECOND, YIELDING_ROUND_WRITES
        due, self._due = self._due[:count], self._due[count:]
        self._written_at = time.monotonic()
        self._free_at = self._written_at + len(due) / rate
        if self._due:
            self._plan_round()
        for wake in due:
            wake()
