"""A router's pod."""

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.api.values import Values
from baton_operator.manifests.commands import router_arguments
from baton_operator.manifests.merge import merge_template
from baton_operator.manifests.pod import base_pod, literal, probe, secret_variable
from baton_operator.observe.pods import quantity
from baton_runtime.options import API_KEY_ENV, ROUTER_MEMORY_ENV, ROUTER_MEMORY_MIB


def router_pod(resource: Resource, values: Values) -> Json:
    spec = resource.spec
    arguments = router_arguments(spec, f"dns:{names.workers_service_name(resource.name)}:{names.PORT}")
    pod = base_pod(resource, "router", values.images.control, list(map(literal, arguments)), values.images)
    container = pod["spec"]["containers"][0]
    container["resources"] = {"requests": {"cpu": "100m", "memory": f"{ROUTER_MEMORY_MIB}Mi"}}
    memory = {"resourceFieldRef": {"resource": "requests.memory", "divisor": "1Mi"}}
    container["env"].append({"name": ROUTER_MEMORY_ENV, "valueFrom": memory})
    container["startupProbe"] = probe("/health", period=2, failures=90)
    if key := spec.api_key_secret_ref:
        container["env"].append(secret_variable(API_KEY_ENV, key.name, key.key))
    merged = merge_template(pod, spec.router.pod_template, "spec.router.podTemplate")
    match merged["spec"]["containers"][0].get("resources"):
        # Kubernetes refuses a request above the limit, and the template may have set only the limit.
        case {"limits": {"memory": limit}, "requests": {"memory": request} as requests}:
            if request == f"{ROUTER_MEMORY_MIB}Mi" and 0 < quantity(limit) < quantity(request):
                requests["memory"] = limit
    return merged
