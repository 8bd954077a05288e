"""The threads that launch steps and wait for them, so that the event loop never blocks on the device."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


def _start_thread(name: str, fail: Callable[[Exception], object]) -> Callable[[Callable[[], object]], None]:
    """It runs jobs in order, and none after one that raises: the device's state is unknown."""
    jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()

    def run() -> None:
        try:
            while True:
                jobs.get()()
        except Exception as error:
            fail(error)
        except BaseException as error:  # such as a panic in a Rust library
            fail(RuntimeError(repr(error)).with_traceback(error.__traceback__))

    threading.Thread(target=run, name=name, daemon=True).start()
    return jobs.put


class StepThreads:
    """One thread launches steps and another waits for them, so the next is launched while the last runs.

    The launching thread has the CUDA device and the CPU threads that the steps use. `put` gives it any job.
    `fail` gets a job's error, on that job's thread, and must end the process.
    """

    def __init__(self, fail: Callable[[Exception], object]) -> None:
        self._loop = asyncio.get_running_loop()
        self.put, self._put_wait = _start_thread("launch", fail), _start_thread("wait", fail)

    def prepare_waiter(self, job: Callable[[], object]) -> None:
        """Run on the waiting thread, before the steps that are submitted later."""
        self._put_wait(job)

    async def call(self, function: Callable[[], T]) -> T:
        """Run on the launching thread."""
        future: asyncio.Future[Any] = self._loop.create_future()

        def job() -> None:
            try:
                self._loop.call_soon_threadsafe(future.set_result, function())
            except Exception as error:
                self._loop.call_soon_threadsafe(future.set_exception, error)

        self.put(job)
        result: T = await asyncio.shield(future)
        return result

    def submit(self, launch: Callable[[], Callable[[], T]], done: Callable[[T], None]) -> None:
        """`launch` starts a step and returns a function that waits for it. `done` runs on the waiter."""

        def start() -> None:
            wait = launch()
            self._put_wait(lambda: done(wait()))

        self.put(start)
