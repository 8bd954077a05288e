"""The file servers through which workers read adapters on claims that they do not mount."""

from collections.abc import Sequence
from functools import partial

from baton_operator.api import names
from baton_operator.api.names import Json
from baton_operator.api.resource import Resource
from baton_operator.api.values import Values
from baton_operator.manifests import children
from baton_operator.manifests.auxiliary import auxiliary_deployment
from baton_operator.manifests.network_policy import network_policy
from baton_operator.manifests.pod import base_pod, probe
from baton_operator.observe.workloads import template_of
from baton_operator.tenants.config import declared_adapters
from baton_runtime.claims import ClaimPath, mount_point
from baton_runtime.live_config import DeclaredAdapter

# The parts of a worker's pod that decide whether it may mount a claim, and read the files there.
_AS_WORKERS = ("securityContext", "serviceAccountName", "tolerations")
# A ResourceQuota may require all four.
_RESOURCES = {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"cpu": "1", "memory": "256Mi"}}


def served_adapters(resource: Resource) -> tuple[DeclaredAdapter, ...]:
    """As the live config has them. A worker that mounts a claim ignores its server, which may not exist."""
    return declared_adapters(resource.spec, partial(_served_source, resource.name))


def _served_source(service: str, source: str) -> str:
    if not (found := ClaimPath.parse(source)):
        return source
    server = f"{children.digest(found.claim)}.{names.files_service_name(service)}:{names.PORT}"
    return str(found._replace(server=server))


def adapter_claims(resource: Resource) -> list[str]:
    sources = (ClaimPath.parse(adapter.source) for adapter in resource.spec.adapters)
    return sorted({source.claim for source in sources if source})


def file_server_name(service: str, claim: str) -> str:
    return f"{names.files_service_name(service)}-{children.digest(claim)}"


def file_server_objects(
    resource: Resource, values: Values, workloads: Sequence[Json], secret_digest: str | None = None
) -> list[Json]:
    """`workloads` are the current ones. Each claim has its own pod, so a missing one stops no other."""
    pods = {names.label_of(w, names.ROLE_LABEL): template_of(w)["spec"] for w in workloads}
    if not all(pods[role]["containers"] for role in names.WORKER_ROLES):  # the spec has never been applied
        return []
    mounted = set.intersection(*(_mount_points(pods[role]) for role in names.WORKER_ROLES))
    if not (claims := [claim for claim in adapter_claims(resource) if mount_point(claim) not in mounted]):
        return []
    name = names.files_service_name(resource.name)
    service = children.service(resource, name, names.FILES_ROLE)
    service["spec"]["clusterIP"] = "None"  # so that each pod has its own name in DNS
    servers = (_deployment(resource, values, claim, pods["decode"], secret_digest) for claim in claims)
    return [network_policy(resource, names.FILES_ROLE), service, *servers]


def _mount_points(pod: Json) -> set[str]:
    return {mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]}


def _deployment(
    resource: Resource, values: Values, claim: str, worker: Json, secret_digest: str | None
) -> Json:
    folder, short = mount_point(claim), children.digest(claim)
    arguments = ["files", f"--folder={folder}"]
    pod = base_pod(resource, names.FILES_ROLE, values.images.control, arguments, values.images)
    container = pod["spec"]["containers"][0]
    container |= {"resources": _RESOURCES, "startupProbe": probe("/health", period=1, failures=180)}
    container["volumeMounts"].append({"name": "baton-claim", "mountPath": folder, "readOnly": True})
    volume = {"name": "baton-claim", "persistentVolumeClaim": {"claimName": claim, "readOnly": True}}
    pod["spec"]["volumes"].append(volume)
    pod["spec"] |= {"hostname": short, "subdomain": names.files_service_name(resource.name)}
    pod["spec"] |= {field: worker[field] for field in _AS_WORKERS if field in worker}
    return auxiliary_deployment(resource, names.FILES_ROLE, short, pod, secret_digest)
