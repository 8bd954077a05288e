"""The work queue. It never handles a key twice at once, and requeues it after a failure or a delay."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

logger = logging.getLogger(__name__)


class WorkQueue(Generic[K]):
    """`handle` returns the seconds until it wants the key again, or None to forget the key."""

    def __init__(
        self,
        handle: Callable[[K], Awaitable[float | None]],
        concurrency: int = 16,
        first_backoff: float = 0.5,
        max_backoff: float = 15,
        timeout: float = 120,
    ) -> None:
        self._handle = handle
        self._concurrency = concurrency
        self._first_backoff, self._max_backoff = first_backoff, max_backoff
        self._timeout = timeout
        self._queue: deque[K] = deque()
        self._queued = asyncio.Semaphore(0)
        self._moved_at = time.monotonic()  # when a handler last ended, or work came to an idle queue
        self._due: set[K] = set()  # in the queue, or to join it when their handler returns
        self._active: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, float] = {}

    @property
    def depth(self) -> int:
        return len(self._due)

    @property
    def stalled(self) -> bool:
        """Whether there is work, and none has ended for longer than any handler may take."""
        return bool(self._due or self._active) and time.monotonic() - self._moved_at > 1.5 * self._timeout

    def add(self, key: K, urgent: bool = False) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if not (self._due or self._active):
            self._moved_at = time.monotonic()
        if key not in self._active:
            if key not in self._due:
                self._push(key)
            if urgent:
                self._queue.remove(key)
                self._queue.appendleft(key)
        self._due.add(key)

    def _push(self, key: K) -> None:
        self._queue.append(key)
        self._queued.release()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._concurrency):
                tasks.create_task(self._work())

    async def _work(self) -> None:
        while True:
            await self._queued.acquire()
            key = self._queue.popleft()
            self._due.remove(key)
            self._active.add(key)
            delay = await self._attempt(key)
            self._active.remove(key)
            self._moved_at = time.monotonic()
            if key in self._due:
                self._push(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)
            await asyncio.sleep(0)  # a handler that awaits nothing never yields

    async def _attempt(self, key: K) -> float | None:
        backoff = self._backoffs.pop(key, self._first_backoff)
        try:
            async with asyncio.timeout(self._timeout):
                return await self._handle(key)
        except Exception as error:
            first = backoff == self._first_backoff
            logger.warning("%s: %r; trying again in %g s", key, error, backoff, exc_info=first)
            self._backoffs[key] = min(2 * backoff, self._max_backoff)
            return backoff
