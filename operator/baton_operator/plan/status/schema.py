"""The fields of a resource's status. A stored one may be of an earlier release, and lack any of them."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from pydantic import Field

from baton_operator.api.names import Json
from baton_operator.api.spec import Section

MAX_LISTED_ADAPTERS = 20
MAX_LISTED_FAULTS = 20

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class Condition(Section):
    type: str
    status: Literal["True", "False"]
    reason: str
    message: str
    observed_generation: int
    last_transition_time: Time


class RoleStatus(Section):
    ready: int = Field(description="Ready replicas, of any revision. A group counts as one.")
    desired: int = Field(description="Replicas that it should have.")
    summary: str = Field(description="`ready/desired`.")
    serving_revision: str | None = Field(
        None, description="The revision that serves. In a rollout it is the old one, until that has gone."
    )
    target_revision: str | None = Field(None, description="The revision that the spec asks for.")
    image: str | None = Field(None, description="The serving revision's image.")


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


class Fault(Section):
    reason: str = Field(description="The cause in one word.")
    message: str = Field(description="The detail.")
    workload: str | None = Field(None, description="The Deployment or PodTemplate whose pods have it.")
    since: Time = Field(description="When the operator first saw it.")


class RevisionSummary(Section):
    revision: str = Field(description="As in the pods' label.")
    image: str | None = Field(None, description="Its image.")
    model_commit: str | None = Field(
        None, description="The commit or digest of the model that it has loaded."
    )
    requests: int | None = Field(
        None, description="Requests that have ended on it, as the present routers count."
    )
    errors: int | None = Field(None, description="Those that failed by the service's fault.")
    mean_ttft_ms: float | None = Field(None, description="Their mean time to the first token.")
    mean_tpot_ms: float | None = Field(None, description="Their mean time between later tokens.")


class RolloutStatus(Section):
    start_time: Time = Field(description="When it began to roll to the present target.")
    canary_percent: int | None = Field(
        None, description="The share of conversations that the target gets now."
    )
    checks: str | None = Field(None, description="What the check of the target's answers found.")
    serving: RevisionSummary | None = Field(
        None,
        description="The old revision of the decode workers, or of the prefill workers if only they roll.",
    )
    target: RevisionSummary | None = Field(None, description="Their new revision, with the same fields.")
    measured_at: Time | None = Field(None, description="When the two revisions' figures last changed.")


class Status(Section):
    """What the operator last saw."""

    observed_generation: int = Field(
        description="The generation of the spec that this describes, or 0 before the operator has seen it."
    )
    reason: str = Field(description="The state in one word; the cause, when something is wrong.")
    url: str = Field(description="The Service's address in the cluster.")
    served_names: list[str] = Field(description="What clients can send as `model`: the model, then adapters.")
    model_commit: str | None = Field(
        None, description="The commit or digest of the model that the serving decode workers have loaded."
    )
    model_impl: str | None = Field(
        None,
        description="Whose code the serving decode workers run the model with: `baton`, or `transformers` "
        "for the fallback.",
    )
    deterministic: bool | None = Field(
        None, description="Whether a request gets the same bits every time. Absent while no worker runs."
    )
    nondeterminism: str | None = Field(None, description="Why it does not.")
    prefill: RoleStatus = Field(description="The prefill workers.")
    decode: RoleStatus = Field(description="The decode workers.")
    router: RoleStatus = Field(description="The routers.")
    images: dict[str, str] = Field(description="The workers' images, by the name of the chart's value.")
    rollout: RolloutStatus | None = Field(None, description="The rollout, until it has ended.")
    adapters: AdaptersStatus | None = Field(None, description="The LoRA adapters, if the spec has any.")
    faults: list[Fault] = Field(
        description=f"What is wrong now, the gravest first. At most {MAX_LISTED_FAULTS}."
    )
    outage_since: Time | None = Field(None, description="When `Ready` turned false, during an outage.")
    conditions: list[Condition] = Field(description="`Ready`, `RolledOut` and the others.")


def timestamp(seconds_from_now: float = 0) -> str:
    return (datetime.now(UTC) + timedelta(seconds=seconds_from_now)).strftime("%Y-%m-%dT%H:%M:%SZ")


def seconds_between(earlier: str, later: str) -> float:
    if earlier == later:
        return 0
    return (datetime.fromisoformat(later) - datetime.fromisoformat(earlier)).total_seconds()


def condition_of(status: Json, kind: str) -> Json:
    """Empty if the status has none of that type."""
    return next((condition for condition in status.get("conditions", []) if condition["type"] == kind), {})


def holds(status: Json, kind: str) -> bool:
    return condition_of(status, kind).get("status") == "True"
