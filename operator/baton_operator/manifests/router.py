"""A router's pod."""

from collections.abc import Sequence

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.api.spec import AdapterSpec, Spec
from baton_operator.api.values import Values
from baton_operator.manifests.commands import router_arguments
from baton_operator.manifests.merge import merge_template
from baton_operator.manifests.pod import base_pod, field_variable, literal, probe, secret_variable
from baton_operator.observe.pods import quantity
from baton_runtime.options import (
    API_KEY_ENV,
    LIVE_CONFIG_ENV,
    PEERS_ENV,
    ROUTER_MEMORY_ENV,
    ROUTER_MEMORY_MIB,
    STORE_PASSWORD_ENV,
)

_CONFIG_VOLUME, _CONFIG_FOLDER = "baton-live-config", "/run/baton-live-config"
_CONFIG_FILE = f"{_CONFIG_FOLDER}/{names.LIVE_CONFIG_KEY}"


def router_pod(resource: Resource, values: Values, flagged: Sequence[AdapterSpec] = ()) -> Json:
    """It does not change with the tenants, their keys or the adapters, unless the user names its image."""
    pod = _pod(resource, values)
    if _merged(pod, resource.spec)["spec"]["containers"][0]["image"] != values.images.control:
        _allow_for_release(pod["spec"]["containers"][0], resource.spec, flagged)
    return _merged(pod, resource.spec)


def _allow_for_release(container: Json, spec: Spec, flagged: Sequence[AdapterSpec]) -> None:
    """The image may be of 0.1.0, which ignores the live config."""
    container["args"] += sorted(f"--served-adapter-name={adapter.name}" for adapter in flagged)
    if spec.tenants is not None:  # it exits at this flag, which is better than to let everyone in
        container["args"].append(f"--live-config={_CONFIG_FILE}")
    elif key := spec.api_key_secret_ref:
        container["env"].append(secret_variable(API_KEY_ENV, key.name, key.key))


def _pod(resource: Resource, values: Values) -> Json:
    spec = resource.spec
    arguments = router_arguments(spec, f"dns:{names.workers_service_name(resource.name)}:{names.PORT}")
    store = spec.router.response_store
    pod = base_pod(resource, "router", values.images.control, list(map(literal, arguments)), values.images)
    container = pod["spec"]["containers"][0]
    container["resources"] = {"requests": {"cpu": "100m", "memory": f"{ROUTER_MEMORY_MIB}Mi"}}
    memory = {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}}
    container["env"].append({"name": ROUTER_MEMORY_ENV, "valueFrom": memory})
    container["startupProbe"] = probe("/health", period=2, failures=90)
    source = {"name": names.live_config_name(resource.name)}
    pod["spec"]["volumes"].append({"name": _CONFIG_VOLUME, "configMap": source})
    container["volumeMounts"].append({"name": _CONFIG_VOLUME, "mountPath": _CONFIG_FOLDER, "readOnly": True})
    peers = f"dns:{names.routers_service_name(resource.name)}:{names.PEER_PORT}"
    container["env"] += [
        {"name": LIVE_CONFIG_ENV, "value": _CONFIG_FILE},
        {"name": PEERS_ENV, "value": peers},
    ]
    if store.url:  # a rendered manifest may leave the namespace to kubectl
        container["env"].append(field_variable("BATON_NAMESPACE", "metadata.namespace"))
        container["args"].append(f"--response-store-scope=$(BATON_NAMESPACE)/{resource.name}")
    if password := store.password_secret_ref:
        container["env"].append(secret_variable(STORE_PASSWORD_ENV, password.name, password.key))
    return pod


def _merged(pod: Json, spec: Spec) -> Json:
    merged = merge_template(pod, spec.router.pod_template, "spec.router.podTemplate")
    match merged["spec"]["containers"][0].get("resources"):
        # Kubernetes refuses a request above the limit, and the template may have set only the limit.
        case {"limits": {"memory": limit}, "requests": {"memory": request} as requests}:
            if request == f"{ROUTER_MEMORY_MIB}Mi" and 0 < quantity(limit) < quantity(request):
                merged["spec"]["containers"][0]["resources"]["requests"] = requests | {"memory": limit}
    return merged
