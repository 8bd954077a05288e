"""Listens to one service's routers in the background, so that no pass waits for a pod."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial

import aiohttp

from baton_operator.api.names import PORT, Json, name_of
from baton_operator.controller import metrics
from baton_operator.controller.reports import TIMEOUT_SECONDS, ReportError, fetch_report
from baton_operator.observe.pods import is_ready, is_router
from baton_runtime.load import RouterReport

_PAUSE_SECONDS = 0.5
_PROBE_SECONDS = 5


class RouterPoller:
    """`notify` is called when there is more news than a change of load; its argument says to hurry."""

    def __init__(self, http: aiohttp.ClientSession, notify: Callable[[bool], None]) -> None:
        self.reports: dict[str, RouterReport] = {}  # by pod
        self.errors: dict[str, tuple[float, str]] = {}  # likewise: since when it gives no report, and why
        self.probe_error: str | None = None  # why the Service's /ready does not answer 200
        self.probed = False
        self._http, self._notify = http, notify
        self._pods: set[str] = set()
        self._url: str | None = None
        self._tasks: dict[object, asyncio.Task[None]] = {}

    @property
    def heard(self) -> bool:
        """Whether everything has been tried once."""
        return self._pods <= {*self.reports, *self.errors} and (self.probed or not self._url)

    def follow(self, pods: Sequence[Json], service: Json | None, secret: str, period: float) -> None:
        """Reads each router's load every `period` seconds, and at once when it holds a request."""
        running = [pod for pod in pods if is_router(pod) and pod["status"].get("phase") == "Running"]
        addresses = {name_of(pod): _address(ip) for pod in running if (ip := pod["status"].get("podIP"))}
        url = None
        if service and any(map(is_ready, running)):
            url = f"http://{_address(service['spec']['clusterIP'])}/ready"
        self._pods = set(addresses)
        self.reports = {pod: report for pod, report in self.reports.items() if pod in addresses}
        self.errors = {pod: error for pod, error in self.errors.items() if pod in addresses}
        if url != self._url:
            self._url, self.probed, self.probe_error = url, False, None

        wanted: dict[object, Callable[[], Coroutine[None, None, None]]] = {
            (pod, address, secret, period): partial(self._read, pod, address, secret, period)
            for pod, address in addresses.items()
        }
        if url:
            wanted[url] = partial(self._probe, url)
        for job, task in list(self._tasks.items()):
            if job not in wanted or task.done():
                del self._tasks[job]
                if not task.cancel():
                    task.result()  # a bug, which the failed pass brings to light
        for job in wanted.keys() - self._tasks.keys():
            self._tasks[job] = asyncio.create_task(wanted[job]())

    def close(self) -> None:
        self.follow([], None, "", 0)

    async def _read(self, pod: str, address: str, secret: str, period: float) -> None:
        wait = 0.0
        while True:
            began, before = time.monotonic(), self.reports.get(pod)
            try:
                report = await fetch_report(self._http, address, secret, wait)
            except ReportError as error:
                metrics.LOAD_READS.labels("error").inc()
                self.reports.pop(pod, None)
                if pod not in self.errors:
                    self._notify(False)
                self.errors[pod] = self.errors.get(pod, (began, ""))[0], str(error)
                wait = 0
            else:
                metrics.LOAD_READS.labels("ok").inc()
                self.errors.pop(pod, None)
                self.reports[pod] = report
                if not before or _significant_part(before) != _significant_part(report):
                    self._notify(report.held > 0)
                wait = period
            await asyncio.sleep(max(0, began + _PAUSE_SECONDS - time.monotonic()))

    async def _probe(self, url: str) -> None:
        """Goes the way of a client's request, since ready pods do not yet mean a routed Service."""
        while True:
            # Twice, because one connection can meet a router that is just leaving.
            probe_error = await self._ask(url) and await self._ask(url)
            if not self.probed or probe_error != self.probe_error:
                self.probed, self.probe_error = True, probe_error
                self._notify(False)
            await asyncio.sleep(_PAUSE_SECONDS if probe_error else _PROBE_SECONDS)

    async def _ask(self, url: str) -> str | None:
        timeout = aiohttp.ClientTimeout(TIMEOUT_SECONDS)
        try:
            async with self._http.get(url, allow_redirects=False, timeout=timeout) as reply:
                return None if reply.status == 200 else f"{url} answered {reply.status}"
        except (aiohttp.ClientError, TimeoutError):
            return f"the operator cannot reach {url}; a NetworkPolicy must let it in"


def _significant_part(report: RouterReport) -> object:
    workers = {(worker.pod, worker.ready) for worker in report.workers}
    return report.held > 0, report.handoff_fault, workers


def _address(host: str) -> str:
    return f"[{host}]:{PORT}" if ":" in host else f"{host}:{PORT}"
