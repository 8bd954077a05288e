"""Work that would pause every stream if it ran on the event loop, and the order in which it gets a thread."""

import asyncio
import contextvars
import time
from bisect import insort
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any, Literal, TypeVar, get_args

from baton_runtime.api.cancellation import client_left
from baton_runtime.router.allocator import trim
from baton_runtime.router.dispatch import overloaded

T = TypeVar("T")
Kind = Literal["text", "grammar", "images"]

# A job's cost is the memory that it may need while it runs, which is also a guide to its time.
SMALL_COST: dict[Kind, int] = {"text": 1 << 20, "grammar": 1 << 20, "images": 16 << 20}
MEDIUM_COST = 96 << 20
MEDIUM_COST_TOGETHER = 224 << 20  # so two of the largest leave room for a prompt of 100,000 tokens
SMALL_THREADS, MEDIUM_THREADS = 2, 3  # of each kind. Large jobs of all kinds share one.
# A job lets cheaper ones pass for a second for each this much that it costs more.
COST_PER_SECOND = 8 << 20
MAX_WAIT_SECONDS = 30
TRIM_COST = 32 << 20


@dataclass(eq=False)
class _Job:
    cost: int
    due: float
    start: Callable[[], "asyncio.Future[Any]"]
    started: "asyncio.Future[asyncio.Future[Any]]"


@dataclass(eq=False)
class _Lane:
    free: int  # threads
    waiting: list[_Job] = field(default_factory=list)


class Threads:
    """A job waits only for those of its own size, and, unless it is large, of its own kind."""

    def __init__(self) -> None:
        self._small = {kind: _Lane(SMALL_THREADS) for kind in get_args(Kind)}
        self._medium = {kind: _Lane(MEDIUM_THREADS) for kind in get_args(Kind)}
        self._large = _Lane(1)
        self._lanes = [*self._small.values(), *self._medium.values(), self._large]
        self._medium_cost = 0
        self._executor = ThreadPoolExecutor(sum(lane.free for lane in self._lanes), "job")

    async def run(self, kind: Kind, cost: int, work: Callable[[], T], *, accepted: bool = False) -> T:
        """Cancelling this takes the job out of its queue, or tells it to stop.

        It is refused if it has waited too long, unless its request was `accepted` by a worker.
        """
        loop, context, left = asyncio.get_running_loop(), contextvars.copy_context(), Event()
        context.run(client_left.set, left)
        start = partial(loop.run_in_executor, self._executor, context.run, _do, work, cost)
        job = _Job(cost, time.monotonic() + cost / COST_PER_SECOND, start, loop.create_future())
        lanes = self._small if cost <= SMALL_COST[kind] else self._medium
        lane = lanes[kind] if cost <= MEDIUM_COST else self._large
        insort(lane.waiting, job, key=lambda each: each.due)
        self._start_jobs()
        try:
            if not job.started.done():
                await asyncio.wait([job.started], timeout=None if accepted else MAX_WAIT_SECONDS)
            if not job.started.done():
                raise overloaded(f"this router had no thread for this request within {MAX_WAIT_SECONDS} s")
            # Its thread stays taken until the work has really ended.
            await asyncio.wait([running := job.started.result()])
            result: T = running.result()
            return result
        finally:
            left.set()
            if not job.started.done():
                lane.waiting.remove(job)
                self._start_jobs()

    def _start_jobs(self) -> None:
        while ready := [lane for lane in self._lanes if lane.waiting and lane.free]:
            ready.sort(key=lambda lane: lane.waiting[0].due)
            for lane in ready:
                counted = lane.waiting[0].cost if lane in self._medium.values() else 0
                if self._medium_cost + counted <= MEDIUM_COST_TOGETHER:
                    break
            else:
                return
            job = lane.waiting.pop(0)
            lane.free -= 1
            self._medium_cost += counted
            job.started.set_result(running := job.start())
            running.add_done_callback(partial(self._on_done, lane, counted))

    def _on_done(self, lane: _Lane, counted: int, running: "asyncio.Future[Any]") -> None:
        if not running.cancelled():
            running.exception()  # or asyncio would log that of a job whose client has left
        lane.free += 1
        self._medium_cost -= counted
        self._start_jobs()


def _do(work: Callable[[], T], cost: int) -> T:
    try:
        return work()
    finally:
        if cost >= TRIM_COST:
            trim()
