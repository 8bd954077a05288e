"""Names what is wrong with a pod, a group or a Deployment, from its status."""

import re
from dataclasses import dataclass

from baton_operator.api.names import Json
from baton_runtime.options import EXIT_MISCONFIGURED

_IMAGE_REASONS = {"ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"}
_CONTAINER_REASONS = {"CreateContainerConfigError", "CreateContainerError", "RunContainerError"}
_MISSING_SECRET = r'secret "[^"]*" not found|find key \S+ in Secret|non-existent secret key'

STALL = "stall"  # the key under which a pod or a StatefulSet carries the Event that says why it is stalled
STALL_REASONS = {
    "FailedAttachVolume": "MountFailed",
    "FailedMapVolume": "MountFailed",
    "FailedMount": "MountFailed",
    "FailedCreatePodSandBox": "ContainerFailed",
    "FailedCreate": "PodsRefused",
}

# A process's last line when it refuses to start. Only the first of these that matches counts.
_REFUSALS = {
    "UnsupportedModel": r"unsupported model|model '.*' has no (tokenizer\.json|\S+; only safetensors)",
    "ModelDownloadFailed": r"model '.*' could not be downloaded",
    "ModelGated": r"model '.*' is gated",
    "ModelNotFound": r"model '.*' (was not found|has no (adapter_)?config\.json)",
    "OutOfMemory": r"out of memory",
    "NonFiniteModel": r"non-finite (weights|logits)|tensor \S+ holds NaN|\S+ has values that are not finite",
    "FaultyKernel": r"faulty kernel",
}


@dataclass(frozen=True)
class Fault:
    reason: str
    message: str


def deployment_fault(deployment: Json) -> Fault | None:
    """A quota or an admission policy stops pods before they exist."""
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return Fault("PodsRefused", f"{deployment['metadata']['name']}: {condition.get('message', '')}")
    return None


def group_fault(group: Json) -> Fault | None:
    """The same for a StatefulSet, which has no condition for it."""
    event = group.get(STALL)
    return Fault(STALL_REASONS[event["reason"]], event.get("message", "")) if event else None


def pod_fault(pod: Json) -> Fault | None:
    status = pod.get("status", {})
    # A pod that is leaving or was evicted has a replacement, which speaks for itself.
    if "deletionTimestamp" in pod["metadata"] or status.get("phase") in ("Failed", "Succeeded"):
        return None
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    faults = [_scheduling_fault(status), *map(_container_fault, containers)]
    if event := pod.get(STALL):
        faults.append(_kubelet_fault(STALL_REASONS[event["reason"]], event.get("message", "")))
    fault = next(filter(None, faults), None)
    return fault and Fault(fault.reason, f"pod {pod['metadata']['name']}: {fault.message}")


def is_restarting(pod: Json) -> bool:
    """Whether it has exited, and the kubelet still starts it again without a pause."""
    containers = pod.get("status", {}).get("containerStatuses", [])
    return bool(containers) and not any("waiting" in container.get("state", {}) for container in containers)


def _scheduling_fault(status: Json) -> Fault | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            message = condition.get("message", "")
            missing = "persistentvolumeclaim" in message and "not found" in message
            return Fault("MissingClaim" if missing else "Unschedulable", message)
    return None


def _kubelet_fault(reason: str, message: str) -> Fault:
    return Fault("MissingSecret" if re.search(_MISSING_SECRET, message) else reason, message)


def _container_fault(container: Json) -> Fault | None:
    if container.get("ready"):
        return None
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, message = waiting.get("reason"), waiting.get("message", "")
    if reason in _IMAGE_REASONS:
        return Fault("ImagePullFailed", message)
    if reason in _CONTAINER_REASONS:
        return _kubelet_fault("ContainerFailed", message)

    # The last exit stands until the container is ready again, or REASON would flicker at every restart.
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or (ended["exitCode"] == 0 and not container.get("restartCount")):
        return None
    if ended.get("reason") == "OOMKilled":
        return Fault("OutOfMemory", f"{container['name']} was killed for want of memory")
    lines = ended.get("message", "").strip().splitlines()
    if ended["exitCode"] == EXIT_MISCONFIGURED:
        errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
        error = (errors or lines or ["see its log"])[-1]
        cause = re.sub(r"^(rank \d+: )?(adapter '\S+': )?", "", error)
        reasons = (reason for reason, text in _REFUSALS.items() if re.match(text, cause))
        return Fault(next(reasons, "Misconfigured"), error)
    last_words = f": {lines[-1]}" if lines else ""
    starved = re.match(r": (torch\.\S*OutOfMemoryError|MemoryError|.*can't allocate memory)", last_words)
    return Fault(
        "OutOfMemory" if starved else "Crashing",
        f"{container['name']} exited with status {ended['exitCode']}{last_words}",
    )
