"""Runs a handler for keys: never twice at once for one key, and again after a failure or a delay."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)

logger = logging.getLogger(__name__)


class WorkQueue(Generic[K]):
    """`handle` returns the seconds until it wants the key again, or None to forget the key."""

    def __init__(
        self,
        handle: Callable[[K], Awaitable[float | None]],
        concurrency: int = 8,
        first_backoff: float = 0.5,
        max_backoff: float = 60,
    ) -> None:
        self._handle = handle
        self._concurrency = concurrency
        self._first_backoff, self._max_backoff = first_backoff, max_backoff
        self._queue: asyncio.Queue[K] = asyncio.Queue()
        self._due: set[K] = set()  # in the queue, or to join it when their handler returns
        self._active: set[K] = set()
        self._timers: dict[K, asyncio.TimerHandle] = {}
        self._backoffs: dict[K, float] = {}

    def add(self, key: K) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if key not in self._due and key not in self._active:
            self._queue.put_nowait(key)
        self._due.add(key)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._concurrency):
                tasks.create_task(self._work())

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._due.remove(key)
            self._active.add(key)
            delay = await self._attempt(key)
            self._active.remove(key)
            if key in self._due:
                self._queue.put_nowait(key)
            elif delay is not None:
                self._timers[key] = asyncio.get_running_loop().call_later(delay, self.add, key)

    async def _attempt(self, key: K) -> float | None:
        backoff = self._backoffs.pop(key, self._first_backoff)
        try:
            return await self._handle(key)
        except Exception as error:
            first = backoff == self._first_backoff
            logger.warning("%s: %r; trying again in %g s", key, error, backoff, exc_info=first)
            self._backoffs[key] = min(2 * backoff, self._max_backoff)
            return backoff
