"""A resource's status, as a pure function of what was observed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from pydantic import Field

from baton_operator.api import names
from baton_operator.api.names import Json, PodRole
from baton_operator.api.spec import Section, Spec
from baton_operator.autoscaler import ScalingLimit
from baton_operator.observe.failures import FailureReason
from baton_operator.plan.rollout import Revision, RolloutPlan
from baton_runtime.load import RouterReport

MAX_MESSAGE = 1000


class Condition(Section):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: str = Field(json_schema_extra={"format": "date-time"})


class RoleStatus(Section):
    ready: int = Field(description="Ready replicas, of any revision. A group counts as one.")
    desired: int = Field(description="Replicas that it should have.")
    summary: str = Field(description="`ready/desired`.")


class Status(Section):
    """What the operator last saw."""

    observed_generation: int = Field(description="The generation of the spec that this describes.")
    reason: str = Field(description="The state in one word; the cause, when something is wrong.")
    url: str = Field(description="The Service's address in the cluster.")
    prefill: RoleStatus = Field(description="The prefill workers.")
    decode: RoleStatus = Field(description="The decode workers.")
    router: RoleStatus = Field(description="The routers.")
    images: dict[str, str] = Field(description="The workers' images, by the name of the chart's value.")
    conditions: list[Condition] = Field(description="`Ready`, `Progressing`, `Degraded`, `ScalingLimited`.")


@dataclass(frozen=True)
class StatusInputs:
    spec: Spec | None  # None if it is invalid
    desired: Mapping[PodRole, int]
    revisions: Sequence[Revision] = ()
    failures: Mapping[str, FailureReason] = field(default_factory=dict)  # by revision
    reports: Sequence[RouterReport] = ()
    plan: RolloutPlan = field(default_factory=lambda: RolloutPlan({}))
    limit: ScalingLimit | None = None
    images: Mapping[str, str] = field(default_factory=dict)
    apply_failure: FailureReason | None = None  # what kept the operator from applying the spec
    probed: bool = True  # the Service's /ready has been asked
    probe_error: str | None = None  # why it did not answer 200
    report_error: str | None = None  # why a ready router has given no report for a while

    def count(self, role: PodRole, state: Literal["ready", "serving"]) -> int:
        return sum(getattr(revision, state) for revision in self.revisions if revision.role == role)


class _ConditionState(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


def timestamp(seconds_from_now: float = 0) -> str:
    return (datetime.now(UTC) + timedelta(seconds=seconds_from_now)).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_status(body: Json, seen: StatusInputs, now: str) -> Json:
    """The status for the resource `body`. It equals the previous one when nothing has changed."""
    metadata = body["metadata"]
    previous = {c["type"]: c for c in body.get("status", {}).get("conditions", [])}
    failure = _failure(seen)
    progressing = _progressing(seen, failure)
    ready = _ready(seen, failure)
    verdicts = {
        "Ready": ready,
        "Progressing": progressing,
        "Degraded": _ConditionState(True, failure.reason, failure.message)
        if failure
        else _ConditionState(False, "NoFault"),
        "ScalingLimited": _limited(seen),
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
                message=verdict.message[:MAX_MESSAGE],
                observed_generation=metadata["generation"],
                last_transition_time=before["lastTransitionTime"] if before.get("status") == value else now,
            )
        )
    busy = (
        ready.holds and progressing.holds and (ready.reason == "Ready" or progressing.reason == "RollingOut")
    )
    return Status(
        observed_generation=metadata["generation"],
        reason=(failure or (progressing if busy else ready)).reason,
        url=names.service_url(metadata["name"], metadata["namespace"]),
        prefill=_pool(seen, "prefill"),
        decode=_pool(seen, "decode"),
        router=_pool(seen, "router"),
        images=dict(seen.images),
        conditions=conditions,
    ).model_dump(by_alias=True)


def _pool(seen: StatusInputs, role: PodRole) -> RoleStatus:
    ready, desired = seen.count(role, "ready"), seen.desired[role]
    return RoleStatus(ready=ready, desired=desired, summary=f"{ready}/{desired}")


def _failure(seen: StatusInputs) -> FailureReason | None:
    """Among the current revisions: an old one's fault may be just what the new spec mends."""
    if seen.apply_failure:
        return seen.apply_failure
    current = [r for r in seen.revisions if r.current and r.name in seen.failures]
    if failed := [r for r in current if not r.blocked_by or r.failed]:
        return seen.failures[failed[0].name]
    if seen.plan.blocked:
        return FailureReason("RolloutBlocked", f"{seen.plan.blocked}; add room, or set rollout.allowDowntime")
    if current and not seen.plan.freeing_capacity:
        return seen.failures[current[0].name]
    if handoffs := sorted(report.handoff_fault for report in seen.reports if report.handoff_fault):
        return FailureReason("HandoffFailed", handoffs[0])
    # No handoff is even tried between these.
    models = {w.fingerprint for report in seen.reports for w in report.workers if not w.load.draining}
    if len(models) > 1 and all(revision.current for revision in seen.revisions):
        advice = "pin modelRevision, and restart the workers"
        return FailureReason("ModelsDiffer", f"workers have loaded different weights or KV formats; {advice}")
    if seen.report_error and not seen.probe_error:
        return FailureReason("RouterUnreachable", seen.report_error)
    return None


