"""The threads that run the engine, so that the event loop never waits for a step."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")


class Lane:
    """A thread that runs jobs in order. A job that raises ends the process: the device's state is unknown."""

    def __init__(self, name: str) -> None:
        self._jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.put = self._jobs.put
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def _run(self) -> None:
        try:
            while True:
                self._jobs.get()()
        except BaseException:
            log.exception("the engine failed")
            os._exit(1)


class Runner:
    """One thread launches steps and another waits for them, so the next is launched while the last runs."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._launcher, self._waiter = Lane("launch"), Lane("wait")
        self._started: deque[float] = deque()

    @property
    def step_seconds(self) -> float:
        """How long the oldest step in flight has been running."""
        return time.monotonic() - self._started[0] if self._started else 0

    async def call(self, function: Callable[[], T]) -> T:
        """Run on the launching thread, whose CUDA device and CPU threads the steps will use."""
        future: asyncio.Future[Any] = self._loop.create_future()

        def job() -> None:
            try:
                self._loop.call_soon_threadsafe(future.set_result, function())
            except Exception as error:
                self._loop.call_soon_threadsafe(future.set_exception, error)

        self._launcher.put(job)
        result: T = await future
        return result

    def submit(self, launch: Callable[[], Callable[[], T]], done: Callable[[T, float], None]) -> None:
        """`launch` starts a step and returns a function that waits for its result.

        `done` gets the result and the step's seconds. Those begin when the step before it ended, if that was
        still in flight, so no time counts twice.
        """

        def start() -> None:
            wait = launch()
            self._waiter.put(lambda: self._loop.call_soon_threadsafe(finish, wait(), time.monotonic()))

        def finish(result: T, ended: float) -> None:
            began = self._started.popleft()
            if self._started:
                self._started[0] = max(self._started[0], ended)
            done(result, ended - began)

        self._started.append(time.monotonic())
        self._launcher.put(start)
