"""Turns the reports' counters into recent rates, and remembers what each role has needed."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields

from baton_operator.names import WORKER_ROLES, WorkerRole
from baton_runtime.load import Load, RouterReport, WorkerReport

MEMORY_SECONDS = 300
SLICE_SECONDS = 2.0  # calls that come faster share a slice, which bounds the memory
GAP_SECONDS = 30  # without load data for longer, what came before says nothing of now


@dataclass(slots=True)
class Usage:
    """Sums over a stretch of time, and over all workers."""

    seconds: float = 0
    prefill_seconds: float = 0  # wherever it ran
    prefill_tokens: float = 0
    local_prefill_seconds: float = 0  # the part that ran on decode workers
    decode_seconds: float = 0
    decode_steps: float = 0
    stream_seconds: float = 0
    stream_steps: float = 0
    streams: float = 0
    refused: float = 0
    # States, each multiplied by the time that it lasted.
    prefill_workers: float = 0
    decode_workers: float = 0
    queued_tokens: float = 0
    running: float = 0
    waiting: float = 0
    kv_held: float = 0  # in whole pools
    rows_held: float = 0  # in multiples of `maxRunningRequests`

    def plus(self, other: "Usage", sign: int = 1) -> "Usage":
        return Usage(*[getattr(self, name) + sign * getattr(other, name) for name in _SUMS])


_SUMS = [field.name for field in fields(Usage)]


class Peak:
    """The highest value of a recent stretch of time."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, now: float, value: float, keep: float) -> None:
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now, value))
        while self._falling[0][0] < now - keep:
            self._falling.popleft()

    def since(self, moment: float) -> float:
        return next((value for at, value in self._falling if at >= moment), 0.0)


class History:
    """What `decide` keeps between calls for one service."""

    def __init__(self) -> None:
        self.workers: list[WorkerReport] = []  # each once, from the router that heard it last
        self.active_at = 0.0  # when there last was a request
        self.known_at: float | None = None  # when the load data last was whole
        self.known_since = 0.0  # and since when it has been so, short gaps aside
        self.waking_since: float | None = None
        self.solo_step_seconds = 0.0
        self.needs: dict[WorkerRole, Peak] = {role: Peak() for role in WORKER_ROLES}
        self._read_at: float | None = None
        self._loads: dict[str, Load] = {}
        self._routers: dict[str, tuple[float, RouterReport]] = {}
        self._totals = deque([Usage()])  # running sums, so that a window is one subtraction

    def read(self, reports: Sequence[RouterReport], now: float) -> bool:
        """Takes in the reports. Returns whether they show a request, now or since the last ones."""
        if self._read_at is None or not 0 <= now - self._read_at <= GAP_SECONDS:
            self._read_at, self._loads, self._totals = now, {}, deque([Usage()])
        usage = Usage(seconds=now - self._read_at)
        self._read_at = now

        requested = False
        for report in reports:
            _, before = self._routers.get(report.incarnation, (now, report))
            usage.refused += max(0, report.refused - before.refused)
            requested |= bool(report.held or report.in_flight or report.requests > before.requests)
            self._routers[report.incarnation] = now, report
        self._routers = {key: seen for key, seen in self._routers.items() if now - seen[0] <= GAP_SECONDS}

        listed = sorted((w for report in reports for w in report.workers), key=lambda w: w.load.uptime)
        self.workers = list({worker.incarnation: worker for worker in listed}.values())
        loads = {}
        for worker in self.workers:
            before_load = self._loads.get(worker.incarnation, worker.load)
            # Another router's copy may be older than the one that was counted last.
            loads[worker.incarnation] = load = max(worker.load, before_load, key=lambda load: load.uptime)
            _count(usage, worker, before_load, load)
        self._loads = loads
        if solo := sorted(filter(None, (w.load.solo_step_seconds for w in self.workers))):
            self.solo_step_seconds = solo[(len(solo) - 1) // 2]

        totals = self._totals
        total = totals[-1].plus(usage)
        if len(totals) > 1 and totals[-1].seconds - totals[-2].seconds < SLICE_SECONDS:
            totals.pop()
        totals.append(total)
        while total.seconds - totals[1].seconds > MEMORY_SECONDS:
            totals.popleft()
        return requested

    def usage(self, seconds: float, ago: float = 0) -> Usage:
        """Of about `seconds` that ended `ago`, or of as much of them as is known."""
        return self._total(ago).plus(self._total(ago + seconds), -1)

    def _total(self, ago: float) -> Usage:
        moment = self._totals[-1].seconds - ago
        return next((total for total in reversed(self._totals) if total.seconds <= moment), self._totals[0])


def _count(usage: Usage, worker: WorkerReport, before: Load, load: Load) -> None:
    prefill_seconds = load.prefill_seconds - before.prefill_seconds
    usage.prefill_seconds += prefill_seconds
    usage.prefill_tokens += load.prefill_tokens - before.prefill_tokens
    if worker.role == "prefill":
        usage.prefill_workers += usage.seconds * worker.ready
        return
    usage.local_prefill_seconds += prefill_seconds
    usage.decode_seconds += load.decode_seconds - before.decode_seconds
    usage.decode_steps += load.decode_steps - before.decode_steps
    usage.stream_seconds += load.stream_seconds - before.stream_seconds
    usage.stream_steps += load.stream_steps - before.stream_steps
    usage.streams += load.streams - before.streams
    usage.decode_workers += usage.seconds * worker.ready
    # A decode worker owns each request, so this has the prompts that wait at prefill workers too.
    usage.queued_tokens += usage.seconds * load.pending_tokens
    usage.running += usage.seconds * load.running
    usage.waiting += usage.seconds * load.waiting
    usage.kv_held += usage.seconds * load.pages_in_use / max(1, worker.pages_total)
    usage.rows_held += usage.seconds * load.running / max(1, worker.max_running)