def _progressing(seen: StatusInputs, failure: FailureReason | None) -> _ConditionState:
    if failure and (seen.apply_failure or failure.reason == "RolloutBlocked"):
        return _ConditionState(False, failure.reason, failure.message)
    if old := sorted(revision.name for revision in seen.revisions if not revision.current):
        if failure and seen.plan.halted:
            return _ConditionState(False, "RolloutHalted", f"keeping {', '.join(old)}: {failure.message}")
        return _ConditionState(True, "RollingOut", f"replacing {', '.join(old)}")
    counts = [
        f"{r.role} has {r.serving} of {seen.desired[r.role]}"
        + (f", and {r.terminating} leaving" if r.terminating else "")
        for r in seen.revisions
        if r.serving != seen.desired[r.role] or r.terminating
    ]
    return (
        _ConditionState(True, "Scaling", "; ".join(counts)) if counts else _ConditionState(False, "UpToDate")
    )


def _ready(seen: StatusInputs, failure: FailureReason | None) -> _ConditionState:
    if (spec := seen.spec) and not (spec.decode.most and spec.router.replicas):
        return _ConditionState(
            False, "Stopped", f"spec.{'router' if spec.decode.most else 'decode'}.replicas is 0"
        )
    missing = _missing_roles(seen)
    if seen.limit and seen.limit.reason == "AtMaxGpus" and not seen.desired["decode"]:
        return _ConditionState(False, seen.limit.reason, seen.limit.message)
    if not seen.count("router", "serving") or not seen.probed:
        waiting = f"no {missing[0] if missing else 'router'} pod is ready yet"
    elif missing and not _can_scale_from_zero(seen, missing):
        waiting = f"no {missing[0]} pod is ready yet"
    elif seen.probe_error:
        cause = failure or FailureReason("ServiceUnreachable", seen.probe_error)
        return _ConditionState(False, cause.reason, cause.message)
    elif not missing:
        return _ConditionState(True, "Ready")
    elif any(seen.desired[role] for role in missing):
        return _ConditionState(True, "Waking", f"requests are held until a {missing[0]} pod is ready")
    else:
        return _ConditionState(True, "ScaledToZero", "a request will start the workers")
    return (
        _ConditionState(False, failure.reason, failure.message)
        if failure
        else _ConditionState(False, "Starting", waiting)
    )


def _missing_roles(seen: StatusInputs) -> list[PodRole]:
    """The workers that a request needs and would not find."""
    decodes = [r for r in seen.revisions if r.role == "decode"]
    decodes = [r for r in decodes if r.ready] or [r for r in decodes if r.current]
    needed: list[PodRole] = ["decode", "prefill"] if all(r.needs_prefill for r in decodes) else ["decode"]
    linked = {worker.role for report in seen.reports for worker in report.workers if not worker.load.draining}
    return [role for role in needed if not seen.count(role, "ready") or (seen.reports and role not in linked)]


def _can_scale_from_zero(seen: StatusInputs, missing: list[PodRole]) -> bool:
    """Whether each has a revision that has served and is not failing now."""
    if not (seen.spec and seen.spec.scales_to_zero):
        return False
    sound = {r.role for r in seen.revisions if r.has_served and r.name not in seen.failures}
    return sound >= set(missing)


def _limited(seen: StatusInputs) -> _ConditionState:
    if seen.limit:
        return _ConditionState(True, seen.limit.reason, seen.limit.message)
    return _ConditionState(False, "WithinLimits" if seen.spec and has_range(seen.spec) else "FixedReplicas")


def has_range(spec: Spec) -> bool:
    return any(role.least < role.most for role in (spec.prefill, spec.decode))
