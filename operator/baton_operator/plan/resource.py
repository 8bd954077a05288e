"""The plan for one resource: target workloads, desired counts, the rollout's next step, and groups."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from baton_operator.api import names
from baton_operator.api.names import Json, PodRole, name_of
from baton_operator.api.resource import Resource
from baton_operator.api.spec import seconds
from baton_operator.api.values import Values
from baton_operator.autoscaler import LoadHistory, ScalingChange
from baton_operator.manifests import children
from baton_operator.manifests.file_server import (
    adapter_claims,
    file_server_name,
    file_server_objects,
    served_adapters,
)
from baton_operator.manifests.kv_store import kv_store_name, kv_store_objects
from baton_operator.manifests.network_policy import network_policy
from baton_operator.manifests.pdb import disruption_budgets
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.file_servers import file_server_state
from baton_operator.observe.released import released_images
from baton_operator.observe.revisions import ObservedRevisions, observe_revisions
from baton_operator.observe.state import ObservedState
from baton_operator.observe.trials import RevisionRecord, revision_records
from baton_operator.observe.workloads import is_grouped, with_count
from baton_operator.plan.adapter_status import AdapterTally, adapter_progress, flagged_progress
from baton_operator.plan.counts import last_counts, next_counts
from baton_operator.plan.groups import GangBackoff, GroupPlan, plan_groups
from baton_operator.plan.images import FleetStanding, FleetTurn, ImagePlan, plan_images
from baton_operator.plan.node_drain import DrainPlan, plan_node_drain
from baton_operator.plan.rollout.planner import RolloutPlan
from baton_operator.plan.rollout.state import RolloutGoal, RolloutSignals
from baton_operator.plan.status import StatusInputs
from baton_operator.plan.store_status import store_problem
from baton_operator.plan.targets import TargetWorkloads, last_good_workloads, target_workloads
from baton_operator.plan.trial.history import TrialHistory
from baton_operator.plan.trial.judge import Trial, judge
from baton_operator.plan.trial.planner import Annotations, as_judged, plan_trial
from baton_operator.plan.trial.state import TrialInputs
from baton_operator.plan.trial.traffic import Traffic, plan_traffic
from baton_operator.plan.wake_failure import wake_failure

# A router that gives no report for this long shows in the status.
REPORT_GRACE_SECONDS = 10


@dataclass(frozen=True)
class PlanInputs:
    resource: Resource
    values: Values
    observed: ObservedState
    secret_digest: str
    # Why the spec could not be applied, until that is tried again. Meanwhile the plan applies nothing, and
    # only scales workloads that exist.
    apply_failure: FailureReason | None
    # From the last plan.
    rollout_blocked: bool
    gang_backoffs: Mapping[str, GangBackoff]
    fleet_turn: FleetTurn = field(default_factory=FleetTurn)
    admitted: Collection[str] | None = None  # as in `TrialInputs`


@dataclass(frozen=True)
class ResourcePlan:
    to_apply: list[Json]
    rollout: RolloutPlan
    groups: GroupPlan
    drain: DrainPlan
    scaling_change: ScalingChange | None
    status: StatusInputs
    auxiliaries: list[Json]  # of the store, and of file servers, which go on while the spec cannot be applied
    adapters_by_flag: bool
    fleet: FleetStanding
    traffic: Traffic
    annotations: Mapping[str, Annotations]  # the changes, by workload


def plan_resource(inputs: PlanInputs, history: LoadHistory, trials: TrialHistory) -> ResourcePlan:
    """It changes nothing but the two histories, to which it adds the routers' reports."""
    spec, observed = inputs.resource.spec, inputs.observed
    images = plan_images(spec, inputs.values, observed, inputs.fleet_turn)
    targets = _targets(inputs, images)
    workloads = _with_missing(targets, observed)
    found = _observe(inputs, workloads, {*map(name_of, targets.current)})
    trial = _judge(inputs, images, workloads, found, trials)
    # A rollback is planned as a revert would be. The status still calls the spec's revisions current.
    planned = _observe(inputs, workloads, trial.goal) if trial.rolls_back else found
    revisions, reports = as_judged(trial, planned.revisions), [*observed.routers.reports.values()]

    scaling = next_counts(
        spec,
        last_counts(observed.status, revisions),
        revisions,
        reports,
        history,
        observed.now,
        complete=not found.silent_routers,
        rollout_blocked=inputs.rollout_blocked,
        checks_prefill=not trial.halt and any(revision.role == "prefill" for revision in trial.unchecked),
    )
    desired: dict[PodRole, int] = {role: scaling.desired[role] for role in names.WORKER_ROLES}
    desired["router"] = spec.router.replicas

    drain = plan_node_drain(spec, desired, found, observed, applies=not inputs.apply_failure)
    goal = RolloutGoal(drain.with_spares(desired), spec.autoscaling.max_gpus, spec.rollout.allow_downtime)
    rollout, routing, annotations = plan_trial(trial, revisions, goal, _signals(observed, planned))
    grouped = {name_of(workload) for workload in workloads if is_grouped(workload)}
    groups = plan_groups(
        [revision for revision in revisions if revision.name in grouped],
        observed.replicas,
        rollout,
        inputs.gang_backoffs,
        observed.now,
        timeout=seconds(spec.rollout.scheduling_timeout),
        scheduler_grace=observed.scheduler_grace,
    )

    status = StatusInputs(
        spec,
        desired,
        as_judged(trial, found.revisions),
        found.failures,
        reports,
        rollout,
        scaling.limit,
        _images_in_use(inputs, images, found),
        inputs.apply_failure,
        observed.routers.probed,
        observed.routers.probe_error,
        _report_error(observed, found, trial),
        outdated_image=images.outdated,
        node_drain="; ".join(drain.notes),
        workloads=workloads,
        replicas=observed.replicas,
        reserve=scaling.reserve,
    )
    to_apply = [] if inputs.apply_failure else _objects(inputs, targets, status.images, rollout, drain)
    servers = file_server_objects(inputs.resource, inputs.values, targets.current, inputs.secret_digest)
    if not inputs.apply_failure:  # or rendering could raise again
        servers += kv_store_objects(inputs.resource, inputs.values, inputs.secret_digest)
    fleet = images.standing(status.revisions, halted=rollout.halted or bool(inputs.apply_failure))
    traffic = plan_traffic(trial, routing, wake_failure(trial, found.failures, rollout.replicas, observed))
    return ResourcePlan(
        to_apply,
        rollout,
        groups,
        drain,
        scaling.change,
        status,
        servers,
        targets.by_flag,
        fleet,
        traffic,
        annotations,
    )


