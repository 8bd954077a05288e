"""The Deployment of an auxiliary pod: a file server or the KV store. It takes no part in a rollout."""

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.manifests.children import child_metadata
from baton_operator.manifests.labels import labels_to_copy, with_labels


def auxiliary_deployment(
    resource: Resource, role: str, suffix: str, pod: Json, secret_digest: str | None
) -> Json:
    """`suffix` stands where a revision would, in its name and its labels."""
    if secret_digest:
        pod["metadata"]["annotations"][names.SECRET_ANNOTATION] = secret_digest
    selector = {names.SERVICE_LABEL: resource.name, names.ROLE_LABEL: role, names.REVISION_LABEL: suffix}
    metadata = child_metadata(resource, f"{resource.name}-{role}-{suffix}")
    metadata["labels"] |= selector
    pod["metadata"]["labels"] |= selector
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": metadata,
        "spec": {
            "replicas": 1,
            "revisionHistoryLimit": 0,
            # A second pod could wait for ever: for a ReadWriteOnce claim, or for a store's memory.
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": selector},
            "template": with_labels(pod, labels_to_copy(resource)),
        },
    }
