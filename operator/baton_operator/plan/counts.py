"""The counts that each role should have: what scaling asks for, unless a revision has yet to be proved."""

from collections.abc import Sequence

from baton_operator.api.names import WORKER_ROLES, Json, WorkerRole
from baton_operator.api.spec import Spec
from baton_operator.autoscaler import LoadHistory, PoolState, ScalingLimit, decide
from baton_operator.autoscaler.decision import Counts
from baton_operator.plan.rollout import Revision
from baton_runtime.load import RouterReport


def last_counts(status: Json, revisions: Sequence[Revision]) -> Counts:
    """From the status, or else from the workloads."""
    counts: Counts = {}
    for role in WORKER_ROLES:
        own = [revision for revision in revisions if revision.role == role]
        # Each new decode worker that serves has replaced an old one. Old prefill workers may stay longer.
        running = sum(r.serving * (role == "decode") if r.current else r.replicas for r in own)
        rebuilt = max([running, *(r.replicas for r in own)])
        counts[role] = status[role]["desired"] if role in status else rebuilt
    return counts


def next_counts(
    spec: Spec,
    before: Counts,
    revisions: Sequence[Revision],
    reports: Sequence[RouterReport],
    history: LoadHistory,
    now: float,
    *,
    complete: bool,
    blocked: bool,
) -> tuple[Counts, tuple[str, str] | None, ScalingLimit | None]:
    """The counts, the reason and message of their change if any, and what limits them."""
    awake = _kept_awake(spec, before, revisions, blocked)
    floors: Json = {role: spec.workers(role).model_copy(update={"min_replicas": 1}) for role in awake}
    pools = {role: _pool(before[role], [r for r in revisions if r.role == role]) for role in WORKER_ROLES}
    decision = decide(spec.model_copy(update=floors), pools, reports, history, now, complete=complete)

    change = (decision.change.reason, decision.change.message) if decision.change else None
    if woken := [role for role in awake if decision.desired[role] > before[role] == 0]:
        moves = ", ".join(f"{r} {before[r]} -> {n}" for r, n in decision.desired.items() if n != before[r])
        message = f"{moves}: {' and '.join(woken)} must serve once in this revision before scaling to zero"
        return decision.desired, ("ProvingRevision", message), decision.limit
    return decision.desired, change, decision.limit if spec.router.replicas else None


def _kept_awake(spec: Spec, before: Counts, revisions: Sequence[Revision], blocked: bool) -> list[WorkerRole]:
    """The roles that could scale to zero, and must not yet."""
    roles = [role for role in WORKER_ROLES if spec.workers(role).least == 0 < spec.workers(role).most]
    if not spec.router.replicas:
        return []
    # An old router may not know how to hold a request.
    if any(r.role == "router" and r.replicas and not r.current for r in revisions):
        running = [role for role in roles if before[role]]
    else:
        running = []
    # A rollout that waits for the last worker to stop gets its chance when the service is idle.
    unproved = (
        [] if blocked else [r.role for r in revisions if r.current and not r.has_served and r.role in roles]
    )
    return [
        role for role in roles if role in running or role in unproved or (unproved and spec.needs_prefill)
    ]


def _pool(desired: int, revisions: list[Revision]) -> PoolState:
    return PoolState(
        desired,
        gpus=next(r.gpus for r in revisions if r.current),
        ready=sum(r.ready for r in revisions),
        warming=sum(r.scheduled - r.ready for r in revisions),
        pending=sum(r.replicas - r.scheduled for r in revisions),
        terminating=sum(r.terminating for r in revisions),
    )
