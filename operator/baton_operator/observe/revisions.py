"""Counts a resource's replicas by revision and state, from their pods and from what the routers report."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import cast

from baton_operator.api import names
from baton_operator.api.names import Json, PodRole, annotation_of, label_of, name_of
from baton_operator.observe.failures import FailureReason, deployment_failure, is_restarting
from baton_operator.observe.pods import gpus, has_own_scheduler, is_on_lost_node, request
from baton_operator.observe.replicas import ObservedReplica, best_first
from baton_operator.observe.workloads import count_of, is_grouped, nodes_of, template_of
from baton_operator.plan.rollout import Awaited, Revision
from baton_runtime.load import RouterReport, WorkerReport


@dataclass(frozen=True)
class Census:
    revisions: list[Revision]  # the newest first
    failures: dict[str, FailureReason]  # by revision
    kv_transfer_failing: bool  # `Goal.kv_transfer_failing`
    blind: bool  # `Goal.blind`
    silent: list[str]  # the routers that take requests and give no report


def take_census(
    workloads: Sequence[Json],
    current: Collection[str],
    replicas: Sequence[ObservedReplica],
    reports: Mapping[str, RouterReport],
    setbacks: Mapping[str, FailureReason] | None = None,
) -> Census:
    """`workloads` go from the newest to the oldest, and `reports` are by the router's pod.

    `setbacks` are `Groups.failures`.
    """
    routers = [r for r in replicas if r.role == "router" and not r.terminating]
    silent = [router.leader for router in routers if router.ready and router.leader not in reports]
    heard = [reports[router.leader] for router in routers if router.leader in reports]
    views = [{worker.pod for worker in report.workers if worker.ready} for report in heard]
    if silent:  # it has seen nothing, for all that is known
        views.append(set())
    seen = set.intersection(*views) if views else None
    listed = {worker.pod: worker for report in reports.values() for worker in report.workers}

    by_revision: dict[str, list[ObservedReplica]] = {}
    for replica in replicas:
        by_revision.setdefault(replica.revision, []).append(replica)

    revisions, failures, cut_off = [], {}, set()
    for workload in workloads:
        name = name_of(workload)
        own = by_revision.pop(name, [])
        revision, found = _count(workload, name in current, own, seen, listed, (setbacks or {}).get(name))
        if revision.role != "router":
            revision = replace(revision, awaits=_awaited(workload, own, found, workloads))
        if revision.current and revision.role != "router":
            revision, found = _note_crowding(revision, found, workload, workloads, current)
        revisions.append(revision)
        if found:
            failures[name] = found[0]
        if any(listed[replica.leader].handoff_fault for replica in own if replica.leader in listed):
            cut_off.add(revision)
    for name, own in by_revision.items():  # pods that have outlived their workload still hold their GPUs
        terminating = [replica for replica in own if replica.terminating and replica.pods]
        if terminating and (role := terminating[0].role) in names.WORKER_ROLES:
            each = gpus(terminating[0].pods[0]["spec"]) * terminating[0].nodes
            revisions.append(Revision(name, role, False, gpus=each, terminating=len(terminating)))

    new_workers = [r for r in revisions if r.current and r.role != "router"]
    kv_transfer_failing = bool(cut_off) and cut_off <= {*new_workers} and all(r.ready for r in new_workers)
    blind = any(router.leader in silent and router.revision not in current for router in routers)
    return Census(revisions, failures, kv_transfer_failing, blind, silent)


def _count(
    workload: Json,
    current: bool,
    replicas: list[ObservedReplica],
    seen: set[str] | None,
    listed: Mapping[str, WorkerReport],
    setback: FailureReason | None,
) -> tuple[Revision, list[FailureReason]]:
    role = cast(PodRole, label_of(workload, names.ROLE_LABEL))
    count, template = count_of(workload), template_of(workload)
    # Those beyond the count are about to be removed.
    staying = best_first(replicas)
    kept = staying[:count]
    ready = {replica.leader for replica in kept if replica.ready}
    if role != "router" and seen is not None:
        serving = len(ready & seen)
    elif is_grouped(workload):
        serving = len(ready)
    else:
        serving = min(len(ready), workload.get("status", {}).get("availableReplicas", 0))

    found = [replica.failure or (None if replica.scheduled else setback) for replica in staying]
    failures = list(filter(None, found))
    failed = sum(
        bool(failure) and (current or not _is_restarting(replica))
        for replica, failure in zip(kept, found, strict=False)
    )
    apply_failure = deployment_failure(workload)
    if is_grouped(workload):  # the next groups wait for the one that has no nodes, and so share its fault
        apply_failure = next((f for r, f in zip(kept, found, strict=False) if not r.scheduled), setback)
    if apply_failure:
        failures += [apply_failure] * (count - len(kept))
        failed += count - len(kept)
    terminating = [replica for replica in replicas if all(replica is not other for other in kept)]
    revision = Revision(
        name_of(workload),
        role,
        current,
        count,
        gpus=gpus(template["spec"]) * nodes_of(template),
        scheduled=sum(replica.scheduled for replica in kept),
        ready=len(ready),
        serving=serving,
        failed=failed,
        terminating=len(terminating),
        draining=sum(_is_draining(replica) or replica.leader in listed for replica in terminating),
        has_served=bool(serving or annotation_of(workload, names.SERVED_ANNOTATION)),
        fingerprint=next((listed[r.leader].fingerprint for r in replicas if r.leader in listed), None),
        needs_prefill=role == "decode"
        and any("--disaggregate=always" in c.get("args", ()) for c in template["spec"]["containers"]),
        nodes=nodes_of(template),
        gang_timed_out=bool(setback),
    )
    return revision, failures


def _is_restarting(replica: ObservedReplica) -> bool:
    return replica.scheduled and all(map(is_restarting, replica.pods))


def _is_draining(replica: ObservedReplica) -> bool:
    """A group is until its last pod has gone, since followers outlive the leader."""
    return replica.ready if replica.nodes == 1 else not all(map(is_on_lost_node, replica.pods))


def _awaited(
    own: Json, replicas: list[ObservedReplica], failures: list[FailureReason], workloads: Sequence[Json]
) -> Awaited:
    if any(has_own_scheduler(pod) for replica in replicas for pod in replica.pods):
        return "other"  # it may place nothing until both roles' pods exist
    if not failures:
        return "scheduler"
    selector, lacking = (
        template_of(own)["spec"].get("nodeSelector", {}),
        set().union(*map(_lacking, failures)),
    )
    for workload in workloads:
        if label_of(workload, names.ROLE_LABEL) not in ("router", label_of(own, names.ROLE_LABEL)):
            theirs = template_of(workload)["spec"].get("nodeSelector", {})
            apart = any(theirs.get(label, value) != value for label, value in selector.items())
            if not apart and any(_request(workload, resource) for resource in lacking):
                return "room"
    return "other"


def _note_crowding(
    revision: Revision,
    failures: list[FailureReason],
    own: Json,
    workloads: Sequence[Json],
    current: Collection[str],
) -> tuple[Revision, list[FailureReason]]:
    """Pods that only lack room which old ones hold are not broken. Their faults go last."""
    pod = template_of(own)["spec"]
    lacks = {failure: _lacking(failure) for failure in failures}
    for resource in sorted(set().union(*lacks.values())):
        rivals = {}
        for workload in workloads:
            role, other = label_of(workload, names.ROLE_LABEL), template_of(workload)["spec"]
            alike = all(pod.get(field) == other.get(field) for field in ("nodeSelector", "affinity"))
            if role == revision.role or (role != "router" and alike):
                rivals[name_of(workload)] = _request(workload, resource) * max(1, count_of(workload))
        # A request far beyond all that the old pods hold is more likely a slip than a full node.
        if (
            0
            < _request(own, resource)
            <= 2 * sum(held for name, held in rivals.items() if name not in current)
        ):
            others = [failure for failure in failures if not lacks[failure]]
            blocked_by = frozenset(name for name, held in rivals.items() if held)
            failed = min(revision.failed, len(others))
            return replace(revision, failed=failed, blocked_by=blocked_by), others or failures
    return revision, failures


def _request(workload: Json, resource: str) -> Decimal:
    """Of one replica."""
    template = template_of(workload)
    return request(template["spec"], resource) * nodes_of(template)


def _lacking(failure: FailureReason) -> set[str]:
    """The resources that the scheduler or a quota found too little of."""
    if failure.reason not in ("Unschedulable", "PodsRefused", "PartlyScheduled"):
        return set()
    if asked := re.search(r"exceeded quota.*?requested: (\S+)", failure.message):
        return set(re.findall(r"(?:requests\.|limits\.|count/)?([\w./-]+)=", asked[1]))
    found = re.findall(r"Insufficient ([\w./-]*\w)", failure.message)
    return {*found, *(["pods"] if "Too many pods" in failure.message else [])}
