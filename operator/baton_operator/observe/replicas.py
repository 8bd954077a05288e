"""Gathers pods into replicas: each is one pod, or a group that counts only as a whole."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton_operator.api import names
from baton_operator.api.names import Json, label_of, name_of
from baton_operator.observe.failures import FailureReason, group_fault, pod_failure
from baton_operator.observe.pods import is_ready, is_scheduled, is_terminating
from baton_operator.observe.workloads import nodes_of, template_of


@dataclass(frozen=True)
class ObservedReplica:
    leader: str  # the pod by whose name routers know it
    revision: str
    role: str
    pods: Sequence[Json]
    terminating: bool
    nodes: int = 1
    group: Json | None = None  # its StatefulSet, until that is deleted
    verdict: str | None = None  # why a group that was not asked to go is leaving

    @property
    def scheduled(self) -> bool:
        return sum(map(is_scheduled, self.pods)) >= self.nodes

    @property
    def partly_scheduled(self) -> bool:
        return not self.scheduled and any(map(is_scheduled, self.pods))

    @property
    def ready(self) -> bool:
        return sum(map(is_ready, self.pods)) >= self.nodes

    @property
    def failure(self) -> FailureReason | None:
        failures = list(filter(None, [group_fault(self.group or {}), *map(pod_failure, self.pods)]))
        unplaced = next((f for f in failures if f.reason in ("Unschedulable", "PodsRefused")), None)
        if unplaced and self.partly_scheduled:
            return FailureReason("PartlyScheduled", f"{self.placement}; {unplaced.message}")
        # When one pod fails, the others only crash for the loss of it.
        return unplaced or min(failures, key=lambda failure: failure.reason == "Crashing", default=None)

    @property
    def placement(self) -> str:
        return (
            f"a {self.role} group got nodes for {sum(map(is_scheduled, self.pods))} of its {self.nodes} pods"
        )


def replicas_of(pods: Iterable[Json], groups: Iterable[Json] = ()) -> list[ObservedReplica]:
    """`groups` are the StatefulSets. The pods of one that is not among them are on their way out."""
    replicas = []
    staying = {name_of(group): group for group in groups if not is_terminating(group)}
    members: dict[str, list[Json]] = {name: [] for name in staying}
    for pod in pods:
        if name := label_of(pod, names.REPLICA_LABEL):
            members.setdefault(name, []).append(pod)
        else:
            replicas.append(ObservedReplica(name_of(pod), *_origin(pod), [pod], is_terminating(pod)))
    for name, own in sorted(members.items()):
        group = staying.get(name)
        nodes = nodes_of(template_of(group) if group else own[0])
        replicas.append(ObservedReplica(f"{name}-0", *_origin(group or own[0]), own, not group, nodes, group))
    return replicas


def best_first(replicas: Iterable[ObservedReplica]) -> list[ObservedReplica]:
    """Those that are staying, in the reverse of the order in which they would be removed."""
    return sorted((r for r in replicas if not r.terminating), key=lambda r: (not r.ready, not r.scheduled))


def _origin(child: Json) -> tuple[str, str]:
    return names.revision_of(child), label_of(child, names.ROLE_LABEL)
