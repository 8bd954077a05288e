"""Accessors for a pod: its state and its resource requests."""

from decimal import Decimal

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.quantities import quantity
from baton_operator.manifests.worker import GPU_PREFIXES, GPU_RESOURCE

# After the end of a pod's grace period.
GONE_SECONDS = 60
CLAIMS = "resourceClaims"  # stands for DRA's devices among the resources that a pod can lack
_QUEUE_GATE = {"name": "kueue.x-k8s.io/admission"}
# Of the scheduler's coscheduling plugin, and of Kueue.
_GANG_LABELS = ("scheduling.x-k8s.io/pod-group", "kueue.x-k8s.io/pod-group-name")


def is_router(pod: Json) -> bool:
    return names.label_of(pod, names.ROLE_LABEL) == "router"


def is_worker(child: Json) -> bool:
    return names.label_of(child, names.ROLE_LABEL) in names.WORKER_ROLES


def is_auxiliary(child: Json) -> bool:
    """A file server or the KV store."""
    return names.label_of(child, names.ROLE_LABEL) in (names.FILES_ROLE, names.STORE_ROLE)


def is_scheduled(pod: Json) -> bool:
    return bool(node_of(pod))


def node_of(pod: Json) -> str:
    return str(pod["spec"].get("nodeName", ""))


def is_queued(pod: Json) -> bool:
    """Whether Kueue has yet to admit it."""
    return _QUEUE_GATE in pod["spec"].get("schedulingGates", ())


def has_own_scheduler(pod: Json) -> bool:
    """Whether a scheduling gate, a gang or another scheduler decides when it gets a node."""
    spec = pod["spec"]
    gated = spec.get("schedulingGates") or any(names.label_of(pod, label) for label in _GANG_LABELS)
    return bool(gated) or spec.get("schedulerName", "default-scheduler") != "default-scheduler"


def is_ready(pod: Json) -> bool:
    return _holds(pod, "Ready")


def is_on_lost_node(pod: Json) -> bool:
    """When a node falls silent, Kubernetes marks its pods as not ready, and leaves the rest as it was."""
    return _holds(pod, "ContainersReady") and not is_ready(pod)


def worker_run(pod: Json) -> tuple[str, int] | None:
    """An identifier of this run of its worker container. None if the worker is not running."""
    for container in pod.get("status", {}).get("containerStatuses", []):
        if container["name"] == "worker" and "running" in container.get("state", {}):
            return pod["metadata"]["uid"], container["restartCount"]
    return None


def is_terminating(pod: Json) -> bool:
    return "deletionTimestamp" in pod["metadata"]


def has_ended(pod: Json, long_ago: str) -> bool:
    """One whose grace period ended `long_ago` is on a node that has died, and may stay listed for ever."""
    over = pod.get("status", {}).get("phase") in ("Failed", "Succeeded")
    return over or pod["metadata"].get("deletionTimestamp", long_ago) < long_ago


def request(pod_spec: Json, resource: str) -> Decimal:
    if resource == "pods":
        return Decimal(1)
    if resource == CLAIMS:
        return Decimal(len(pod_spec.get("resourceClaims") or ()))
    amounts = (_amounts(container).get(resource, 0) for container in pod_spec["containers"])
    return sum(map(quantity, amounts), Decimal(0))


def gpus(pod: Json) -> int:
    """Of a pod or a template, however they were asked for: by `gpus`, `resources`, a claim or a template."""
    amounts = [item for container in pod["spec"]["containers"] for item in _amounts(container).items()]
    amounts.append((GPU_RESOURCE, names.annotation_of(pod, names.CLAIMED_GPUS_ANNOTATION)))
    return int(sum(quantity(amount) for name, amount in amounts if str(name).startswith(GPU_PREFIXES)))


def _holds(pod: Json, condition: str) -> bool:
    conditions = pod.get("status", {}).get("conditions", [])
    return any(c["type"] == condition and c["status"] == "True" for c in conditions)


def _amounts(container: Json) -> Json:
    match container.get("resources"):
        case dict(resources):
            given = (resources.get(kind) for kind in ("limits", "requests"))
            return {name: amount for part in given if isinstance(part, dict) for name, amount in part.items()}
    return {}
