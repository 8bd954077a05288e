"""A prefill or decode worker's pod."""

import math
from collections.abc import Mapping, Sequence

from baton_operator.api.child_rules import SECRET_REF, check_entries
from baton_operator.api.names import (
    CLAIMED_GPUS_ANNOTATION,
    NODES_ANNOTATION,
    PORT,
    WORKER_ROLES,
    Json,
    WorkerRole,
    store_service_name,
)
from baton_operator.api.resource import Resource
from baton_operator.api.sizes import check_sizes, devices, tp_size
from baton_operator.api.spec import AdapterSpec, ResourceRequirements, Spec, WorkerSpec, seconds
from baton_operator.api.values import Values
from baton_operator.manifests.commands import store_flags, worker_arguments
from baton_operator.manifests.group import join_group
from baton_operator.manifests.kueue import queue_labels
from baton_operator.manifests.merge import merge_template
from baton_operator.manifests.model_pin import pin_variables
from baton_operator.manifests.pod import base_pod, field_variable, literal, probe, secret_variable
from baton_operator.manifests.resources import with_claims, with_defaults, with_resources, with_room_for
from baton_runtime.claims import ClaimPath, mount_point
from baton_runtime.options import KERNEL_STORE_ENV, KERNELS_ENV

GPU_RESOURCE = "nvidia.com/gpu"

# Whole, shared and sliced GPUs. Network cards are under nvidia.com/ too.
GPU_PREFIXES = (GPU_RESOURCE, "nvidia.com/mig-")
_CACHE_PATH = "/var/cache/baton"
_CLAIM_PATH = "/mnt/baton-model"
_KERNELS_PATH = "/tmp/kernels"  # the pod's own: compilers are not safe on a volume that hosts share
_FOLDERS = {
    "HF_HOME": f"{_CACHE_PATH}/huggingface",
    "XDG_CACHE_HOME": f"{_CACHE_PATH}/other",
    KERNELS_ENV: _KERNELS_PATH,
    "TRITON_CACHE_DIR": f"{_KERNELS_PATH}/triton",
    "FLASHINFER_WORKSPACE_BASE": f"{_KERNELS_PATH}/flashinfer",
    "CUDA_CACHE_PATH": f"{_KERNELS_PATH}/cuda",
    "PYTORCH_KERNEL_CACHE_PATH": f"{_KERNELS_PATH}/torch",
}
_STARTUP_PERIOD = 2


def worker_images(spec: Spec, values: Values, in_use: Mapping[str, str]) -> dict[str, str]:
    """The image for each kind of worker that the spec has, under the name of the chart's value.

    An image in use outranks the chart's, so that upgrading the chart restarts no worker.
    """
    chart = values.images.model_dump(by_alias=True)
    kinds = sorted({_image_kind(spec.workers(role), values) for role in WORKER_ROLES})
    return {kind: spec.image or in_use.get(kind) or chart[kind] for kind in kinds}


