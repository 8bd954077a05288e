"""A resource's status and conditions, as a pure function of what was observed and planned."""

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
from baton_operator.observe.revisions import Revision
from baton_operator.plan.adapter_status import AdapterTally
from baton_operator.plan.key_status import KeyStatus, some_of
from baton_operator.plan.rollout.planner import RolloutPlan
from baton_runtime.load import RouterReport

MAX_MESSAGE = 1000
MAX_LISTED_ADAPTERS = 20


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


class AdapterFailure(Section):
    name: str = Field(description="The adapter's name.")
    source: str = Field(description="The source that failed.")
    reason: str = Field(description="The cause in one word, such as `ModelNotFound` or `MissingClaim`.")
    message: str = Field(description="The cause, and whether an earlier version still serves.")


class AdaptersStatus(Section):
    declared: int = Field(description="Adapters in the spec.")
    loaded: int = Field(description="Those that every worker has loaded from their present source.")
    failed: int = Field(description="Those that some worker cannot load.")
    failures: list[AdapterFailure] = Field(description=f"The first {MAX_LISTED_ADAPTERS} that have failed.")


class Status(Section):
    """What the operator last saw."""

    observed_generation: int = Field(description="The generation of the spec that this describes.")
    reason: str = Field(description="The state in one word; the cause, when something is wrong.")
    url: str = Field(description="The Service's address in the cluster.")
    prefill: RoleStatus = Field(description="The prefill workers.")
    decode: RoleStatus = Field(description="The decode workers.")
    router: RoleStatus = Field(description="The routers.")
    images: dict[str, str] = Field(description="The workers' images, by the name of the chart's value.")
    adapters: AdaptersStatus | None = Field(None, description="The LoRA adapters, if the spec has any.")
    conditions: list[Condition] = Field(
        description="`Ready`, `Progressing`, `Degraded`, `ScalingLimited`, `KeysReady`, `AdaptersReady`."
    )


@dataclass(frozen=True)
class StatusInputs:
    spec: Spec | None  # None if it is invalid
    desired: Mapping[PodRole, int]
    revisions: Sequence[Revision] = ()
    failures: Mapping[str, FailureReason] = field(default_factory=dict)  # by revision
    reports: Sequence[RouterReport] = ()
    rollout: RolloutPlan = field(default_factory=lambda: RolloutPlan({}))
    limit: ScalingLimit | None = None
    images: Mapping[str, str] = field(default_factory=dict)
    apply_failure: FailureReason | None = None  # what kept the operator from applying the spec
    probed: bool = True  # the Service's /ready has been asked
    probe_error: str | None = None  # why it did not answer 200
    report_error: str | None = None  # why a ready router has given no report for a while
    keys: KeyStatus | None = None  # None until the Secrets have been read
    adapters: AdapterTally | None = None  # None if the spec is invalid

    def count(self, role: PodRole, state: Literal["ready", "serving"]) -> int:
        return sum(getattr(revision.status, state) for revision in self.revisions if revision.role == role)