def plan_adapters(inputs: PlanInputs, plan: ResourcePlan, refusal: FailureReason | None) -> AdapterTally:
    """`refusal` is why the plan's file servers could not be written, if they could not."""
    resource, observed = inputs.resource, inputs.observed
    if plan.adapters_by_flag:
        return flagged_progress([adapter.name for adapter in resource.spec.adapters], plan.status.revisions)
    wanted, servers = {*map(name_of, plan.auxiliaries)}, {}
    for claim in adapter_claims(resource):
        if (name := file_server_name(resource.name, claim)) in wanted:
            state = file_server_state(name, observed)
            is_refused = refusal and name not in map(name_of, observed.auxiliaries)
            servers[claim] = state._replace(failure=refusal) if is_refused else state
    return adapter_progress(served_adapters(resource), plan.status.reports, servers)


def plan_store(inputs: PlanInputs, plan: ResourcePlan, refusal: FailureReason | None) -> FailureReason | None:
    """Why the spec's KV store does not work, if it has one that does not. `refusal` is as above."""
    if not inputs.resource.spec.kv_store:
        return None
    return store_problem(kv_store_name(inputs.resource.name), inputs.observed, plan.status.reports, refusal)


def unreadable_spec_status(observed: ObservedState, failure: FailureReason) -> StatusInputs:
    """For a spec that does not even parse. There is no plan, so everything stays as it is."""
    live, reports = observed.workloads, observed.routers.reports
    revisions = observe_revisions([*live.values()], live, observed.replicas, reports).revisions
    desired = {role: sum(r.replicas for r in revisions if r.role == role) for role in names.POD_ROLES}
    images = observed.status.get("images", {})
    return StatusInputs(None, desired, revisions, images=images, apply_failure=failure)


