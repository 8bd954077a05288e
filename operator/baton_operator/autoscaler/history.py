"""The load history: recent rates from the reports' counters, each role's recent demand, and the reserve."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from operator import add, sub

from msgspec import Struct
from msgspec.structs import astuple

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.autoscaler.reserve import BurstReserve
from baton_runtime.load import RouterReport, TierLoad, WorkerLoad, WorkerReport, seconds_of

MEMORY_SECONDS = 300
SLICE_SECONDS = 1.5  # calls that come faster share a slice, which bounds the memory
PROMPT_MEMORY_SECONDS = 120
SATURATED = 0.9  # a prefill role that is busier than this makes requests wait
GAP_SECONDS = 30  # without load data for longer, what came before says nothing of now


class LoadSums(Struct):
    """Sums over a stretch of time, and over all workers.

    They leave out `batch` requests. Those fill whatever capacity there is, so they would always ask for more.
    """

    seconds: float = 0
    remote_prefill_seconds: float = 0  # on prefill workers, held-up handoffs included
    prefill_tokens: float = 0
    loaded_tokens: float = 0  # from host memory or the store
    loading_seconds: float = 0  # that requests waited for those
    prefill_copy_seconds: float = 0  # the part of it that was for host memory, on each role
    decode_copy_seconds: float = 0
    local_prefill_seconds: float = 0  # on decode workers
    unsent_prefill_seconds: float = 0  # of those, while the prefill role had spare capacity
    decode_seconds: float = 0
    decode_steps: float = 0
    stream_seconds: float = 0
    stream_steps: float = 0
    streams: float = 0
    requests: float = 0
    unevenness: float = 0  # as large as `requests` if they come independently, and larger in bursts
    refused: float = 0
    # States, each multiplied by the time that it lasted.
    prefill_workers: float = 0
    busy_prefill_workers: float = 0
    decode_workers: float = 0
    queued_tokens: float = 0
    running: float = 0
    waiting: float = 0
    kv_held: float = 0  # in whole pools, of pages or of states: whichever a worker is shorter of
    rows_held: float = 0  # in multiples of `maxRunningRequests`
    held: float = 0  # the larger of those two, less what waited for a saturated prefill role

    def mean(self, name: str) -> float:
        """A rate for each second, or a state's mean."""
        return getattr(self, name) / self.seconds if self.seconds else 0

    def __add__(self, other: "LoadSums") -> "LoadSums":
        return LoadSums(*map(add, astuple(self), astuple(other)))

    def __sub__(self, other: "LoadSums") -> "LoadSums":
        return LoadSums(*map(sub, astuple(self), astuple(other)))


class RollingMax:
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


