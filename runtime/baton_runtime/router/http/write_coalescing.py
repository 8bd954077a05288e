"""Write coalescing. A write costs far more than a token, so under load each one carries several tokens."""

import asyncio
import time
from collections.abc import Callable

# All streams together. One stream alone never waits; 256 write about every 13 ms.
WRITES_PER_SECOND = 20_000


class WriteCoalescer:
    def __init__(self) -> None:
        self._due: list[Callable[[], None]] = []
        self._free_at = 0.0

    def schedule(self, wake: Callable[[], None]) -> None:
        """Call `wake` in the next round, which starts once the last one is paid for."""
        if not self._due:
            loop, delay = asyncio.get_running_loop(), self._free_at - time.monotonic()
            if delay < 0.001:  # finer than the loop's timers
                loop.call_soon(self._round)
            else:
                loop.call_later(delay, self._round)
        self._due.append(wake)

    def _round(self) -> None:
        due, self._due = self._due, []
        self._free_at = time.monotonic() + len(due) / WRITES_PER_SECOND
        for wake in due:
            wake()