def _targets(inputs: PlanInputs, images: ImagePlan) -> TargetWorkloads:
    """After a failure to apply, the spec's workloads stay the targets only if they all exist."""
    live, failure = inputs.observed.workloads, inputs.apply_failure
    if not (failure and failure.reason == "InvalidSpec"):  # or rendering would raise again
        released = released_images(inputs.observed)
        targets = target_workloads(
            inputs.resource, inputs.values, images.wanted, inputs.secret_digest, [*live.values()], released
        )
        if not failure or all(name_of(target) in live for target in targets.current):
            return targets._replace(to_apply=[*map(images.marked, targets.to_apply)])
    return TargetWorkloads(last_good_workloads(inputs.resource, [*live.values()]), [])


def _with_missing(targets: TargetWorkloads, observed: ObservedState) -> list[Json]:
    """The live workloads, after the targets that do not exist. Groups outlive a workload that is deleted."""
    groups = [replica.revision for replica in observed.replicas if replica.group and not replica.terminating]
    missing = [target for target in targets.current if name_of(target) not in observed.workloads]
    return [*(with_count(w, groups.count(name_of(w))) for w in missing), *observed.workloads.values()]


def _observe(inputs: PlanInputs, workloads: Sequence[Json], current: Collection[str]) -> ObservedRevisions:
    observed = inputs.observed
    gang_failures = {name: backoff.failure for name, backoff in inputs.gang_backoffs.items()}
    return observe_revisions(workloads, current, observed.replicas, observed.routers.reports, gang_failures)


def _judge(
    inputs: PlanInputs,
    images: ImagePlan,
    workloads: Sequence[Json],
    found: ObservedRevisions,
    history: TrialHistory,
) -> Trial:
    observed, reports = inputs.observed, inputs.observed.routers.reports
    outdated = {pod for pod, report in reports.items() if report.revisions is None}
    records = revision_records(workloads)
    workers = {revision.name for revision in found.revisions if revision.role != "router"}
    served = {name: record for name, record in records.items() if record.trusted and name in workers}
    facts = TrialInputs(
        inputs.resource.spec,
        found.revisions,
        records,
        [*reports.values()],
        {
            replica.revision
            for replica in observed.replicas
            if replica.leader in outdated and not replica.terminating
        },
        inputs.admitted,
        observed.now,
        _only_secret_changed(inputs, images, served),
    )
    return judge(facts, history)


def _only_secret_changed(inputs: PlanInputs, images: ImagePlan, served: Mapping[str, RevisionRecord]) -> bool:
    """Whether the workers that have `served` are the spec's, but for an earlier service secret."""

    def targets_with(secret: str) -> set[str]:
        return {*map(name_of, _targets(replace(inputs, secret_digest=secret), images).current)}

    has_changed = any(record.secret != inputs.secret_digest for record in served.values())
    return has_changed and all(name in targets_with(record.secret) for name, record in served.items())


def _signals(observed: ObservedState, found: ObservedRevisions) -> RolloutSignals:
    return RolloutSignals(
        requests_in_flight=any(report.in_flight for report in observed.routers.reports.values()),
        kv_transfer_failing=found.kv_transfer_failing,
        old_routers_unreachable=found.old_routers_unreachable,
        scheduler_grace=observed.scheduler_grace,
        peak_capacity=observed.peak_capacity,
    )


def _images_in_use(inputs: PlanInputs, images: ImagePlan, found: ObservedRevisions) -> Mapping[str, str]:
    """A new image is in use only once it has taken over, so that reverting the spec reverts the image."""
    if inputs.apply_failure:
        return inputs.observed.images_in_use
    rolling = any(r.role != "router" and not r.current for r in found.revisions)
    return {**images.wanted, **images.in_use} if rolling else images.wanted


def _report_error(observed: ObservedState, found: ObservedRevisions, trial: Trial) -> str | None:
    if found.old_routers_unreachable and not trial.is_open:  # as expected while a new secret rolls out
        return None
    errors = filter(None, map(observed.routers.errors.get, found.silent_routers))
    return next((why for since, why in errors if observed.now - since > REPORT_GRACE_SECONDS), None)


def _objects(
    inputs: PlanInputs,
    targets: TargetWorkloads,
    images: Mapping[str, str],
    rollout: RolloutPlan,
    drain: DrainPlan,
) -> list[Json]:
    """In the order in which they are applied: a pod is protected from its start."""
    resource, observed = inputs.resource, inputs.observed
    return [
        network_policy(resource),
        *disruption_budgets(resource, observed.pods, observed.wall_time, drain.unready),
        *children.services(resource, images, rollout.peak_capacity),
        *targets.to_apply,
    ]
