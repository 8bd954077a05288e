"""The names of the API, of labels and annotations, and of a resource's children."""

from typing import Any, Literal, NamedTuple, Self

Json = dict[str, Any]

GROUP = "serving.baton.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "InferenceService"
PLURAL = "inferenceservices"

SERVICE_LABEL = f"{GROUP}/service"
ROLE_LABEL = f"{GROUP}/role"
REVISION_LABEL = f"{GROUP}/revision"
REPLICA_LABEL = f"{GROUP}/replica"
INDEX_LABEL = "apps.kubernetes.io/pod-index"  # Kubernetes numbers a group's pods with it
# A Service's selector cannot say "prefill or decode", so both roles also share this label.
COMPONENT_LABEL = "app.kubernetes.io/component"

IMAGES_ANNOTATION = f"{GROUP}/images"
SECRET_ANNOTATION = f"{GROUP}/secret-digest"
INPUTS_ANNOTATION = f"{GROUP}/inputs-digest"
SERVED_ANNOTATION = f"{GROUP}/served"
TRIAL_ANNOTATION = f"{GROUP}/trial"
FLEET_ANNOTATION = f"{GROUP}/leaving-images"
CAPACITY_ANNOTATION = f"{GROUP}/rollout-room"
COUNT_ANNOTATION = f"{GROUP}/groups"
NODES_ANNOTATION = f"{GROUP}/nodes"
CLAIMED_GPUS_ANNOTATION = f"{GROUP}/claimed-gpus"
COPIED_LABELS_ANNOTATION = f"{GROUP}/copied-labels"

PORT = 8000
RENDEZVOUS_PORT = 8001
PEER_PORT = 8002  # where routers reach each other
SECRET_KEY = "secret"
MODEL_PIN_PREFIX = "model-pin-"  # of the other keys in the live config's ConfigMap
LIVE_CONFIG_KEY = "config.json"

WorkerRole = Literal["prefill", "decode"]
PodRole = Literal["prefill", "decode", "router"]
WORKER_ROLES: tuple[WorkerRole, ...] = ("prefill", "decode")
POD_ROLES: tuple[PodRole, ...] = (*WORKER_ROLES, "router")
# A claim's file server has this in place of a role. It has no revisions, and takes no part in a rollout.
FILES_ROLE = "files"
STORE_ROLE = "store"  # likewise, the KV store

# Children's names add a role and a revision, and must stay within a DNS label's 63 characters.
MAX_NAME_LENGTH = 40
# Kubernetes labels a StatefulSet's pods with its name and 11 characters more.
_MAX_GROUP_NAME_LENGTH = 52
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"


class ResourceKey(NamedTuple):
    """One resource."""

    namespace: str
    name: str

    @classmethod
    def of(cls, body: Json) -> Self:
        return cls(body["metadata"]["namespace"], body["metadata"]["name"])

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


def component_of(role: str) -> str:
    """Also the name of the role's container."""
    return "worker" if role in WORKER_ROLES else role


def label_of(child: Json, label: str) -> str:
    return str(child["metadata"].get("labels", {}).get(label, ""))


def annotation_of(child: Json, annotation: str) -> str:
    return str(child["metadata"].get("annotations", {}).get(annotation, ""))


def name_of(child: Json) -> str:
    return str(child["metadata"]["name"])


def revision_of(child: Json) -> str:
    """The name of the workload that a pod or a group comes from."""
    return "-".join(label_of(child, label) for label in (SERVICE_LABEL, ROLE_LABEL, REVISION_LABEL))


def group_name(workload: Json, number: int) -> str:
    """A long service name is cut. The revision is a digest of all of it, so two services cannot clash."""
    service = label_of(workload, SERVICE_LABEL)
    ending = f"{name_of(workload).removeprefix(service)}-{number}"
    return service[: _MAX_GROUP_NAME_LENGTH - len(ending)] + ending


def workers_service_name(service: str) -> str:
    return f"{service}-workers"


def routers_service_name(service: str) -> str:
    return f"{service}-routers"


def files_service_name(service: str) -> str:
    return f"{service}-{FILES_ROLE}"


def store_service_name(service: str) -> str:
    return f"{service}-{STORE_ROLE}"


def secret_name(service: str) -> str:
    return f"{service}-baton"


def live_config_name(service: str) -> str:
    return f"{service}-live-config"


def service_url(service: str, namespace: str) -> str:
    return f"http://{service}.{namespace}.svc:{PORT}"
