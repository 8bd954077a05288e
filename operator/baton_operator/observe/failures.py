"""Names what is wrong with a pod, a group or a Deployment, from its status."""

import re
from dataclasses import dataclass

from baton_operator.api.names import Json
from baton_operator.observe.uncoded_exits import read_uncoded_exit
from baton_runtime.options import EXIT_MISCONFIGURED, ErrorLine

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

# The status reason for each code of an `ErrorLine`. Any other code gives Misconfigured or Crashing.
_REASON_OF_CODE = {
    "model_not_found": "ModelNotFound",
    "model_gated": "ModelGated",
    "model_download_failed": "ModelDownloadFailed",
    "unsupported_model": "UnsupportedModel",
    "non_finite_model": "NonFiniteModel",
    "faulty_kernel": "FaultyKernel",
    "out_of_memory": "OutOfMemory",
}


@dataclass(frozen=True)
class FailureReason:
    reason: str
    message: str


def deployment_failure(deployment: Json) -> FailureReason | None:
    """A quota or an admission policy stops pods before they exist."""
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            return FailureReason(
                "PodsRefused", f"{deployment['metadata']['name']}: {condition.get('message', '')}"
            )
    return None


def group_fault(group: Json) -> FailureReason | None:
    """The same for a StatefulSet, which has no condition for it."""
    event = group.get(STALL)
    return FailureReason(STALL_REASONS[event["reason"]], event.get("message", "")) if event else None


def pod_failure(pod: Json) -> FailureReason | None:
    status = pod.get("status", {})
    # A pod that is leaving or was evicted has a replacement, which speaks for itself.
    if "deletionTimestamp" in pod["metadata"] or status.get("phase") in ("Failed", "Succeeded"):
        return None
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    failures = [_scheduling_fault(status), *map(_container_fault, containers)]
    if event := pod.get(STALL):
        failures.append(_kubelet_fault(STALL_REASONS[event["reason"]], event.get("message", "")))
    failure = next(filter(None, failures), None)
    return failure and FailureReason(failure.reason, f"pod {pod['metadata']['name']}: {failure.message}")


def is_restarting(pod: Json) -> bool:
    """Whether it has exited, and the kubelet still starts it again without a pause."""
    containers = pod.get("status", {}).get("containerStatuses", [])
    return bool(containers) and not any("waiting" in container.get("state", {}) for container in containers)


def _scheduling_fault(status: Json) -> FailureReason | None:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition.get("reason") == "Unschedulable":
            message = condition.get("message", "")
            missing = "persistentvolumeclaim" in message and "not found" in message
            return FailureReason("MissingClaim" if missing else "Unschedulable", message)
    return None


def _kubelet_fault(reason: str, message: str) -> FailureReason:
    return FailureReason("MissingSecret" if re.search(_MISSING_SECRET, message) else reason, message)


def _container_fault(container: Json) -> FailureReason | None:
    if container.get("ready"):
        return None
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, message = waiting.get("reason"), waiting.get("message", "")
    if reason in _IMAGE_REASONS:
        return FailureReason("ImagePullFailed", message)
    if reason in _CONTAINER_REASONS:
        return _kubelet_fault("ContainerFailed", message)

    # The last exit stands until the container is ready again, or REASON would flicker at every restart.
    ended = state.get("terminated") or container.get("lastState", {}).get("terminated")
    if not ended or (ended["exitCode"] == 0 and not container.get("restartCount")):
        return None
    if ended.get("reason") == "OOMKilled":
        return FailureReason("OutOfMemory", f"{container['name']} was killed for want of memory")
    lines = ended.get("message", "").strip().splitlines()
    misconfigured = ended["exitCode"] == EXIT_MISCONFIGURED
    coded = next(filter(None, map(ErrorLine.parse, reversed(lines))), None)
    code, message = coded or read_uncoded_exit(lines, misconfigured)
    if misconfigured:
        return FailureReason(_REASON_OF_CODE.get(code, "Misconfigured"), message or "see its log")
    exited = f"{container['name']} exited with status {ended['exitCode']}"
    return FailureReason(_REASON_OF_CODE.get(code, "Crashing"), f"{exited}: {message}" if message else exited)
