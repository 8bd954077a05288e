"""Counts a resource's pods by revision and state, from their status and from what the routers report."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

from baton_operator import names
from baton_operator.faults import Fault, deployment_fault, is_restarting, pod_fault
from baton_operator.names import Json, PodRole, annotation_of, label_of, name_of
from baton_operator.pods import gpus, is_leaving, is_placed, is_ready, is_router, request
from baton_operator.rollout import Revision
from baton_runtime.load import RouterReport, WorkerReport


@dataclass(frozen=True)
class Census:
    revisions: list[Revision]  # the newest first
    faults: dict[str, Fault]  # by revision
    unfit: bool  # `Goal.unfit`
    blind: bool  # `Goal.blind`
    silent: list[str]  # the routers that take requests and give no report


def take_census(
    deployments: Sequence[Json],
    current: Collection[str],
    pods: Sequence[Json],
    reports: Mapping[str, RouterReport],
) -> Census:
    """`deployments` go from the newest to the oldest, and `reports` are by the router's pod."""
    routers = [p for p in pods if is_router(p) and not is_leaving(p)]
    silent = [name_of(pod) for pod in routers if is_ready(pod) and name_of(pod) not in reports]
    heard = [reports[name] for name in map(name_of, routers) if name in reports]
    views = [{worker.pod for worker in report.workers if worker.ready} for report in heard]
    if silent:  # it has seen nothing, for all that is known
        views.append(set())
    seen = set.intersection(*views) if views else None
    listed = {worker.pod: worker for report in reports.values() for worker in report.workers}

    groups: dict[str, list[Json]] = {}
    for pod in pods:
        groups.setdefault(_revision_of(pod), []).append(pod)

    revisions, faults, cut_off = [], {}, set()
    for deployment in deployments:
        name = name_of(deployment)
        own = groups.pop(name, [])
        revision, found = _count(deployment, name in current, own, seen, listed)
        if revision.current and revision.role != "router":
            revision, found = _note_crowding(revision, found, deployment, deployments, current)
        revisions.append(revision)
        if found:
            faults[name] = found[0]
        if any(listed[pod].handoff_fault for pod in map(name_of, own) if pod in listed):
            cut_off.add(revision)
    for name, own in groups.items():  # pods that have outlived their Deployment still hold their GPUs
        role, leaving = label_of(own[0], names.ROLE_LABEL), sum(map(is_leaving, own))
        if leaving and role in names.WORKER_ROLES:
            revisions.append(Revision(name, role, False, gpus=gpus(own[0]["spec"]), leaving=leaving))

    new_workers = [r for r in revisions if r.current and r.role != "router"]
    unfit = bool(cut_off) and cut_off <= {*new_workers} and all(r.ready for r in new_workers)
    blind = any(name_of(pod) in silent and _revision_of(pod) not in current for pod in routers)
    return Census(revisions, faults, unfit, blind, silent)


def _revision_of(pod: Json) -> str:
    """The name of its Deployment."""
    labels = (names.SERVICE_LABEL, names.ROLE_LABEL, names.REVISION_LABEL)
    return "-".join(label_of(pod, label) for label in labels)


def _count(
    deployment: Json,
    current: bool,
    pods: list[Json],
    seen: set[str] | None,
    listed: Mapping[str, WorkerReport],
) -> tuple[Revision, list[Fault]]:
    role = cast(PodRole, label_of(deployment, names.ROLE_LABEL))
    replicas, template = deployment["spec"]["replicas"], deployment["spec"]["template"]["spec"]
    # Those beyond `replicas` are about to be removed, and Kubernetes takes the least advanced.
    staying = sorted(
        (pod for pod in pods if not is_leaving(pod)),
        key=lambda pod: (not is_ready(pod), not is_placed(pod)),
    )
    kept = staying[:replicas]
    ready = {name_of(pod) for pod in kept if is_ready(pod)}
    if role == "router" or seen is None:
        serving = min(len(ready), deployment.get("status", {}).get("availableReplicas", 0))
    else:
        serving = len(ready & seen)

    faults = list(filter(None, map(pod_fault, staying)))
    broken = sum(bool(pod_fault(pod)) and (current or not is_restarting(pod)) for pod in kept)
    if refusal := deployment_fault(deployment):
        faults += [refusal] * (replicas - len(kept))
        broken += replicas - len(kept)
    leaving = [pod for pod in pods if all(pod is not other for other in kept)]
    revision = Revision(
        name_of(deployment),
        role,
        current,
        replicas,
        gpus=gpus(template),
        placed=sum(map(is_placed, kept)),
        ready=len(ready),
        serving=serving,
        broken=broken,
        leaving=len(leaving),
        draining=sum(is_ready(pod) or name_of(pod) in listed for pod in leaving),
        served=bool(serving or annotation_of(deployment, names.SERVED_ANNOTATION)),
        fingerprint=next((listed[pod].fingerprint for pod in map(name_of, pods) if pod in listed), None),
        needs_prefill=role == "decode"
        and any("--disaggregate=always" in c.get("args", ()) for c in template["containers"]),
    )
    return revision, faults


def _note_crowding(
    revision: Revision, faults: list[Fault], own: Json, deployments: Sequence[Json], current: Collection[str]
) -> tuple[Revision, list[Fault]]:
    """Pods that only lack room which old ones hold are not broken. Their faults go last."""
    pod = own["spec"]["template"]["spec"]
    lacks = {fault: _lacking(fault) for fault in faults}
    for resource in sorted(set().union(*lacks.values())):
        rivals = {}
        for deployment in deployments:
            role, other = label_of(deployment, names.ROLE_LABEL), deployment["spec"]["template"]["spec"]
            alike = all(pod.get(field) == other.get(field) for field in ("nodeSelector", "affinity"))
            if role == revision.role or (role != "router" and alike):
                rivals[name_of(deployment)] = request(other, resource) * max(
                    1, deployment["spec"]["replicas"]
                )
        # A request far beyond all that the old pods hold is more likely a slip than a full node.
        if (
            0
            < request(pod, resource)
            <= 2 * sum(held for name, held in rivals.items() if name not in current)
        ):
            others = [fault for fault in faults if not lacks[fault]]
            crowded_by = frozenset(name for name, held in rivals.items() if held)
            broken = min(revision.broken, len(others))
            return replace(revision, broken=broken, crowded_by=crowded_by), others or faults
    return revision, faults


def _lacking(fault: Fault) -> set[str]:
    """The resources that the scheduler or a quota found too little of."""
    if fault.reason == "Unschedulable":
        found = re.findall(r"Insufficient ([\w./-]*\w)", fault.message)
        return {*found, *(["pods"] if "Too many pods" in fault.message else [])}
    if fault.reason == "PodsRefused" and (
        asked := re.search(r"exceeded quota.*?requested: (\S+)", fault.message)
    ):
        return set(re.findall(r"(?:requests\.|limits\.|count/)?([\w./-]+)=", asked[1]))
    return set()
