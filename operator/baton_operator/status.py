"""A resource's status, as a pure function of what was observed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from pydantic import Field

from baton_operator import names
from baton_operator.faults import Fault, deployment_fault, pod_fault
from baton_operator.names import Json, PodRole
from baton_operator.rollout import Revision
from baton_operator.spec import Section, Spec

_MAX_MESSAGE = 1000


class Condition(Section):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})


class Pool(Section):
    ready: int = Field(description="Ready pods, of any revision.")
    desired: int = Field(description="Pods that it should have.")
    summary: str = Field(description="`ready/desired`.")


class Status(Section):
    """What the operator last saw."""

    observed_generation: int = Field(description="The generation of the spec that this describes.")
    reason: str = Field(description="The state in one word; the cause, when something is wrong.")
    url: str = Field(description="The Service's address in the cluster.")
    prefill: Pool = Field(description="The prefill workers.")
    decode: Pool = Field(description="The decode workers.")
    router: Pool = Field(description="The routers.")
    images: dict[str, str] = Field(description="The workers' images, by the name of the chart's value.")
    conditions: list[Condition] = Field(description="`Ready`, `Progressing`, `Degraded`, `ScalingLimited`.")


@dataclass(frozen=True)
class Observation:
    spec: Spec | None  # None if it is invalid
    deployments: Sequence[Json] = ()
    pods: Sequence[Json] = ()
    images: Mapping[str, str] = field(default_factory=dict)
    current: frozenset[str] = frozenset()  # the names of the Deployments that the spec asks for
    unanswered: str | None = None  # why the Service's /ready did not answer 200
    fault: Fault | None = None  # what kept the operator from applying the spec


class _Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


def missing_role(spec: Spec | None, deployments: Sequence[Json]) -> PodRole | None:
    """A role that a request needs and that has no pod to offer."""
    revisions = [Revision.of(deployment) for deployment in deployments]
    needed: list[PodRole] = ["decode", "prefill", "router"]
    if not (spec and spec.needs_prefill):
        needed.remove("prefill")
    return next((role for role in needed if not any(r.available for r in revisions if r.role == role)), None)


def build_status(body: Json, seen: Observation, now: str) -> Json:
    """The status for the resource `body`. It equals the previous one when nothing has changed."""
    metadata = body["metadata"]
    previous = {c["type"]: c for c in body.get("status", {}).get("conditions", [])}
    revisions = [Revision.of(deployment) for deployment in seen.deployments]
    pools = {role: _pool(seen.spec, role, revisions) for role in names.POD_ROLES}

    fault = seen.fault or _first_fault(seen)
    progressing = _progressing(seen, revisions)
    ready = _ready(seen, pools, fault)
    verdicts = {
        "Ready": ready,
        "Progressing": progressing,
        "Degraded": _Verdict(True, fault.reason, fault.message) if fault else _Verdict(False, "NoFault"),
        "ScalingLimited": _Verdict(False, "FixedReplicas"),
    }

    conditions = []
    for kind, verdict in verdicts.items():
        value: Literal["True", "False"] = "True" if verdict.holds else "False"
        before = previous.get(kind, {})
        conditions.append(
            Condition(
                type=kind,
                status=value,
                reason=verdict.reason,
                message=verdict.message[:_MAX_MESSAGE],
                observed_generation=metadata["generation"],
                last_transition_time=before["lastTransitionTime"] if before.get("status") == value else now,
            )
        )
    return Status(
        observed_generation=metadata["generation"],
        reason=(fault or (progressing if ready.holds and progressing.holds else ready)).reason,
        url=names.service_url(metadata["name"], metadata["namespace"]),
        prefill=pools["prefill"],
        decode=pools["decode"],
        router=pools["router"],
        images=dict(seen.images),
        conditions=conditions,
    ).model_dump(by_alias=True)


def _pool(spec: Spec | None, role: PodRole, revisions: list[Revision]) -> Pool:
    own = [revision for revision in revisions if revision.role == role]
    ready = sum(revision.ready for revision in own)
    desired = spec.replicas(role) if spec else max((revision.replicas for revision in own), default=0)
    return Pool(ready=ready, desired=desired, summary=f"{ready}/{desired}")


def _first_fault(seen: Observation) -> Fault | None:
    """Among the current revisions: an old one's fault may be just what the new spec mends."""
    current = [d for d in seen.deployments if d["metadata"]["name"] in seen.current]
    revisions = {names.label_of(deployment, names.REVISION_LABEL) for deployment in current}
    pods = [pod for pod in seen.pods if names.label_of(pod, names.REVISION_LABEL) in revisions]
    return next(filter(None, [*map(deployment_fault, current), *map(pod_fault, pods)]), None)


def _progressing(seen: Observation, revisions: list[Revision]) -> _Verdict:
    if seen.fault:
        return _Verdict(False, seen.fault.reason, seen.fault.message)
    if old := [revision.name for revision in revisions if revision.name not in seen.current]:
        return _Verdict(True, "RollingOut", f"replacing {', '.join(old)}")
    if short := [revision for revision in revisions if revision.available != revision.replicas]:
        counts = (f"{revision.role} has {revision.available} of {revision.replicas}" for revision in short)
        return _Verdict(True, "Scaling", ", ".join(counts))
    return _Verdict(False, "UpToDate")


def _ready(seen: Observation, pools: Mapping[PodRole, Pool], fault: Fault | None) -> _Verdict:
    for role in ("decode", "router"):
        if seen.spec and not pools[role].desired:
            return _Verdict(False, "Stopped", f"spec.{role}.replicas is 0")
    missing = missing_role(seen.spec, seen.deployments)
    if not missing and not seen.unanswered:
        return _Verdict(True, "Ready")
    if fault:
        return _Verdict(False, fault.reason, fault.message)
    if missing:
        return _Verdict(False, "Starting", f"no {missing} pod is ready yet")
    return _Verdict(False, "ServiceUnreachable", seen.unanswered or "")