class _ConditionState(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


def timestamp(seconds_from_now: float = 0) -> str:
    return (datetime.now(UTC) + timedelta(seconds=seconds_from_now)).strftime("%Y-%m-%dT%H:%M:%SZ")


def build_status(body: Json, inputs: StatusInputs, now: str) -> Json:
    """The status for the resource `body`. It equals the previous one when nothing has changed."""
    metadata = body["metadata"]
    previous = {c["type"]: c for c in body.get("status", {}).get("conditions", [])}
    failure = _failure(inputs)
    progressing = _progressing(inputs, failure)
    ready = _ready(inputs, failure)
    if inputs.keys and (key_failure := inputs.keys.failure):
        failure = failure or key_failure
        if ready.holds and inputs.keys.refuses_all:
            ready = _ConditionState(False, key_failure.reason, key_failure.message)
    failure = failure or (inputs.adapters.failure if inputs.adapters else None)
    states = {
        "Ready": ready,
        "Progressing": progressing,
        "Degraded": _ConditionState(True, failure.reason, failure.message)
        if failure
        else _ConditionState(False, "NoFault"),
        "ScalingLimited": _limited(inputs),
    }
    if inputs.keys:
        states["KeysReady"] = _keys_ready(inputs.keys)
    if inputs.adapters:
        states["AdaptersReady"] = _adapters_ready(inputs.adapters)

    conditions = []
    for kind, state in states.items():
        value: Literal["True", "False"] = "True" if state.holds else "False"
        before = previous.get(kind, {})
        conditions.append(
            Condition(
                type=kind,
                status=value,
                reason=state.reason,
                message=state.message[:MAX_MESSAGE],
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
        prefill=_role_status(inputs, "prefill"),
        decode=_role_status(inputs, "decode"),
        router=_role_status(inputs, "router"),
        images=dict(inputs.images),
        adapters=_adapters_status(inputs.adapters),
        conditions=conditions,
    ).model_dump(by_alias=True, exclude_none=True)


def _role_status(inputs: StatusInputs, role: PodRole) -> RoleStatus:
    ready, desired = inputs.count(role, "ready"), inputs.desired[role]
    return RoleStatus(ready=ready, desired=desired, summary=f"{ready}/{desired}")


def _failure(inputs: StatusInputs) -> FailureReason | None:
    """Among the current revisions: the new spec may be the fix for an old one's failure."""
    if inputs.apply_failure:
        return inputs.apply_failure
    current = [r for r in inputs.revisions if r.current and r.name in inputs.failures]
    if failed := [r for r in current if not r.scheduling.blocked_by or r.status.failed]:
        return inputs.failures[failed[0].name]
    if inputs.rollout.blocked:
        return FailureReason(
            "RolloutBlocked", f"{inputs.rollout.blocked}; add capacity, or set rollout.allowDowntime"
        )
    if current and not inputs.rollout.freeing_capacity:
        return inputs.failures[current[0].name]
    if handoffs := sorted(report.handoff_fault for report in inputs.reports if report.handoff_fault):
        return FailureReason("HandoffFailed", handoffs[0])
    # Workers with different fingerprints never attempt a handoff, so no fault would show.
    models = {w.fingerprint for report in inputs.reports for w in report.workers if not w.load.draining}
    if len(models) > 1 and all(revision.current for revision in inputs.revisions):
        advice = "pin modelRevision, and restart the workers"
        return FailureReason("ModelsDiffer", f"workers have loaded different weights or KV formats; {advice}")
    if inputs.report_error and not inputs.probe_error:
        return FailureReason("RouterUnreachable", inputs.report_error)
    return None


def _progressing(inputs: StatusInputs, failure: FailureReason | None) -> _ConditionState:
    if failure and (inputs.apply_failure or failure.reason == "RolloutBlocked"):
        return _ConditionState(False, failure.reason, failure.message)
    if old := sorted(revision.name for revision in inputs.revisions if not revision.current):
        if failure and inputs.rollout.halted:
            return _ConditionState(False, "RolloutHalted", f"keeping {', '.join(old)}: {failure.message}")
        return _ConditionState(True, "RollingOut", f"replacing {', '.join(old)}")
    counts = [
        f"{r.role} has {r.status.serving} of {inputs.desired[r.role]}"
        + (f", and {r.status.terminating} terminating" if r.status.terminating else "")
        for r in inputs.revisions
        if r.status.serving != inputs.desired[r.role] or r.status.terminating
    ]
    return (
        _ConditionState(True, "Scaling", "; ".join(counts)) if counts else _ConditionState(False, "UpToDate")
    )


def _ready(inputs: StatusInputs, failure: FailureReason | None) -> _ConditionState:
    if (spec := inputs.spec) and not (spec.decode.upper_bound and spec.router.replicas):
        return _ConditionState(
            False, "Stopped", f"spec.{'router' if spec.decode.upper_bound else 'decode'}.replicas is 0"
        )
    missing = _missing_roles(inputs)
    if inputs.limit and inputs.limit.reason == "AtMaxGpus" and not inputs.desired["decode"]:
        return _ConditionState(False, inputs.limit.reason, inputs.limit.message)
    if not inputs.count("router", "serving") or not inputs.probed:
        waiting = f"no {missing[0] if missing else 'router'} pod is ready yet"
    elif missing and not _can_scale_from_zero(inputs, missing):
        waiting = f"no {missing[0]} pod is ready yet"
    elif inputs.probe_error:
        cause = failure or FailureReason("ServiceUnreachable", inputs.probe_error)
        return _ConditionState(False, cause.reason, cause.message)
    elif not missing:
        return _ConditionState(True, "Ready")
    elif any(inputs.desired[role] for role in missing):
        return _ConditionState(True, "Waking", f"requests are held until a {missing[0]} pod is ready")
    else:
        return _ConditionState(True, "ScaledToZero", "a request will start the workers")
    return (
        _ConditionState(False, failure.reason, failure.message)
        if failure
        else _ConditionState(False, "Starting", waiting)
    )


def _missing_roles(inputs: StatusInputs) -> list[PodRole]:
    """The workers that a request needs and would not find."""
    decodes = [r for r in inputs.revisions if r.role == "decode"]
    decodes = [r for r in decodes if r.status.ready] or [r for r in decodes if r.current]
    needed: list[PodRole] = (
        ["decode", "prefill"] if all(r.template.needs_prefill for r in decodes) else ["decode"]
    )
    connected = {
        worker.role for report in inputs.reports for worker in report.workers if not worker.load.draining
    }
    return [
        role
        for role in needed
        if not inputs.count(role, "ready") or (inputs.reports and role not in connected)
    ]


def _can_scale_from_zero(inputs: StatusInputs, missing: list[PodRole]) -> bool:
    """Whether each has a revision that has served and is not failing now."""
    if not (inputs.spec and inputs.spec.scales_to_zero):
        return False
    healthy = {r.role for r in inputs.revisions if r.status.has_served and r.name not in inputs.failures}
    return healthy >= set(missing)


def _limited(inputs: StatusInputs) -> _ConditionState:
    if inputs.limit:
        return _ConditionState(True, inputs.limit.reason, inputs.limit.message)
    return _ConditionState(
        False, "WithinLimits" if inputs.spec and has_range(inputs.spec) else "FixedReplicas"
    )


def _keys_ready(keys: KeyStatus) -> _ConditionState:
    if keys.failure:
        return _ConditionState(False, keys.failure.reason, keys.failure.message)
    return _ConditionState(True, "KeysLoaded" if keys.required else "NoKeyNeeded")


def _adapters_ready(adapters: AdapterTally) -> _ConditionState:
    if failure := adapters.failure:
        return _ConditionState(False, failure.reason, failure.message)
    if changing := adapters.loading + adapters.removing:
        return _ConditionState(False, "AdaptersLoading", f"waiting for {some_of(changing, ', ')}")
    if adapters.unchecked:
        return _ConditionState(False, "NoWorkers", "the adapters are loaded once a worker runs")
    return _ConditionState(True, "AdaptersLoaded" if adapters.loaded else "NoAdapters")


def _adapters_status(adapters: AdapterTally | None) -> AdaptersStatus | None:
    if not (adapters and adapters.declared):
        return None
    failures = [
        AdapterFailure(name=name, source=source, reason=reason, message=cause[:MAX_MESSAGE])
        for name, source, reason, cause in adapters.faults[:MAX_LISTED_ADAPTERS]
    ]
    return AdaptersStatus(
        declared=adapters.declared,
        loaded=len(adapters.loaded),
        failed=len(adapters.faults),
        failures=failures,
    )


def has_range(spec: Spec) -> bool:
    return any(role.lower_bound < role.upper_bound for role in (spec.prefill, spec.decode))
