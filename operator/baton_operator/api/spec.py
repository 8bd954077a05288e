"""The `InferenceService` spec: the one source of the CRD's schema and of the reference page."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator
from pydantic.alias_generators import to_camel

from baton_operator.api.names import WORKER_ROLES, Json, PodRole, WorkerRole
from baton_operator.api.quantities import QUANTITY_PATTERN
from baton_runtime.live_config import DEFAULT_TENANT, PriorityClass
from baton_runtime.options import (
    ADAPTER_NAME,
    HOST_PATTERN,
    MAX_ADAPTERS,
    MIN_STORE_BYTES,
    ORIGIN_FORM,
    ORIGIN_PATTERN,
    RESPONSE_RETENTION_SECONDS,
    SIZE_FORM,
    SOURCE_FORMS,
    SOURCE_PATTERN,
    STORE_URL_FORM,
    STORE_URL_PATTERN,
    ByteSize,
    EngineOptions,
    bytes_of,
)
from baton_runtime.sources import REMOTE_FORMS

MAX_TENANTS = 1000
# Among more than a few, an adapter's name and source must be short to fit a ConfigMap beside the most keys.
FEW_ADAPTERS, MAX_ADAPTER_CHARACTERS = 64, 200

_SECONDS_IN = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"([0-9]{1,6}(\.[0-9]+)?)(ms|s|m|h)"
DNS_SUBDOMAIN = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
# The API server keeps such a list's names unique. A CEL rule for that would exceed its cost budget.
_UNIQUE_NAMES: Json = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["name"]}

Duration = Annotated[str, Field(pattern=f"^({_DURATION_PART})+$", max_length=32)]
ObjectName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Replicas = Annotated[int, Field(ge=0, le=10_000, strict=True)]
# Only the CRD has these bounds, so that a resource that was stored without them still parses.
Quantity = Annotated[int | float | str, Field(json_schema_extra={"pattern": QUANTITY_PATTERN, "minimum": 0})]
Gpus = Annotated[int, Field(ge=0, le=1024, strict=True)]


class SpecError(Exception):
    """A resource cannot work as written. The message names the field."""


def seconds(duration: str) -> float:
    return sum(float(number) * _SECONDS_IN[unit] for number, _, unit in re.findall(_DURATION_PART, duration))


def _refuse_twins(what: str, names: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two {what} are named {twice[0]}")


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, validate_by_name=True, extra="forbid", frozen=True, protected_namespaces=()
    )


class SecretRef(Section):
    name: ObjectName = Field(description="A Secret in the resource's namespace.")
    key: str = Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253, description="The key in that Secret.")


class WholeSecretRef(Section):
    name: Annotated[str, Field(pattern=DNS_SUBDOMAIN, max_length=253)] = Field(
        description="A Secret in the resource's namespace."
    )


class TenantLimits(Section):
    concurrent_requests: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] | None = Field(
        None, description="The most requests under way at one time, over all routers. Default: no limit."
    )
    tokens_per_minute: Annotated[int, Field(ge=1, le=1_000_000_000_000, strict=True)] | None = Field(
        None, description="The most prompt and output tokens a minute, over all routers. Default: no limit."
    )


class TenantSpec(Section):
    name: str = Field(
        pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$",
        max_length=63,
        description="A DNS label that no other tenant has. Metrics and the request log show it.",
    )
    api_key_secret_ref: SecretRef | None = Field(
        None,
        description=f"Its API keys, one a line. Required, except that the tenant `{DEFAULT_TENANT}` has "
        "those of `spec.apiKeySecretRef` if that is set.",
    )
    weight: int = Field(
        1, ge=1, le=10_000, strict=True, description="Its share of busy workers, relative to other tenants."
    )
    priority: PriorityClass = Field(
        "interactive", description="A `batch` tenant uses the capacity that `interactive` ones leave."
    )
    limits: TenantLimits = Field(
        TenantLimits.model_validate({}), description="A request beyond one of these gets a 429."
    )


class AdapterSpec(Section):
    name: str = Field(
        pattern=ADAPTER_NAME, max_length=253, description="What clients send as `model` to use it."
    )
    source: str = Field(pattern=SOURCE_PATTERN, max_length=1024, description=f"PEFT's files: {SOURCE_FORMS}.")


class ModelCacheSpec(Section):
    claim_name: ObjectName = Field(
        description="A PersistentVolumeClaim that every worker can write: `ReadWriteMany` on several nodes."
    )


class ResourceRequirements(Section):
    requests: dict[str, Quantity] = Field({}, description="As in a container.")
    limits: dict[str, Quantity] = Field({}, description="As in a container.")


class ResourceClaimSpec(Section):
    name: str = Field(
        pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=63, description="Its name within the pod."
    )
    resource_claim_template_name: str = Field(
        pattern=DNS_SUBDOMAIN,
        max_length=253,
        description="A ResourceClaimTemplate in the resource's namespace, from which each pod gets a claim.",
    )
    provides_gpus: bool = Field(
        False,
        strict=True,
        description="Whether the pod's `gpus` come from this claim, in place of `nvidia.com/gpu`.",
    )


class WorkerSpec(Section):
    replicas: Replicas | None = Field(
        None, description="A fixed number of workers. Default: 1, unless a range is given."
    )
    min_replicas: Replicas | None = Field(
        None,
        description="The fewest workers that scaling by load leaves. It needs `maxReplicas`. With 0, an idle "
        "service has none, and a request waits for one to start. Default: 1.",
    )
    max_replicas: Replicas | None = Field(None, description="The most workers that scaling by load starts.")
    gpus: Gpus | None = Field(
        None, description="GPUs for each pod, or 0 for the CPU. Default: the chart's `defaults.gpus`."
    )
    nodes: int = Field(
        1, ge=1, le=256, strict=True, description="Pods in each replica, which start and stop as one group."
    )
    resources: ResourceRequirements = Field(
        ResourceRequirements.model_validate({}), description="Resources of the `worker` container."
    )
    resource_claims: list[ResourceClaimSpec] = Field(
        [],
        max_length=16,
        json_schema_extra=_UNIQUE_NAMES,
        description="Devices that the `worker` container gets by Dynamic Resource Allocation (DRA).",
    )
    engine: EngineOptions = Field(
        EngineOptions.model_validate({}),
        description="Engine options for this role. Only those set here override `spec.engine`.",
    )
    pod_template: Json = Field({}, description="Merged into this role's pods, after `spec.podTemplate`.")

    @field_validator("resource_claims")
    @classmethod
    def _names_differ(cls, claims: list[ResourceClaimSpec]) -> list[ResourceClaimSpec]:
        _refuse_twins("claims", (claim.name for claim in claims))
        return claims

    @property
    def claims_gpus(self) -> bool:
        return any(claim.provides_gpus for claim in self.resource_claims)

    @property
    def lower_bound(self) -> int:
        return next(count for count in (self.replicas, self.min_replicas, 1) if count is not None)

    @property
    def upper_bound(self) -> int:
        return self.lower_bound if self.max_replicas is None else self.max_replicas


class ResponseStoreSpec(Section):
    url: str | None = Field(
        None,
        pattern=STORE_URL_PATTERN,
        max_length=512,
        description=f"A Valkey or Redis server: {STORE_URL_FORM}. Default: the routers' memory.",
    )
    password_secret_ref: SecretRef | None = Field(None, description="That server's password. Default: none.")
    retention: Duration = Field(
        f"{RESPONSE_RETENTION_SECONDS // 3600}h",
        description="How long a response is kept after it was made or last continued.",
    )


class KVStoreSpec(Section):
    size: ByteSize = Field(description=f"The memory that it keeps KV in: {SIZE_FORM}. Its pod asks for that.")
    pod_template: Json = Field({}, description="Merged into its pod, whose container is `store`.")

    @field_validator("size")
    @classmethod
    def _is_enough(cls, size: int | str) -> int | str:
        if bytes_of(size, "size") < MIN_STORE_BYTES:
            raise ValueError(f"must be at least {MIN_STORE_BYTES >> 20}Mi")
        return size

    @property
    def bytes(self) -> int:
        return bytes_of(self.size, "size")


class RouterSpec(Section):
    replicas: Replicas = Field(2, description="Number of routers.")
    resources: ResourceRequirements = Field(
        ResourceRequirements.model_validate({}),
        description="Resources of the `router` container. What is unset comes from the chart's "
        "`defaults.routerResources`.",
    )
    allowed_image_hosts: list[Annotated[str, Field(pattern=HOST_PATTERN, max_length=260)]] = Field(
        [],
        max_length=64,
        description="Hosts from which requests' images may be fetched, each `NAME` or `NAME:PORT`.",
    )
    allowed_origins: list[Annotated[str, Field(pattern=ORIGIN_PATTERN, max_length=300)]] = Field(
        [],
        max_length=64,
        description=f"Origins whose web pages may call the API (CORS), each {ORIGIN_FORM}. Default: none.",
    )
    response_store: ResponseStoreSpec = Field(
        ResponseStoreSpec.model_validate({}), description="Where `/v1/responses` stores its responses."
    )
    pod_template: Json = Field({}, description="Merged into the routers' pods. Their container is `router`.")


class ServiceSpec(Section):
    type: Literal["ClusterIP", "NodePort", "LoadBalancer"] | None = Field(
        None, description="As in a Service. Default: `ClusterIP`."
    )
    annotations: dict[str, str] = Field(
        {}, description="Its annotations, such as a load balancer's settings."
    )


class AutoscalingSpec(Section):
    ttft: Duration = Field("2s", description="The target for the time to the first token, at p95.")
    tpot: Duration = Field("100ms", description="The target for the time between later tokens, at p95.")
    max_gpus: Annotated[int, Field(ge=0, le=1_000_000, strict=True)] | None = Field(
        None, description="The most GPUs that all workers hold at one time. Default: no limit."
    )
    scale_down_delay: Duration = Field(
        "5m", description="How long the load must have been lower before a worker is removed."
    )


class RolloutSpec(Section):
    canary_percent: Annotated[int, Field(ge=0, le=100, strict=True)] | None = Field(
        None,
        description="The share of conversations that a new revision gets. The rollout holds there until this "
        "is 100 or removed. Default: no canary.",
    )
    override_halt: str | None = Field(
        None,
        pattern=r"^(answers|errors)-[0-9a-f]{8}$",
        max_length=16,
        description="Lets one halted rollout go on despite one check. The halt's message gives the value, "
        "which has no effect on any other rollout.",
    )
    allow_downtime: bool = Field(
        False,
        strict=True,
        description="Whether a rollout without a spare GPU may stop the last serving decode worker.",
    )
    drain_timeout: Duration = Field(
        "10m", description="How long a pod that is told to stop may take to finish its requests."
    )
    startup_timeout: Duration = Field(
        "1h",
        description="How long a worker may take to fetch and load the model before it is restarted, and "
        "how long a request waits for a service at zero replicas.",
    )
    scheduling_timeout: Duration = Field(
        "2m",
        description="How long a group may hold nodes for only some of its pods before it is removed, to be "
        "tried again later.",
    )


class Spec(Section):
    """One model, served by routers, prefill workers and decode workers."""

    model: str = Field(
        min_length=1,
        max_length=1024,
        description=f"A Hugging Face id, {REMOTE_FORMS}, `pvc://claim/path`, or a `/path` in the workers' "
        "file system.",
    )
    model_revision: str | None = Field(
        None,
        min_length=1,
        max_length=255,
        description="A branch, tag or commit of the Hugging Face model. Default: its main branch. For a "
        "bucket or a registry, a digest such as `status.modelCommit` gives.",
    )
    served_model_name: str | None = Field(
        None,
        min_length=1,
        max_length=1024,
        description="The name that clients send as `model`. Default: the value of `model`.",
    )
    adapters: list[AdapterSpec] = Field(
        [],
        max_length=MAX_ADAPTERS,
        description="LoRA adapters of the model. Running workers follow an edit, so it restarts no pod.",
    )
    hf_token_secret_ref: SecretRef | None = Field(
        None, description="A Hugging Face token, for gated and private models."
    )
    storage_secret_ref: WholeSecretRef | None = Field(
        None,
        description="Credentials for buckets and registries. Its keys become the workers' environment "
        "variables. Default: the pod's own identity.",
    )
    api_key_secret_ref: SecretRef | None = Field(
        None,
        description=f"The API keys of the tenant `{DEFAULT_TENANT}`, one a line. Default: no key is needed, "
        "unless `tenants` is set.",
    )
    tenants: list[TenantSpec] | None = Field(
        None,
        max_length=MAX_TENANTS,
        json_schema_extra=_UNIQUE_NAMES,
        description="Teams that share the service. If it is set, even to `[]`, every request needs a key.",
    )
    cache: ModelCacheSpec | None = Field(
        None, description="Keeps weights and compiled kernels. Default: each pod fetches its own."
    )
    kv_store: KVStoreSpec | None = Field(
        None,
        description="A tier of the prefix cache that all workers share, on Mooncake Store. Default: none.",
    )
    image: str | None = Field(
        None,
        pattern=r"^\S+$",
        max_length=512,
        description="The workers' image. Default: the chart's at creation, and from then on the one in use.",
    )
    engine: EngineOptions = Field(
        EngineOptions.model_validate({}), description="Engine options for both worker roles."
    )
    pod_template: Json = Field(
        {}, description="Merged into the pods of both worker roles. Their container is `worker`."
    )
    prefill: WorkerSpec = Field(
        WorkerSpec.model_validate({}),
        description="Workers that compute prompts. With `replicas: 0` the decode workers do.",
    )
    decode: WorkerSpec = Field(WorkerSpec.model_validate({}), description="Workers that generate the output.")
    router: RouterSpec = Field(
        RouterSpec.model_validate({}), description="The pods that speak the OpenAI API."
    )
    service: ServiceSpec = Field(ServiceSpec.model_validate({}), description="The Service that clients call.")
    autoscaling: AutoscalingSpec = Field(
        AutoscalingSpec.model_validate({}), description="Targets for the roles that have a range of replicas."
    )
    rollout: RolloutSpec = Field(RolloutSpec.model_validate({}), description="How pods start and stop.")

    @field_validator("tenants")
    @classmethod
    def _names_differ(cls, tenants: list[TenantSpec] | None) -> list[TenantSpec] | None:
        _refuse_twins("tenants", (tenant.name for tenant in tenants or ()))
        return tenants

    @property
    def requires_key(self) -> bool:
        """An empty list counts, so that removing the last tenant does not open the service."""
        return self.tenants is not None or self.api_key_secret_ref is not None

    @property
    def all_tenants(self) -> list[TenantSpec]:
        """With the default tenant, if `apiKeySecretRef` gives it keys."""
        tenants = {tenant.name: tenant for tenant in self.tenants or ()}
        if self.api_key_secret_ref:
            default = tenants.get(DEFAULT_TENANT) or TenantSpec.model_validate({"name": DEFAULT_TENANT})
            tenants[DEFAULT_TENANT] = default.model_copy(
                update={"api_key_secret_ref": self.api_key_secret_ref}
            )
        return [*tenants.values()]

    @property
    def served_name(self) -> str:
        return self.served_model_name or self.model

    @property
    def needs_prefill(self) -> bool:
        return self.engine_of("decode").disaggregate == "always"

    @property
    def scales_to_zero(self) -> bool:
        """Whether scaling may leave nothing that can answer, and start it again for a request."""
        needed = [self.decode, self.prefill] if self.needs_prefill else [self.decode]
        return all(role.upper_bound for role in needed) and not all(role.lower_bound for role in needed)

    def with_draft_model(self, locate: Callable[[str], str]) -> "Spec":
        """With its source as a worker will find it."""
        roles: Json = {}
        for role in WORKER_ROLES:
            if draft := self.engine_of(role).speculative_draft_model_path:
                workers = self.workers(role)
                engine = workers.engine.model_copy(update={"speculative_draft_model_path": locate(draft)})
                roles[role] = workers.model_copy(update={"engine": engine})
        return self.model_copy(update=roles)

    def workers(self, role: WorkerRole) -> WorkerSpec:
        return self.prefill if role == "prefill" else self.decode

    def replicas(self, role: PodRole) -> int:
        return self.router.replicas if role == "router" else self.workers(role).lower_bound

    def engine_of(self, role: WorkerRole) -> EngineOptions:
        return self.engine.overridden_by(self.workers(role).engine)