class LoadHistory:
    """What `decide` keeps between calls for one service."""

    def __init__(self) -> None:
        self.workers: list[WorkerReport] = []  # each once, from the router that heard it last
        self.active_at = 0.0  # when there last was a request
        self.known_at: float | None = None  # when the load data last was whole
        self.known_since = 0.0  # and since when it has been so, short gaps aside
        self.starting_since: float | None = None
        self.solo_step_seconds = 0.0
        self.prompt_times: dict[float, float] = {}  # recent prompts, counted by their own seconds
        self.slow_prompts = False
        self.needs: dict[WorkerRole, RollingMax] = {role: RollingMax() for role in WORKER_ROLES}
        self.reserve = BurstReserve()
        self.grown_at = dict.fromkeys(WORKER_ROLES, -math.inf)
        self._read_at: float | None = None
        self._loads: dict[str, WorkerLoad] = {}
        self._routers: dict[str, tuple[float, RouterReport]] = {}
        self._open = LoadSums()
        self._totals = [LoadSums()]  # running sums of the slices, so that a window is one subtraction

    def read(self, reports: Sequence[RouterReport], now: float) -> bool:
        """Takes in the reports. Returns whether they show a request, now or since the last ones."""
        if self._read_at is None or not 0 <= now - self._read_at <= GAP_SECONDS:
            self._read_at, self._loads, self._routers = now, {}, {}
            self._open, self._totals, self.prompt_times = LoadSums(), [LoadSums()], {}
        usage = LoadSums(seconds=now - self._read_at)
        self._read_at = now

        requested = False
        for report in reports:
            _, before = self._routers.get(report.incarnation, (now, report))
            usage.refused += max(0, report.refused - before.refused)
            arrived = max(0, report.requests - before.requests)
            usage.requests += max(0, arrived - (report.batch_requests - before.batch_requests))
            requested |= bool(report.held or report.in_flight or arrived)
            self._routers[report.incarnation] = now, report
        self._routers = {key: seen for key, seen in self._routers.items() if now - seen[0] <= GAP_SECONDS}

        listed = sorted((w for report in reports for w in report.workers), key=lambda w: w.load.uptime)
        self.workers = list({worker.incarnation: worker for worker in listed}.values())
        fading = math.exp(-usage.seconds / PROMPT_MEMORY_SECONDS)
        times = self.prompt_times = {own: n * fading for own, n in self.prompt_times.items() if n > 0.1}
        loads = {}
        for worker in self.workers:
            before_load = self._loads.get(worker.incarnation, worker.load)
            # Another router's copy may be older than the one that was counted last.
            loads[worker.incarnation] = load = max(worker.load, before_load, key=lambda load: load.uptime)
            _count(usage, worker, before_load, load)
            part = _interactive_part_of_prompts(before_load, load)
            for bin, count in load.prompt_times.items():
                if (new := part * (count - before_load.prompt_times.get(bin, 0))) > 0:
                    times[seconds_of(bin)] = times.get(seconds_of(bin), 0) + new
        self._loads = loads
        if solo := sorted(filter(None, (w.load.solo_step_seconds for w in self.workers))):
            self.solo_step_seconds = solo[(len(solo) - 1) // 2]

        self._open += usage
        if self._open.seconds >= SLICE_SECONDS:
            self._close_slice()
        return requested

    def _close_slice(self) -> None:
        usage, before, totals = self._open, self.usage(0), self._totals
        if before.seconds:  # the change from one slice to the next, so that a trend is not taken for bursts
            change = usage.mean("requests") - before.mean("requests")
            usage.unevenness = change**2 / (1 / usage.seconds + 1 / before.seconds) * usage.seconds
        # Slice by slice, or what an overloaded prefill role caused would be decode's need once it is over.
        usage.held = max(usage.kv_held, usage.rows_held)
        if usage.busy_prefill_workers < SATURATED * usage.prefill_workers:
            usage.unsent_prefill_seconds = usage.local_prefill_seconds
        elif usage.prefill_workers and usage.running > usage.stream_seconds:
            usage.held *= usage.stream_seconds / usage.running
        totals.append(totals[-1] + usage)
        self._open = LoadSums()
        while totals[-1].seconds - totals[1].seconds > MEMORY_SECONDS:
            del totals[0]

    def usage(self, seconds: float, ago: float = 0) -> LoadSums:
        """Of about `seconds` that ended `ago`, as far as they are known, and of one slice at least."""
        totals = self._totals
        end, start = (
            bisect_right(totals, totals[-1].seconds - back, key=lambda total: total.seconds) - 1
            for back in (ago, ago + seconds)
        )
        end = min(max(end, 1), len(totals) - 1)
        return totals[end] - totals[max(0, min(start, end - 1))]


def _interactive_part(total: int, batch: int, otherwise: float = 1) -> float:
    return min(1, max(0, 1 - batch / total)) if total > 0 else otherwise


def _interactive_part_of_prompts(before: WorkerLoad, load: WorkerLoad) -> float:
    """Of the time that went to prompts, by their tokens. With none computed, by the requests it holds."""
    return _interactive_part(
        load.prefill_tokens - before.prefill_tokens,
        load.batch_prefill_tokens - before.batch_prefill_tokens,
        _interactive_part(load.running + load.waiting, load.batch_running + load.batch_waiting),
    )


def _interactive_part_of_steps(before: WorkerLoad, load: WorkerLoad) -> float:
    """Of the mean number of streams. `running` would not do, since it has the batch requests in a handoff."""
    stream_seconds = load.stream_seconds - before.stream_seconds
    if stream_seconds <= 0 or not (before.batch_running or load.batch_running):
        return _interactive_part(load.streams - before.streams, load.batch_streams - before.batch_streams)
    running = (before.running - before.batch_running + load.running - load.batch_running) / 2
    return min(1, running * (load.uptime - before.uptime) / stream_seconds)


def _loaded(before: TierLoad | None, tier: TierLoad | None) -> tuple[int, float]:
    """The tokens that a worker has loaded from a tier, and the seconds that this took."""
    tokens = tier.loaded_tokens - before.loaded_tokens if before and tier else 0
    return tokens, tokens / tier.tokens_per_second if tier and tier.tokens_per_second else 0


def _count(usage: LoadSums, worker: WorkerReport, before: WorkerLoad, load: WorkerLoad) -> None:
    part = _interactive_part_of_prompts(before, load)
    prefill_seconds = part * (load.prefill_seconds - before.prefill_seconds)
    computed = part * (load.prefill_tokens - before.prefill_tokens)
    usage.prefill_tokens += computed
    host_tokens, host_seconds = _loaded(before.host, load.host)
    store_tokens, store_seconds = _loaded(before.store, load.store)
    usage.loaded_tokens += part * (host_tokens + store_tokens)
    usage.loading_seconds += part * (host_seconds + store_seconds)
    copying = part * min(host_seconds, load.uptime - before.uptime)
    if worker.role == "prefill":
        usage.prefill_copy_seconds += copying
        busy = prefill_seconds + part * (load.handoff_seconds - before.handoff_seconds)
        usage.remote_prefill_seconds += busy
        # A long step is counted only when it ends, but a queue that lasted shows that there was no pause.
        queued = before.pending_tokens - before.batch_pending_tokens
        usage.busy_prefill_workers += usage.seconds if queued > computed else busy
        usage.prefill_workers += usage.seconds
        return
    usage.local_prefill_seconds += prefill_seconds
    usage.decode_copy_seconds += copying
    running = load.running - load.batch_running
    part = _interactive_part_of_steps(before, load)
    usage.decode_seconds += part * (load.decode_seconds - before.decode_seconds)
    usage.decode_steps += part * (load.decode_steps - before.decode_steps)
    usage.stream_seconds += part * (load.stream_seconds - before.stream_seconds)
    usage.stream_steps += part * (load.stream_steps - before.stream_steps)
    usage.streams += max(0, load.streams - before.streams - (load.batch_streams - before.batch_streams))
    usage.decode_workers += usage.seconds
    # A decode worker owns each request, so this has the prompts that wait at prefill workers too.
    usage.queued_tokens += usage.seconds * (load.pending_tokens - load.batch_pending_tokens)
    usage.running += usage.seconds * running
    usage.waiting += usage.seconds * (load.waiting - load.batch_waiting)
    pages = max(0, load.pages_in_use - load.batch_pages_in_use) / max(1, worker.pages_total)
    states = _interactive_part(load.running, load.batch_running) * load.states_in_use
    usage.kv_held += usage.seconds * max(pages, states / max(1, worker.states_total))
    usage.rows_held += usage.seconds * running / max(1, worker.max_running)
