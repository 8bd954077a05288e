"""Why a revision's pods are pending, and which other revisions hold the capacity that they need."""

from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Literal

from baton_operator.api.names import ROLE_LABEL, Json, label_of, name_of
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.pods import has_own_scheduler, request
from baton_operator.observe.replicas import ObservedReplica
from baton_operator.observe.workloads import count_of, nodes_of, template_of

# What pending pods wait for: the scheduler's first attempt, capacity that the other worker role competes for,
# or something else, such as the rest of a gang.
PendingOn = Literal["scheduler", "capacity", "other"]


def pending_on(
    workload: Json,
    replicas: Sequence[ObservedReplica],
    failures: Sequence[FailureReason],
    workloads: Sequence[Json],
) -> PendingOn:
    if any(has_own_scheduler(pod) for replica in replicas for pod in replica.pods):
        return "other"  # it may schedule nothing until both roles' pods exist
    if not failures:
        return "scheduler"
    selector, insufficient = template_of(workload)["spec"].get("nodeSelector", {}), _insufficient(failures)
    for other in workloads:
        if label_of(other, ROLE_LABEL) not in ("router", label_of(workload, ROLE_LABEL)):
            theirs = template_of(other)["spec"].get("nodeSelector", {})
            other_nodes = any(theirs.get(label, value) != value for label, value in selector.items())
            if not other_nodes and any(_replica_request(other, resource) for resource in insufficient):
                return "capacity"
    return "other"


def blocking_revisions(
    workload: Json, failures: Sequence[FailureReason], workloads: Sequence[Json], current: Collection[str]
) -> frozenset[str]:
    """The revisions that hold what this one's pending pods lack. Empty unless old pods could free it."""
    rivals = [other for other in workloads if _shares_nodes(workload, other)]
    for resource in sorted(_insufficient(failures)):
        held = {name_of(w): _replica_request(w, resource) * max(1, count_of(w)) for w in rivals}
        held_by_old = sum(amount for name, amount in held.items() if name not in current)
        # A request far beyond all that the old pods hold is more likely a typo than a full node.
        if 0 < _replica_request(workload, resource) <= 2 * held_by_old:
            return frozenset(name for name, amount in held.items() if amount)
    return frozenset()


def _shares_nodes(workload: Json, other: Json) -> bool:
    own, theirs = template_of(workload)["spec"], template_of(other)["spec"]
    role = label_of(other, ROLE_LABEL)
    same_nodes = all(own.get(field) == theirs.get(field) for field in ("nodeSelector", "affinity"))
    return role == label_of(workload, ROLE_LABEL) or (role != "router" and same_nodes)


def _insufficient(failures: Sequence[FailureReason]) -> set[str]:
    return {resource for failure in failures for resource in failure.insufficient}


def _replica_request(workload: Json, resource: str) -> Decimal:
    template = template_of(workload)
    return request(template["spec"], resource) * nodes_of(template)