def worker_pod(
    resource: Resource,
    role: WorkerRole,
    values: Values,
    images: Mapping[str, str],
    flagged: Sequence[AdapterSpec] = (),
) -> Json:
    spec, workers = _sized(resource.spec, role, values), resource.spec.workers(role)
    claim, model = _locate(spec.model)
    on_gpu = _on_gpu(workers, values)
    arguments = [
        *map(literal, worker_arguments(spec.with_draft_model(_locate_source), role, model, "mooncake")),
        *sorted(literal(f"--lora={adapter.name}={_locate_source(adapter.source)}") for adapter in flagged),
        *store_flags(spec, role, f"{store_service_name(resource.name)}:{PORT}"),
        f"--device={'cuda' if on_gpu else 'cpu'}",
        "--advertise-host=$(BATON_POD_IP)",
    ]
    pod = base_pod(resource, role, images[_image_kind(workers, values)], arguments, values.images)
    container = pod["spec"]["containers"][0]

    container["env"].append(field_variable("BATON_POD_IP", "status.podIP"))
    container["env"] += [{"name": variable, "value": folder} for variable, folder in _FOLDERS.items()]
    if spec.cache:
        container["env"].append({"name": KERNEL_STORE_ENV, "value": f"{_CACHE_PATH}/kernels"})
    if token := spec.hf_token_secret_ref:
        check_entries(token.model_dump(), SECRET_REF, "spec.hfTokenSecretRef")
        container["env"].append(secret_variable("HF_TOKEN", token.name, token.key))
    container["env"] += pin_variables(resource)

    attempts = math.ceil(seconds(spec.rollout.startup_timeout) / _STARTUP_PERIOD)
    container["startupProbe"] = probe("/ready", _STARTUP_PERIOD, failures=min(max(attempts, 1), 2**31 - 1))

    volumes, mounts = _storage(claim, spec.cache.claim_name if spec.cache else None)
    draft = spec.engine_of(role).speculative_draft_model_path or ""
    _mount_sources([draft, *(adapter.source for adapter in flagged)], volumes, mounts)
    pod["spec"]["volumes"] += volumes
    container["volumeMounts"] += mounts
    if on_gpu:
        pod["spec"]["tolerations"] = [{"key": GPU_RESOURCE, "operator": "Exists", "effect": "NoSchedule"}]
    if on_gpu and devices(spec.workers(role)) > 1:
        # Otherwise NCCL's errors do not say their cause.
        container["env"].append({"name": "NCCL_DEBUG", "value": "WARN"})
    if workers.nodes > 1:
        join_group(pod, resource.name, workers.nodes)

    # From the most general to the most particular.
    pod = merge_template(pod, values.defaults.pod_template, "the chart's defaults.podTemplate")
    pod["metadata"]["labels"] |= queue_labels(resource.labels)
    pod = merge_template(pod, spec.pod_template, "spec.podTemplate")
    pod = with_resources(pod, _resources(workers, values), f"spec.{role}.resources")
    pod = with_claims(pod, workers.resource_claims, f"spec.{role}.resourceClaims")
    pod = merge_template(pod, workers.pod_template, f"spec.{role}.podTemplate")
    if storage := spec.storage_secret_ref:  # after the templates, whose envFrom would replace it
        own = pod["spec"]["containers"][0]
        own["envFrom"] = [*own.get("envFrom", []), {"secretRef": {"name": storage.name}}]
    gpus = spec.workers(role).gpus or 0
    pod = with_defaults(pod, _least_requests(pod, gpus), "the default requests", f"spec.{role}.resources")
    pod = with_room_for(pod, spec.engine_of(role).host_cache_bytes or 0)
    if workers.claims_gpus:
        pod["metadata"].setdefault("annotations", {})[CLAIMED_GPUS_ANNOTATION] = str(gpus)
    if workers.nodes > 1:
        pod["metadata"].setdefault("annotations", {})[NODES_ANNOTATION] = str(workers.nodes)
    return pod


def _sized(spec: Spec, role: WorkerRole, values: Values) -> Spec:
    """With the role's `gpus`, and for several ranks its `tpSize`, filled in and checked."""
    workers, engine = spec.workers(role), spec.engine_of(role)
    gpus, source = _gpus(workers, values), "from the chart's defaults.gpus"
    if not gpus and _names_a_gpu(workers):  # a process can use only one slice
        whole = str(workers.resources.limits.get(GPU_RESOURCE, ""))
        gpus, source = max(1, int(whole) if whole.isdecimal() else 1), "from its resources"
    workers = workers.model_copy(update={"gpus": gpus})
    check_sizes(spec.model_copy(update={role: workers}), role, source)
    if (tp := tp_size(engine, devices(workers))) * engine.pp_size > 1:
        workers = workers.model_copy(update={"engine": workers.engine.model_copy(update={"tp_size": tp})})
    return spec.model_copy(update={role: workers})


