"""Plans the way from the revisions that exist to those that the spec asks for. Counts in, counts out.

New workers start beside the old, new routers follow, and the old revisions go once all the new are
available. They go together, because an old decode worker may pair only with an old prefill worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from baton_operator.names import ROLE_LABEL, Json, label_of


@dataclass(frozen=True)
class Revision:
    """One Deployment."""

    name: str
    role: str
    replicas: int
    ready: int = 0
    available: int = 0  # ready for long enough that its peers know

    @classmethod
    def of(cls, deployment: Json) -> "Revision":
        status = deployment.get("status", {})
        return cls(
            deployment["metadata"]["name"],
            label_of(deployment, ROLE_LABEL),
            deployment["spec"]["replicas"],
            status.get("readyReplicas", 0),
            status.get("availableReplicas", 0),
        )


@dataclass(frozen=True)
class Plan:
    run: dict[str, int]  # replicas by the name of the revision
    remove: tuple[str, ...]
    keeps_old_workers: bool


def plan_rollout(wanted: Sequence[Revision], existing: Sequence[Revision]) -> Plan:
    available = {revision.name: revision.available for revision in existing}
    names = {revision.name for revision in wanted}
    old = [revision for revision in existing if revision.name not in names]
    serving_roles = {revision.role for revision in old if revision.ready}
    # A role that did not change holds nothing up by being short of pods, as long as it has one.
    awaited_roles = {
        r.role
        for r in wanted
        if available.get(r.name, 0) < (r.replicas if r.role in serving_roles else min(r.replicas, 1))
    }

    # A new router would put the new model's name on the old weights, for good if the new never load.
    routers_wait = {"router"} < serving_roles and bool(awaited_roles - {"router"})
    run = {
        revision.name: revision.replicas
        for revision in wanted
        if not (revision.role == "router" and routers_wait and revision.name not in available)
    }
    # An old revision with no ready pod serves nobody, and may hold the GPU that its successor needs.
    remove = tuple(revision.name for revision in old if not (awaited_roles and revision.ready))
    return Plan(run, remove, any(r.role != "router" and r.name not in remove for r in old))
