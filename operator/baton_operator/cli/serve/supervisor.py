"""The worker processes, kept at the counts that the scaling function asks for."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import aiohttp

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.spec import seconds
from baton_operator.autoscaler import History, Pool, decide
from baton_operator.cli.serve.layout import Layout, Seat
from baton_operator.cli.serve.process import EXIT_SECONDS, Child, say
from baton_operator.controller.reports import ReportError, fetch_report
from baton_runtime.load import WorkerReport
from baton_runtime.options import POD_NAME_ENV, SECRET_ENV

_POLL_SECONDS = 0.75  # the router cuts this short when it holds a request
_PAUSE_SECONDS = 0.25


@dataclass(eq=False)
class _Member:
    role: WorkerRole
    seat: Seat
    child: Child
    task: asyncio.Task[None]
    leaving: bool = False


class Crew:
    def __init__(self, layout: Layout, environment: Mapping[str, str], folder: Path) -> None:
        self.started = asyncio.Event()  # the service has answered; until then a worker's failure is final
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._layout, self._environment, self._folder = layout, environment, folder
        self._desired = dict(layout.first)
        self._members: list[_Member] = []
        self._reports: dict[str, WorkerReport] = {}  # by name
        self._closed = False

    @property
    def names(self) -> list[str]:
        return [member.child.name for member in self._members]

    def adjust(self) -> None:
        """Start and drain workers. One that finds no seat waits until a draining one has gone."""
        for role in WORKER_ROLES:
            staying = sorted(self._staying(role), key=self._worth, reverse=True)
            for member in staying[self._desired[role] :]:
                self._dismiss(member)
            for _ in range(self._desired[role] - len(staying)):
                seat = self._layout.free_seat(role, [member.seat for member in self._members])
                if seat and not self._closed:
                    self._start(role, seat)

    async def scale(self, router: Callable[[], str]) -> None:
        """Runs until it is cancelled. `router` gives the router's address."""
        await self.started.wait()
        spec, history, limit = self._layout.spec, History(), None
        async with aiohttp.ClientSession() as http:
            while True:
                try:
                    reports = [
                        await fetch_report(http, router(), self._environment[SECRET_ENV], _POLL_SECONDS)
                    ]
                    self._reports = {worker.pod: worker for worker in reports[0].workers if worker.ready}
                except ReportError:  # its supervisor says so if it has died
                    reports = []
                pools = {role: self._pool(role) for role in WORKER_ROLES}
                decision = decide(spec, pools, reports, history, time.monotonic(), complete=bool(reports))
                if decision.change:
                    say("baton", f"{decision.change.reason}: {decision.change.message}")
                if limit != (limit := decision.limit):
                    say(
                        "baton",
                        f"{limit.reason}: {limit.message}" if limit else "scaling is no longer limited",
                    )
                self._desired = decision.desired
                self.adjust()
                await asyncio.sleep(_PAUSE_SECONDS)

    def stop(self, number: signal.Signals) -> None:
        self._closed = True
        for member in self._members:
            member.child.stop(number)

    async def gone(self, timeout: float | None = None) -> None:
        if self._members:
            await asyncio.wait([member.task for member in self._members], timeout=timeout)

    def _staying(self, role: WorkerRole) -> list[_Member]:
        return [member for member in self._members if member.role == role and not member.leaving]

    def _worth(self, member: _Member) -> int:
        """One that is still loading goes first, then the one with the least to finish."""
        report = self._reports.get(member.child.name)
        return report.load.running + report.load.waiting if report else -1

    def _pool(self, role: WorkerRole) -> Pool:
        staying, desired = self._staying(role), self._desired[role]
        ready = sum(member.child.name in self._reports for member in staying)
        leaving = sum(member.role == role and member.leaving for member in self._members)
        return Pool(
            desired, self._layout.gpus[role], ready, len(staying) - ready, desired - len(staying), leaving
        )

    def _start(self, role: WorkerRole, seat: Seat) -> None:
        name = next(name for index in itertools.count() if (name := f"{role}-{index}") not in self.names)
        # A rank that has the host to itself picks its own thread count.
        threads = {"OMP_NUM_THREADS": str(self._layout.threads)} if len(self._layout.slots) > 1 else {}
        environment = {**threads, **self._environment, POD_NAME_ENV: name}
        child = Child(name, self._layout.arguments(role, seat), environment, self._folder)
        member = _Member(role, seat, child, asyncio.create_task(child.supervise(self.started)))
        member.task.add_done_callback(lambda _: self._ended(member))
        self._members.append(member)

    def _dismiss(self, member: _Member) -> None:
        member.leaving = True
        member.child.stop(signal.SIGTERM)
        grace = seconds(self._layout.spec.rollout.drain_timeout) + EXIT_SECONDS
        timer = asyncio.get_running_loop().call_later(grace, member.child.stop, signal.SIGKILL)
        member.task.add_done_callback(lambda _: timer.cancel())

    def _ended(self, member: _Member) -> None:
        self._members.remove(member)
        if member.task.cancelled():
            return
        if (error := member.task.exception()) and not self.failure.done():
            self.failure.set_exception(error)
        elif member.leaving:
            say("baton", f"{member.child.name} has stopped")
