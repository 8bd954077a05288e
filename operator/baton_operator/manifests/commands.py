"""The arguments of `python -m baton_runtime` that follow from a spec, in pods and on one host alike.

Each is one `--flag=value` word, so that a value may start with a dash.
"""

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.spec import KVStoreSpec, Spec, SpecError, seconds


def worker_arguments(spec: Spec, role: WorkerRole, model: str, transport: str) -> list[str]:
    """`transport` is what `transferBackend: auto` means where the worker runs."""
    engine = spec.engine_of(role)
    if engine.transfer_backend == "auto":
        engine = engine.model_copy(update={"transfer_backend": transport})
    revision = [f"--model-revision={spec.model_revision}"] if spec.model_revision else []
    return ["worker", f"--role={role}", f"--model={model}", *revision, _drain(spec), *engine.to_flags()]


def store_flags(spec: Spec, role: WorkerRole, address: str) -> list[str]:
    """For a worker. It reaches the store through its host cache, so one without that does not use it."""
    users = [each for each in WORKER_ROLES if spec.engine_of(each).host_cache_bytes != 0]
    if spec.kv_store and not users:
        raise SpecError(
            "spec.kvStore: workers reach it through their host cache, so hostCacheSize cannot be 0"
        )
    return [f"--kv-store={address}"] if spec.kv_store and role in users else []


def store_arguments(store: KVStoreSpec) -> list[str]:
    return ["store", f"--size={store.size}"]


def router_arguments(spec: Spec, workers: str) -> list[str]:
    arguments = ["router", f"--served-model-name={spec.served_name}", f"--workers={workers}", _drain(spec)]
    store = spec.router.response_store
    arguments += [f"--response-store={store.url}"] if store.url else []
    if "retention" in store.model_fields_set:
        arguments.append(f"--response-retention={seconds(store.retention)}")
    if spec.scales_to_zero:
        arguments.append(f"--hold-timeout={seconds(spec.rollout.startup_timeout):g}")
    arguments += [f"--allowed-origin={origin}" for origin in spec.router.allowed_origins]
    return arguments + [f"--allowed-image-host={host}" for host in spec.router.allowed_image_hosts]


def _drain(spec: Spec) -> str:
    return f"--drain-timeout={seconds(spec.rollout.drain_timeout):g}"
