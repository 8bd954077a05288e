"""One pass over one resource: observe its children, decide the counts, plan, write, and report."""

import json
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import aiohttp

from baton_operator.api import names
from baton_operator.api.names import Json, PodRole, ResourceKey, name_of
from baton_operator.api.resource import Resource, parse_resource
from baton_operator.api.spec import Spec, SpecError, seconds
from baton_operator.api.values import Values
from baton_operator.autoscaler import LoadHistory
from baton_operator.controller import metrics
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.kube import KubeClient, KubeError
from baton_operator.controller.pod_events import Stalls
from baton_operator.controller.routers import RouterPoller
from baton_operator.controller.writer import NameTaken, ResourceWriter
from baton_operator.manifests import children
from baton_operator.manifests.guards import guards
from baton_operator.manifests.worker import worker_images
from baton_operator.observe.failures import FailureReason, pod_failure
from baton_operator.observe.pods import GONE_SECONDS, has_ended, is_router, is_scheduled
from baton_operator.observe.replicas import ObservedReplica, replicas_of
from baton_operator.observe.revisions import Census, take_census
from baton_operator.observe.workloads import WORKLOAD_KINDS, with_count
from baton_operator.plan.counts import last_counts, next_counts
from baton_operator.plan.groups import Groups
from baton_operator.plan.rollout import RolloutGoal, plan_rollout
from baton_operator.plan.status import StatusInputs, build_status, has_range, timestamp
from baton_operator.plan.targets import last_good_workloads, target_workloads

# How often load is read and a pass is made: while it can change the counts, with fixed counts, and at zero.
BUSY_SECONDS, STEADY_SECONDS, ASLEEP_SECONDS = 1.0, 3.0, 15.0
# The scheduler tries a pending pod again within 10 s of another's going.
SETTLE_SECONDS = 12
UNREAD_SECONDS = 10
# No event tells when somebody else's object has gone, or when an admission policy has changed.
FIRST_RETRY_SECONDS = 2
MAX_RETRY_SECONDS = {"InvalidSpec": 60, "NameTaken": 5, "ApplyFailed": 60}
_RACES = (404, 409, 429)


@dataclass(frozen=True)
class ReconcileContext:
    kube: KubeClient
    cache: ObjectCache
    http: aiohttp.ClientSession
    values: Values
    secret_seconds: Callable[[], float]  # how long a Secret is trusted to be still there


