"""The status as a whole."""

from typing import Literal

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.plan.adapter_status import AdapterTally
from baton_operator.plan.status.conditions import ConditionState, service_conditions
from baton_operator.plan.status.faults import listed_faults, present_faults
from baton_operator.plan.status.inputs import StatusInputs
from baton_operator.plan.status.outcome import outcome_conditions
from baton_operator.plan.status.revisions import of_serving_model, role_status, rollout_status, served_names
from baton_operator.plan.status.schema import (
    MAX_LISTED_ADAPTERS,
    AdapterFailure,
    AdaptersStatus,
    Condition,
    Status,
    condition_of,
    holds,
)
from baton_operator.plan.status.wording import worded

_MAX_ADAPTER_MESSAGE = 750  # so that a full list of them leaves the status small


def build_status(body: Json, inputs: StatusInputs, now: str) -> Json:
    """The status for the resource `body`. It equals the previous one when nothing has changed."""
    metadata, before = body["metadata"], body.get("status", {})
    present, determinism = present_faults(inputs), inputs.determinism
    faults = listed_faults(present, before, now)
    states = service_conditions(inputs, present)
    states |= outcome_conditions(body, inputs, states, faults, now)
    return Status(
        observed_generation=metadata["generation"],
        reason=_reason(states),
        url=names.service_url(metadata["name"], metadata["namespace"]),
        served_names=served_names(inputs, before),
        model_commit=of_serving_model(inputs, before, "modelCommit"),
        model_impl=of_serving_model(inputs, before, "modelImpl"),
        deterministic=not determinism.why_not if determinism else None,
        nondeterminism=worded(determinism.why_not) if determinism and determinism.why_not else None,
        prefill=role_status(inputs, "prefill", before),
        decode=role_status(inputs, "decode", before),
        router=role_status(inputs, "router", before),
        images=dict(inputs.images),
        rollout=None if states["RolledOut"].holds else rollout_status(inputs, before, now),
        adapters=_adapters_status(inputs.adapters),
        faults=faults,
        outage_since=_outage_since(inputs, states["Ready"], before, now),
        conditions=[_condition(kind, state, body, now) for kind, state in states.items()],
    ).model_dump(by_alias=True, exclude_none=True)


def _reason(states: dict[str, ConditionState]) -> str:
    ready, progressing, degraded = states["Ready"], states["Progressing"], states["Degraded"]
    if degraded.holds:
        return degraded.reason
    rolling = progressing.reason in ("RollingOut", "CanaryHeld")
    busy = ready.holds and (rolling or (progressing.holds and ready.reason == "Ready"))
    return (progressing if busy else ready).reason


def _condition(kind: str, state: ConditionState, body: Json, now: str) -> Condition:
    value: Literal["True", "False"] = "True" if state.holds else "False"
    before = condition_of(body.get("status", {}), kind)
    return Condition(
        type=kind,
        status=value,
        reason=state.reason,
        message=worded(state.message),
        observed_generation=body["metadata"]["generation"],
        last_transition_time=before["lastTransitionTime"] if before.get("status") == value else now,
    )


def _outage_since(inputs: StatusInputs, ready: ConditionState, before: Json, now: str) -> str | None:
    """A service that has yet to start has no outage, and nor has one that the user has stopped."""
    if ready.holds or ready.reason == "Stopped":
        return None
    is_unknown = not inputs.probed and inputs.count("router", "serving")
    return before.get("outageSince") or (now if holds(before, "Ready") and not is_unknown else None)


def _adapters_status(adapters: AdapterTally | None) -> AdaptersStatus | None:
    if not (adapters and adapters.declared):
        return None
    failures = [
        AdapterFailure(name=name, source=source, reason=reason, message=worded(cause)[:_MAX_ADAPTER_MESSAGE])
        for name, source, reason, cause in adapters.faults[:MAX_LISTED_ADAPTERS]
    ]
    return AdaptersStatus(
        declared=adapters.declared,
        loaded=len(adapters.loaded),
        failed=len(adapters.faults),
        failures=failures,
    )
