"""The KV store's pod, which runs Mooncake Store's master and lends it memory."""

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.api.spec import KVStoreSpec, ResourceRequirements
from baton_operator.api.values import Values
from baton_operator.manifests import children
from baton_operator.manifests.auxiliary import auxiliary_deployment
from baton_operator.manifests.commands import store_arguments
from baton_operator.manifests.merge import merge_template
from baton_operator.manifests.network_policy import network_policy
from baton_operator.manifests.pod import base_pod, field_variable, probe
from baton_operator.manifests.resources import with_defaults

_SUFFIX = "0"
# Beside what it stores: for its processes, and one part in so many for the master's index.
_BASE_MIB, _INDEX_RATIO = 512, 32


def kv_store_name(service: str) -> str:
    return f"{names.store_service_name(service)}-{_SUFFIX}"


def kv_store_objects(resource: Resource, values: Values, secret_digest: str | None = None) -> list[Json]:
    if not (store := resource.spec.kv_store):
        return []
    service = children.service(resource, names.store_service_name(resource.name), names.STORE_ROLE)
    service["spec"]["clusterIP"] = "None"
    deployment = auxiliary_deployment(
        resource, names.STORE_ROLE, _SUFFIX, _pod(resource, store, values), secret_digest
    )
    return [network_policy(resource, names.STORE_ROLE), service, deployment]


def _pod(resource: Resource, store: KVStoreSpec, values: Values) -> Json:
    arguments = [*store_arguments(store), "--advertise-host=$(BATON_POD_IP)"]
    pod = base_pod(resource, names.STORE_ROLE, values.images.runtime_cpu, arguments, values.images)
    container = pod["spec"]["containers"][0]
    container["env"].append(field_variable("BATON_POD_IP", "status.podIP"))
    container["startupProbe"] = probe("/health", period=1, failures=180)
    pod = merge_template(pod, store.pod_template, "spec.kvStore.podTemplate")
    memory = f"{(store.bytes + store.bytes // _INDEX_RATIO >> 20) + _BASE_MIB}Mi"
    defaults = ResourceRequirements(requests={"cpu": "500m", "memory": memory}, limits={"memory": memory})
    return with_defaults(pod, defaults, "the default resources", "spec.kvStore.podTemplate")
