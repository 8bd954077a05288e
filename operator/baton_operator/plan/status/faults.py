"""Everything that is wrong with a service now, the gravest first."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from baton_operator.api.names import Json
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.revisions import Revision
from baton_operator.plan.status.inputs import StatusInputs
from baton_operator.plan.status.schema import MAX_LISTED_FAULTS, Fault
from baton_operator.plan.status.wording import worded

# What has it: the service and its current revisions, its keys or adapters, or an old revision.
Scope = Literal["service", "config", "old"]


class PresentFault(NamedTuple):
    failure: FailureReason
    scope: Scope = "service"
    workload: str | None = None


def present_faults(inputs: StatusInputs) -> list[PresentFault]:
    """One for each reason and workload."""
    distinct: dict[tuple[str, str | None], PresentFault] = {}
    for fault in _all_faults(inputs):
        distinct.setdefault((fault.failure.reason, fault.workload), fault)
    return [*distinct.values()]


def main_failure(faults: Iterable[PresentFault]) -> FailureReason | None:
    """The one that explains why the service does not start or roll."""
    return next((fault.failure for fault in faults if fault.scope == "service"), None)


def listed_faults(faults: list[PresentFault], before: Json, now: str) -> list[Fault]:
    since = {(fault["reason"], fault.get("workload")): fault["since"] for fault in before.get("faults", [])}
    return [
        Fault(
            reason=failure.reason,
            message=worded(failure.message),
            workload=workload,
            since=since.get((failure.reason, workload), now),
        )
        for failure, _, workload in faults[:MAX_LISTED_FAULTS]
    ]


def _all_faults(inputs: StatusInputs) -> Iterator[PresentFault]:
    rollout = inputs.rollout
    yield from map(PresentFault, filter(None, [inputs.apply_failure, rollout.progress.halt]))
    failing = [revision for revision in inputs.revisions if revision.name in inputs.failures]
    current = [revision for revision in failing if revision.current]
    # These have not failed: their pods only wait for the capacity of old ones.
    waiting = [r for r in current if r.scheduling.blocked_by and not r.status.failed]
    yield from _of_pods(inputs, [r for r in current if r not in waiting], "service")
    if rollout.blocked:
        advice = "add capacity, or set rollout.allowDowntime"
        yield PresentFault(FailureReason("RolloutBlocked", f"{rollout.blocked}; {advice}"))
    elif not rollout.freeing_capacity:
        yield from _of_pods(inputs, waiting, "service")
    yield from map(PresentFault, _between_pods(inputs))

    config = [
        *(inputs.keys.failures if inputs.keys else ()),
        inputs.adapters.failure if inputs.adapters else None,
    ]
    yield from (PresentFault(failure, "config") for failure in config if failure)
    yield from _of_pods(inputs, [revision for revision in failing if not revision.current], "old")


def _of_pods(inputs: StatusInputs, revisions: list[Revision], scope: Scope) -> Iterator[PresentFault]:
    """The replicas of one revision may fail in different ways."""
    for revision in revisions:
        own = (r.failure for r in inputs.replicas if r.revision == revision.name and not r.terminating)
        others = [each for each in own if each and not (revision.scheduling.blocked_by and each.insufficient)]
        for failure in (inputs.failures[revision.name], *others):
            yield PresentFault(failure, scope, revision.name)


def _between_pods(inputs: StatusInputs) -> Iterator[FailureReason]:
    if handoffs := sorted(report.handoff_fault for report in inputs.reports if report.handoff_fault):
        yield FailureReason("HandoffFailed", handoffs[0])
    # Workers with different fingerprints never attempt a handoff, so no fault would show.
    models = {w.fingerprint for report in inputs.reports for w in report.workers if not w.load.draining}
    if len(models) > 1 and not inputs.old_revisions:
        advice = "pin modelRevision, and restart the workers"
        yield FailureReason("ModelsDiffer", f"workers have loaded different weights or KV formats; {advice}")
    spec, why_not = inputs.spec, inputs.determinism and inputs.determinism.why_not
    if spec and spec.engine_of("decode").deterministic and why_not and not inputs.old_revisions:
        advice = "give both roles the same layout and setting, and select one GPU model"
        yield FailureReason("NotDeterministic", f"--deterministic cannot be kept: {why_not}; {advice}")
    if inputs.report_error and not inputs.probe_error:
        yield FailureReason("RouterUnreachable", inputs.report_error)