def _names_a_gpu(workers: WorkerSpec) -> bool:
    """Whether its own resources ask for one, such as a MIG slice."""
    limits = workers.resources.limits
    return any(name.startswith(GPU_PREFIXES) and str(count) != "0" for name, count in limits.items())


def _gpus(workers: WorkerSpec, values: Values) -> int:
    if workers.gpus is not None:
        return workers.gpus
    if workers.claims_gpus:
        return max(1, values.defaults.gpus)
    return 0 if _names_a_gpu(workers) else values.defaults.gpus


def _on_gpu(workers: WorkerSpec, values: Values) -> bool:
    return bool(_gpus(workers, values)) or _names_a_gpu(workers)


def _image_kind(workers: WorkerSpec, values: Values) -> str:
    return "runtime" if _on_gpu(workers, values) else "runtimeCpu"


def _resources(workers: WorkerSpec, values: Values) -> ResourceRequirements:
    if workers.claims_gpus or not (gpus := _gpus(workers, values)):
        return workers.resources
    return workers.resources.model_copy(update={"limits": workers.resources.limits | {GPU_RESOURCE: gpus}})


def _least_requests(pod: Json, gpus: int) -> ResourceRequirements:
    """So that no worker is BestEffort, which is the first to be starved and evicted.

    There is none for a resource that has a limit, which Kubernetes takes for the request.
    """
    least = {"cpu": str(gpus), "memory": f"{2 * gpus}Gi"} if gpus else {"cpu": "100m", "memory": "512Mi"}
    limits = pod["spec"]["containers"][0].get("resources", {}).get("limits", {})
    return ResourceRequirements(requests={k: v for k, v in least.items() if k not in limits}, limits={})


def _locate(model: str) -> tuple[str | None, str]:
    """The claim that holds the model, if any, and what the worker calls the model."""
    if not (found := ClaimPath.parse(model)):
        return None, model
    return found.claim, (_CLAIM_PATH + found.path).rstrip("/")


def _locate_source(source: str) -> str:
    return mount_point(found.claim) + found.path if (found := ClaimPath.parse(source)) else source


def _mount_sources(sources: list[str], volumes: list[Json], mounts: list[Json]) -> None:
    """Also the claims that already are volumes, where an adapter may be declared at any time."""
    named = {
        v["persistentVolumeClaim"]["claimName"]: v["name"] for v in volumes if "persistentVolumeClaim" in v
    }
    claims = {claim for source in sources if (claim := _locate(source)[0])}
    for number, claim in enumerate(sorted(claims | named.keys())):
        name = named.get(claim, f"baton-sources-{number}")
        if claim not in named:
            volumes.append({"name": name, "persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
        mounts.append({"name": name, "mountPath": mount_point(claim), "readOnly": True})


def _storage(model_claim: str | None, cache_claim: str | None) -> tuple[list[Json], list[Json]]:
    cache = {"persistentVolumeClaim": {"claimName": cache_claim}} if cache_claim else {"emptyDir": {}}
    volumes: list[Json] = [
        {"name": "baton-shm", "emptyDir": {"medium": "Memory"}},
        {"name": "baton-cache", **cache},
    ]
    mounts: list[Json] = [
        {"name": "baton-shm", "mountPath": "/dev/shm"},
        {"name": "baton-cache", "mountPath": _CACHE_PATH},
    ]
    if model_claim:
        # A pod that lists one claim as two volumes never starts.
        name = "baton-cache" if model_claim == cache_claim else "baton-model"
        if model_claim != cache_claim:
            volumes.append(
                {"name": name, "persistentVolumeClaim": {"claimName": model_claim, "readOnly": True}}
            )
        # The whole claim, not a subPath: a hub snapshot's files are links that lead out of its folder.
        mounts.append({"name": name, "mountPath": _CLAIM_PATH, "readOnly": True})
    return volumes, mounts
