"""The base of all pods: identity, the restricted security profile, and draining."""

import math

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.api.spec import seconds
from baton_operator.api.values import ImageValues
from baton_runtime.options import POD_NAME_ENV, SECRET_ENV

USER_ID = 65532
# After the drain, for the last messages to go out.
_EXIT_SECONDS = 10


def service_labels(service: str) -> dict[str, str]:
    return {
        names.SERVICE_LABEL: service,
        "app.kubernetes.io/instance": service,
        "app.kubernetes.io/managed-by": "baton",
    }


def literal(argument: str) -> str:
    """Kubernetes expands `$(NAME)` in a container's arguments, and turns `$$` into `$`."""
    return argument.replace("$", "$$")


def secret_variable(variable: str, secret: str, key: str) -> Json:
    return {"name": variable, "valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}


def field_variable(variable: str, path: str) -> Json:
    return {"name": variable, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def probe(path: str, period: int, failures: int) -> Json:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }


def base_pod(resource: Resource, role: str, image: str, arguments: list[str], images: ImageValues) -> Json:
    container = {
        "name": names.component_of(role),
        "image": image,
        "imagePullPolicy": images.pull_policy,
        # PID 1 loses a signal that it has no handler for yet, unless it is blocked. The runtime unblocks it.
        "command": ["env", "--block-signal=TERM", "python", "-m", "baton_runtime"],
        "args": [*arguments, "--host=0.0.0.0", f"--port={names.PORT}"],
        "ports": [{"name": "http", "containerPort": names.PORT}],
        "env": [
            secret_variable(SECRET_ENV, names.secret_name(resource.name), names.SECRET_KEY),
            field_variable(POD_NAME_ENV, "metadata.name"),
            # The UID has no passwd entry, which is where libraries look when these two are unset.
            {"name": "HOME", "value": "/tmp"},
            {"name": "USER", "value": "baton"},
        ],
        "volumeMounts": [{"name": "baton-tmp", "mountPath": "/tmp"}],
        "livenessProbe": probe("/health", period=10, failures=6),
        "readinessProbe": probe("/ready", period=2, failures=3),
        # Puts the last log lines in the pod's status, where the operator finds why it exited.
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    spec = {
        "containers": [container],
        "volumes": [{"name": "baton-tmp", "emptyDir": {}}],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": math.ceil(seconds(resource.spec.rollout.drain_timeout))
        + _EXIT_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER_ID,
            "runAsGroup": USER_ID,
            "fsGroup": USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    if images.pull_secrets:
        spec["imagePullSecrets"] = [{"name": s} if isinstance(s, str) else s for s in images.pull_secrets]
    labels = {names.ROLE_LABEL: role, names.COMPONENT_LABEL: names.component_of(role)}
    annotations = {"kubectl.kubernetes.io/default-container": container["name"]}
    return {
        "metadata": {"labels": service_labels(resource.name) | labels, "annotations": annotations},
        "spec": spec,
    }