class Reconciler:
    """What it remembers saves calls and smooths scaling. All that must outlive it is in the cluster."""

    def __init__(self, context: ReconcileContext, body: Json, notify: Callable[[bool], None]) -> None:
        self.uid = body["metadata"]["uid"]
        self._context, self._key = context, ResourceKey(body["metadata"]["namespace"], name_of(body))
        self._writer = ResourceWriter(context.kube, context.cache, body)
        self._routers = RouterPoller(context.http, notify)
        self._stalls = Stalls(context.kube.events_of)
        self._history = LoadHistory()
        self._body = body
        self._pods: list[Json] = []
        self._replicas: list[ObservedReplica] = []
        self._groups = Groups()
        self._secret = self._secret_digest = ""
        self._secret_at = self._departure_at = self._retry_at = -math.inf
        self._refusal: FailureReason | None = None
        self._backoff: float = FIRST_RETRY_SECONDS
        self._decisions: list[tuple[str, str]] = []  # those that have no Event yet
        self._period = BUSY_SECONDS
        self._informed = self._blocked = False

    def close(self) -> None:
        self._routers.close()

    async def reconcile(self, body: Json) -> float:
        """Returns the seconds until the next pass, if nothing happens before."""
        if body["metadata"]["generation"] != self._body["metadata"]["generation"]:
            self._secret_at, self._retry_at, self._backoff = -math.inf, -math.inf, FIRST_RETRY_SECONDS
            self._groups.retry_now()
        if time.monotonic() >= self._retry_at:
            self._refusal = None
        self._body = body
        await self._observe_pods()
        try:
            resource = parse_resource(body)
        except SpecError as error:
            await self._report(self._unplanned(FailureReason("InvalidSpec", str(error))))
            return ASLEEP_SECONDS

        try:
            seen = await self._converge(resource)
        except (SpecError, NameTaken, KubeError) as error:
            passing = isinstance(error, KubeError) and (
                error.status in _RACES or (error.status >= 500 and not self._secret)
            )
            if self._refusal or passing:
                raise
            reason = {SpecError: "InvalidSpec", NameTaken: "NameTaken"}.get(type(error), "ApplyFailed")
            self._refusal, self._retry_at = (
                FailureReason(reason, str(error)),
                time.monotonic() + self._backoff,
            )
            self._backoff = min(2 * self._backoff, MAX_RETRY_SECONDS[reason])
            seen = await self._converge(resource)
        if seen:
            await self._report(seen)
        return min(self._period, self._retry_at - time.monotonic()) if self._refusal else self._period

    @property
    def _status(self) -> Json:
        return dict(self._body.get("status", {}))

    async def _converge(self, resource: Resource) -> StatusInputs | None:
        await self._refresh_secret(resource)
        self._listen()
        self._informed |= self._routers.heard
        if not self._informed:  # after a restart, silence must not be taken for news
            return None

        live = self._writer.owned(*WORKLOAD_KINDS)
        in_use = self._status.get("images") or json.loads(self._recorded(names.IMAGES_ANNOTATION) or "{}")
        images = worker_images(resource.spec, self._context.values, in_use)
        targets = self._targets(resource, images, live)
        # Groups outlive a workload that somebody deletes.
        groups = [replica.revision for replica in self._replicas if replica.group and not replica.terminating]
        absent = [with_count(w, groups.count(name)) for name, w in targets.items() if name not in live]
        workloads, reports = [*absent, *live.values()], self._routers.reports
        census = take_census(workloads, targets, self._replicas, reports, self._groups.failures)
        seen, decision = self._decide(resource.spec, census)
        # A new image is in use only once it has taken over, so that reverting the spec reverts the image.
        rolling = any(r.role != "router" and not r.current for r in seen.revisions)
        seen = replace(seen, images=in_use if self._refusal else {**images, **in_use} if rolling else images)

        if decision and self._status:
            # First, and both at once: an operator that is killed now resumes from these counts.
            pools = build_status(self._body, seen, timestamp())
            await self._write_status(self._status | {role: pools[role] for role in names.WORKER_ROLES})
            self._decisions.append(decision)
        seen = await self._write(resource, targets, seen)
        self._period = _period(resource.spec, seen)
        self._listen()
        return seen

    def _targets(self, resource: Resource, images: dict[str, str], live: dict[str, Json]) -> dict[str, Json]:
        """The current workloads, by name."""
        existing = [*live.values()]
        if not (self._refusal and self._refusal.reason == "InvalidSpec"):
            found = target_workloads(resource, self._context.values, images, self._secret_digest, existing)
            if not self._refusal or all(name_of(target) in live for target in found):
                return {name_of(target): target for target in found}
        return {name_of(target): target for target in last_good_workloads(resource, existing)}

    def _decide(self, spec: Spec, census: Census) -> tuple[StatusInputs, tuple[str, str] | None]:
        now, routers, revisions = time.monotonic(), self._routers, census.revisions
        reports, before = [*routers.reports.values()], last_counts(self._status, revisions)
        counts, decision, limit = next_counts(
            spec,
            before,
            revisions,
            reports,
            self._history,
            now,
            complete=not census.silent,
            blocked=self._blocked,
        )
        desired: dict[PodRole, int] = {role: counts[role] for role in names.WORKER_ROLES}
        desired["router"] = spec.router.replicas
        goal = RolloutGoal(
            desired,
            spec.autoscaling.max_gpus,
            spec.rollout.allow_downtime,
            busy=any(report.in_flight for report in reports),
            kv_transfer_failing=census.kv_transfer_failing,
            blind=census.blind,
            scheduler_grace=now - self._departure_at < SETTLE_SECONDS,
            room=int(self._recorded(names.CAPACITY_ANNOTATION) or 0),
        )
        plan = plan_rollout(revisions, goal)
        self._blocked = bool(plan.blocked)
        errors = [routers.errors[pod] for pod in census.silent if pod in routers.errors and not census.blind]
        seen = StatusInputs(
            spec,
            desired,
            revisions,
            census.failures,
            reports,
            plan,
            limit,
            apply_failure=self._refusal,
            probed=routers.probed,
            probe_error=routers.probe_error,
            report_error=next((why for since, why in errors if now - since > UNREAD_SECONDS), None),
        )
        return seen, decision

    async def _write(self, resource: Resource, targets: dict[str, Json], seen: StatusInputs) -> StatusInputs:
        if not self._refusal:
            front, workers = children.services(resource, seen.images)
            if seen.plan.room:
                workers["metadata"]["annotations"][names.CAPACITY_ANNOTATION] = str(seen.plan.room)
            rendered = [target for target in targets.values() if "uid" not in target["metadata"]]
            protection = guards(resource, self._context.cache.children("Pod", self._key))
            await self._writer.apply([*protection, front, workers, *rendered], seen.plan.replicas)
        try:
            await self._writer.scale(seen.revisions, seen.plan.replicas)
            await self._regroup(resource.spec, seen)
        except NameTaken as error:
            return replace(seen, apply_failure=seen.apply_failure or FailureReason("NameTaken", str(error)))
        except KubeError as error:
            if error.status in _RACES:
                raise
            return replace(seen, apply_failure=seen.apply_failure or FailureReason("ApplyFailed", str(error)))
        return seen

    async def _regroup(self, spec: Spec, seen: StatusInputs) -> None:
        live, now = self._writer.owned("PodTemplate"), time.monotonic()
        moves = self._groups.plan(
            [revision for revision in seen.revisions if revision.name in live],
            self._replicas,
            seen.plan,
            now,
            timeout=seconds(spec.rollout.scheduling_timeout),
            scheduler_grace=now - self._departure_at < SETTLE_SECONDS,
        )
        for group, why in moves.remove:
            await self._writer.remove_group(group)
            if why:
                await self._writer.record("GroupRemoved", f"{name_of(group)}: {why}", warning=True)
        if moves.add:
            await self._writer.add_group(live[moves.add])

    def _recorded(self, annotation: str) -> str:
        service = self._writer.owned("Service").get(names.workers_service_name(self._key.name))
        return names.annotation_of(service, annotation) if service else ""

    async def _observe_pods(self) -> None:
        before, long_ago = self._pods, timestamp(-GONE_SECONDS)
        self._pods = [p for p in self._context.cache.children("Pod", self._key) if not has_ended(p, long_ago)]
        if {name_of(p) for p in before if is_scheduled(p) and not is_router(p)} - {*map(name_of, self._pods)}:
            self._departure_at = time.monotonic()
        groups, now = self._writer.owned("StatefulSet").values(), time.monotonic()
        explained = await self._stalls.explain([*self._pods, *groups], now)
        self._pods = explained[: len(self._pods)]
        self._replicas = self._groups.review(replicas_of(self._pods, explained[len(self._pods) :]), now)

    async def _refresh_secret(self, resource: Resource) -> None:
        """Secrets are not watched: that would need the right to list every Secret."""
        own = f'"{names.secret_name(resource.name)}"'
        missed = any(own in failure.message for failure in filter(None, map(pod_failure, self._pods)))
        age = time.monotonic() - self._secret_at
        if not self._refusal and age > (BUSY_SECONDS if missed else self._context.secret_seconds()):
            self._secret, self._secret_digest = await self._writer.secret(resource)
            self._secret_at = time.monotonic()

    def _listen(self) -> None:
        service = self._writer.owned("Service").get(self._key.name)
        self._routers.follow(self._pods, service, self._secret, self._period)

    def _unplanned(self, apply_failure: FailureReason) -> StatusInputs:
        live = self._writer.owned(*WORKLOAD_KINDS)
        revisions = take_census([*live.values()], live, self._replicas, self._routers.reports).revisions
        desired = {role: sum(r.replicas for r in revisions if r.role == role) for role in names.POD_ROLES}
        return StatusInputs(
            None, desired, revisions, images=self._status.get("images", {}), apply_failure=apply_failure
        )

    async def _write_status(self, status: Json) -> None:
        if status != self._status:
            await self._writer.write_status(status)
            self._body = self._body | {"status": status}

    async def _report(self, seen: StatusInputs) -> None:
        before, status = self._status.get("reason"), build_status(self._body, seen, timestamp())
        await self._write_status(status)
        while self._decisions:
            reason, message = self._decisions.pop(0)
            metrics.DECISIONS.labels(reason).inc()
            await self._writer.record(reason, message)
        for condition in status["conditions"]:
            reason, warning = condition["reason"], condition["type"] == "Degraded"
            if before != reason == status["reason"] and (warning or reason == "RollingOut"):
                await self._writer.record(reason, condition["message"], warning=warning)


def _period(spec: Spec, seen: StatusInputs) -> float:
    awake = any(seen.desired[role] for role in names.WORKER_ROLES)
    moving = any(not r.current or r.serving != seen.desired[r.role] for r in seen.revisions)
    if seen.reports and (moving or (awake and has_range(spec))):
        return BUSY_SECONDS
    return STEADY_SECONDS if awake else ASLEEP_SECONDS
