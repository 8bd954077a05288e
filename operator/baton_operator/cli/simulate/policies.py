"""The simulated scaling policies: Baton's, static counts, and a HorizontalPodAutoscaler's."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.spec import Spec, seconds
from baton_operator.autoscaler import LoadHistory, RoleState, ScalingChange, ScalingLimit, decide
from baton_operator.autoscaler.decision import Counts
from baton_operator.autoscaler.history import RollingMax
from baton_runtime.load import RouterReport

RoleStates = Mapping[WorkerRole, RoleState]
Metric = Literal["requests", "busy"]

# Kubernetes' defaults.
SYNC_SECONDS = 15
TOLERANCE = 0.1
GROWTH_PODS, GROWTH_FACTOR = 4, 2


def static(now: float, states: RoleStates, report: Callable[[], RouterReport]) -> Counts:
    return {role: state.desired for role, state in states.items()}


class BatonPolicy:
    def __init__(self, spec: Spec) -> None:
        self.changes: list[tuple[float, ScalingChange]] = []
        self.limits: dict[str, tuple[float, ScalingLimit]] = {}  # by reason: for how long, and the last one
        self._spec, self._history, self._asked_at = spec, LoadHistory(), 0.0

    def __call__(self, now: float, states: RoleStates, report: Callable[[], RouterReport]) -> Counts:
        decision = decide(self._spec, states, [report()], self._history, now, complete=True)
        if decision.change:
            self.changes.append((now, decision.change))
        if limit := decision.limit:
            lasted, _ = self.limits.get(limit.reason, (0, limit))
            self.limits[limit.reason] = lasted + now - self._asked_at, limit
        self._asked_at = now
        return decision.desired


class HpaTargets(NamedTuple):
    """For each pod. `requests` are the running and the waiting; `busy` is the share of time in steps."""

    prefill_metric: Metric
    prefill: float
    decode: float  # always requests: a decode worker is busy with even one


class HpaPolicy:
    """One autoscaler for each role, on its metric's mean over the last period, with no lag."""

    def __init__(self, spec: Spec, targets: HpaTargets) -> None:
        self._spec, self._targets = spec, targets
        self._delay = seconds(spec.autoscaling.scale_down_delay)
        self._advice = {role: RollingMax() for role in WORKER_ROLES}
        self._samples: dict[WorkerRole, list[float]] = {role: [] for role in WORKER_ROLES}
        self._busy: dict[str, float] = {}
        self._asked_at, self._synced_at = -1.0, 0.0

    def __call__(self, now: float, states: RoleStates, report: Callable[[], RouterReport]) -> Counts:
        totals = dict.fromkeys(WORKER_ROLES, 0.0)
        for worker in report().workers:
            load = worker.load
            if worker.role == "prefill" and self._targets.prefill_metric == "busy":
                busy = load.prefill_seconds - self._busy.get(worker.pod, 0)
                totals["prefill"] += busy / (now - self._asked_at)
                self._busy[worker.pod] = load.prefill_seconds
            else:
                totals[worker.role] += load.running + load.waiting
        for role in WORKER_ROLES:
            self._samples[role].append(totals[role])
            if self._asked_at < 0:
                self._advice[role].add(now, states[role].desired, self._delay)
        self._asked_at = now
        if now < self._synced_at + SYNC_SECONDS:
            return static(now, states, report)
        self._synced_at += SYNC_SECONDS
        return {role: self._sync(role, states[role].desired, now) for role in WORKER_ROLES}

    def _sync(self, role: WorkerRole, count: int, now: float) -> int:
        samples, self._samples[role] = self._samples[role], []
        wanted = sum(samples) / len(samples) / getattr(self._targets, role)
        advice = count if abs(wanted - count) <= TOLERANCE * count else math.ceil(wanted)
        self._advice[role].add(now, advice, self._delay)
        if advice > count:
            count = min(advice, max(count + GROWTH_PODS, count * GROWTH_FACTOR))
        else:
            count = min(count, int(self._advice[role].since(now - self._delay)))
        workers = self._spec.workers(role)
        return min(max(count, workers.lower_bound, 1), workers.upper_bound)
