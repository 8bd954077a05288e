"""The NetworkPolicy that lets only a resource's own pods reach its workers, file servers or KV store."""

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.manifests.children import child_metadata


def network_policy(resource: Resource, component: str = "worker") -> Json:
    """All ports, since those of ZMQ and Mooncake are chosen at the start. A pod's own node always gets in.

    No policy selects the routers: policies add up, so letting clients in would undo a namespace's own rules.
    """
    own = {names.SERVICE_LABEL: resource.name}
    name = (
        names.workers_service_name(resource.name) if component == "worker" else f"{resource.name}-{component}"
    )
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": child_metadata(resource, name),
        "spec": {
            "podSelector": {"matchLabels": own | {names.COMPONENT_LABEL: component}},
            "policyTypes": ["Ingress"],
            "ingress": [{"from": [{"podSelector": {"matchLabels": own}}]}],
        },
    }
