"""The reconciler of one resource: observe (`observer.py`), plan (`plan/resource.py`), write, update status.

A spec that cannot be applied must not stop the running service from scaling. So a reconcile that fails to
apply it records why and requeues the resource. Until the back-off ends, that failure is an input of each
plan: `PlanInputs.apply_failure`.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import aiohttp

from baton_operator.api import names
from baton_operator.api.names import Json, ResourceKey, name_of
from baton_operator.api.resource import parse_resource
from baton_operator.api.spec import Spec, SpecError
from baton_operator.api.values import Values
from baton_operator.autoscaler import LoadHistory
from baton_operator.controller.adoption import adopt_orphans
from baton_operator.controller.apply_backoff import ApplyBackoff, failure_of, is_race
from baton_operator.controller.auxiliary_writer import AuxiliaryWriter
from baton_operator.controller.cache import ObjectCache
from baton_operator.controller.config_publisher import ConfigPublisher
from baton_operator.controller.config_push import ConfigPusher
from baton_operator.controller.fleet import FleetRollout
from baton_operator.controller.key_secrets import KeySecretPoller
from baton_operator.controller.kube import KubeClient, KubeError
from baton_operator.controller.label_writer import LabelWriter
from baton_operator.controller.node_drain import NodeReader, hold_evictions
from baton_operator.controller.observer import ResourceObserver
from baton_operator.controller.pod_events import PodEventReader
from baton_operator.controller.routers import RouterPoller
from baton_operator.controller.secret import ServiceSecret
from baton_operator.controller.status_writer import StatusWriter
from baton_operator.controller.writer import NameTaken, ResourceWriter
from baton_operator.manifests.kv_store import kv_store_name
from baton_operator.observe.failures import FailureReason
from baton_operator.plan.groups import GroupPlan
from baton_operator.plan.node_drain import nodes_to_read
from baton_operator.plan.resource import (
    PlanInputs,
    ResourcePlan,
    plan_adapters,
    plan_resource,
    plan_store,
    unreadable_spec_status,
)
from baton_operator.plan.status import StatusInputs, has_range
from baton_operator.plan.trial.history import TrialHistory
from baton_operator.plan.trial.traffic import Traffic

# The period of reconciles and of load reports: while the counts can change, with fixed counts, and at zero.
BUSY_SECONDS, STEADY_SECONDS, IDLE_SECONDS = 1.0, 3.0, 15.0


@dataclass(frozen=True)
class ReconcileContext:
    kube: KubeClient
    cache: ObjectCache
    key_secrets: KeySecretPoller
    http: aiohttp.ClientSession
    values: Values
    secret_seconds: Callable[[], float]  # how long a service secret is trusted to be still there
    fleet: FleetRollout
    nodes: NodeReader


class Reconciler:
    """What it remembers only saves calls and smooths scaling. All that must outlive it is in the cluster."""

    def __init__(self, context: ReconcileContext, body: Json, requeue: Callable[[bool], None]) -> None:
        kube, cache = context.kube, context.cache
        self.uid, self._generation = body["metadata"]["uid"], body["metadata"]["generation"]
        self._values, self._fleet, self._key = context.values, context.fleet, ResourceKey.of(body)
        self._adopt_orphans = partial(adopt_orphans, kube, cache, body)
        self._nodes, self._hold_evictions = context.nodes, partial(hold_evictions, kube, cache, body)
        events, routers = PodEventReader(kube.events_of), RouterPoller(context.http, requeue)
        self._observer = ResourceObserver(cache, events, routers, body)
        self._writer = ResourceWriter(kube, cache, body)
        self._auxiliaries = AuxiliaryWriter(kube, cache, body)
        self._labels = LabelWriter(kube, cache, body)
        self._status = StatusWriter(kube, cache, body)
        self._secret = ServiceSecret(self._writer, context.secret_seconds)
        pusher = ConfigPusher(context.http)
        self._config = ConfigPublisher(ResourceKey.of(body), context.key_secrets, self._writer, pusher)
        self._backoff = ApplyBackoff()
        self._history = LoadHistory()
        self._trials = TrialHistory()
        # From the last plan.
        self._rollout_blocked, self._groups, self._period = False, GroupPlan(), BUSY_SECONDS

    def close(self) -> None:
        self._observer.close()
        self._config.close()

    async def reconcile(self, body: Json) -> float:
        """Returns the seconds until the next reconcile, if no event comes first."""
        if body["metadata"]["generation"] != self._generation:
            self._retry_everything(body["metadata"]["generation"])
        replicas = await self._observer.read_replicas(self._groups.desired)
        try:
            resource = parse_resource(body)
        except SpecError as error:
            observed = self._observer.snapshot(body, replicas)
            await self._status.report(body, unreadable_spec_status(observed, failure_of(error)))
            return IDLE_SECONDS

        apply_failure = self._backoff.failure(time.monotonic())
        try:
            if not apply_failure:
                if adopted := await self._adopt_orphans():
                    await self._status.record("Adopted", ", ".join(adopted))
                    return 0  # the replicas were read without the adopted groups
                await self._secret.refresh(resource, replicas)
            if not self._observer.poll_routers(self._secret.value, self._period):
                return self._delay()  # or a restarted operator would take missing reports for failures
            observed = self._observer.snapshot(body, replicas)
            observed = replace(observed, nodes=await self._nodes.read(nodes_to_read(resource.spec, observed)))
            await self._labels.write(resource)  # before any apply, which would forget what was copied
            inputs = PlanInputs(
                resource,
                self._values,
                observed,
                self._secret.digest,
                apply_failure,
                self._rollout_blocked,
                self._groups.backoffs,
                self._fleet.turn(self._key),
                self._config.admitted(observed.routers.reports),
            )
            plan = plan_resource(inputs, self._history, self._trials)
            await self._publish_config(inputs, plan.traffic)
            self._rollout_blocked = bool(plan.rollout.blocked)

            if plan.scaling_change and "conditions" in body.get("status", {}):
                # Before any pod changes, so that an operator that is killed now resumes from these counts.
                body = await self._status.save_counts(body, plan.status, plan.scaling_change)
            await self._hold_evictions(plan.drain.held)  # before a budget grows for a spare
            await self._writer.apply(plan.to_apply, plan.rollout.replicas)
            scale_failure = await self._scale(plan)
            kept = kv_store_name(resource.name) if apply_failure else ""  # as the workers that use it are
            live = [each for each in observed.auxiliaries if each["metadata"]["name"] != kept]
            refusal = await self._auxiliaries.write(plan.auxiliaries, live)
        except (SpecError, NameTaken, KubeError) as error:
            # A back-off for another failure may be the first time that the spec is rendered.
            is_news = isinstance(error, SpecError) and apply_failure != failure_of(error)
            if (apply_failure and not is_news) or self._is_transient(error):
                raise
            self._backoff.record(failure_of(error))
            return 0

        self._fleet.report(self._key, plan.fleet)
        status = replace(
            plan.status,
            apply_failure=apply_failure or scale_failure,
            keys=self._config.status,
            config_pending=self._config.is_pending(plan.status.reports),
            adapters=plan_adapters(inputs, plan, refusal),
            store_problem=plan_store(inputs, plan, refusal),
        )
        self._period = _period(resource.spec, status)
        self._observer.poll_routers(self._secret.value, self._period)
        await self._status.report(body, status)
        return self._delay()

    async def _publish_config(self, inputs: PlanInputs, traffic: Traffic) -> None:
        """Also during a back-off: a key must be revocable while the rest of a spec cannot be applied."""
        try:
            if self._secret.value:
                await self._config.publish(inputs.resource, self._secret, inputs.observed, traffic)
        except (NameTaken, KubeError):
            if not inputs.apply_failure:
                raise

    async def _scale(self, plan: ResourcePlan) -> FailureReason | None:
        """Scales the workloads, and removes and adds groups. Returns why that was refused, if it was."""
        try:
            await self._writer.scale(plan.status.revisions, plan.rollout.replicas, plan.annotations)
            self._groups = plan.groups
            for group, cause in plan.groups.remove:
                await self._writer.remove_group(group)
                if cause:
                    await self._status.record("GroupRemoved", f"{name_of(group)}: {cause}", warning=True)
            if plan.groups.add:
                await self._writer.add_group(plan.groups.add)
        except (NameTaken, KubeError) as error:
            if is_race(error):
                raise
            return failure_of(error)
        return None

    def _retry_everything(self, generation: int) -> None:
        """A new spec ends every back-off."""
        self._generation, self._backoff = generation, ApplyBackoff()
        self._groups = replace(self._groups, backoffs={})
        self._secret.expire()

    def _is_transient(self, error: Exception) -> bool:
        """The work queue retries these. Without the secret, no router could be polled during a back-off."""
        server_error = isinstance(error, KubeError) and error.status >= 500
        return is_race(error) or (server_error and not self._secret.value)

    def _delay(self) -> float:
        return min(self._period, self._backoff.seconds_left(time.monotonic()))


def _period(spec: Spec, status: StatusInputs) -> float:
    has_workers = any(status.desired[role] for role in names.WORKER_ROLES)
    converging = any(not r.current or r.status.serving != status.desired[r.role] for r in status.revisions)
    if status.reports and (converging or status.config_pending or (has_workers and has_range(spec))):
        return BUSY_SECONDS
    return STEADY_SECONDS if has_workers else IDLE_SECONDS
