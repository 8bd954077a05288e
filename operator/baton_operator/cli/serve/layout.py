"""The host layout: how many worker processes a spec gets on a machine, and on which devices. No I/O."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from pydantic.alias_generators import to_camel

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.sizes import devices, tp_size
from baton_operator.api.spec import Spec, SpecError
from baton_operator.cli.serve.machine import Machine
from baton_operator.manifests.commands import store_flags, worker_arguments
from baton_runtime.options import STORE_PASSWORD_ENV


class DeviceShare(NamedTuple):
    """One rank's part of a device."""

    number: int
    device: str
    share: float  # of the device's memory


Allocation = tuple[DeviceShare, ...]  # a worker's: one share for each of its ranks


class HostLayout:
    """A running worker cannot give memory or threads back, so the host is divided for the most workers."""

    def __init__(self, spec: Spec, model: str, machine: Machine, store_port: int = 0) -> None:
        if not spec.decode.upper_bound:
            raise SpecError("spec.decode.replicas is 0, so nothing would answer")
        self._model = model
        self._store_flags = {
            role: store_flags(spec, role, f"127.0.0.1:{store_port}") for role in WORKER_ROLES
        }
        self._tp = {r: tp_size(spec.engine_of(r), devices(spec.workers(r))) for r in WORKER_ROLES}
        self._ranks = {role: self._tp[role] * spec.engine_of(role).pp_size for role in WORKER_ROLES}
        self.gpus = {
            role: self._ranks[role] if machine.gpus and spec.workers(role).gpus != 0 else 0
            for role in WORKER_ROLES
        }
        # Even a role that may scale to zero starts with a worker, so that a bad model fails at once.
        self.initial = {
            role: min(spec.workers(role).upper_bound, max(1, spec.workers(role).lower_bound))
            for role in WORKER_ROLES
        }
        self.scales = any(
            spec.workers(role).lower_bound < spec.workers(role).upper_bound for role in WORKER_ROLES
        )

        # A second rank on a card adds no capacity, so scaling takes only cards that are free.
        budget = max(machine.gpus, sum(self.initial[role] * self.gpus[role] for role in WORKER_ROLES))
        if spec.autoscaling.max_gpus is not None:
            budget = min(budget, spec.autoscaling.max_gpus)
        self.spec = spec.model_copy(
            update={"autoscaling": spec.autoscaling.model_copy(update={"max_gpus": budget})}
        )
        if sum(self.initial[role] * self.gpus[role] for role in WORKER_ROLES) > budget:
            self.initial["prefill"] = max(spec.prefill.lower_bound, int(spec.needs_prefill))
        if (needed := sum(self.initial[role] * self.gpus[role] for role in WORKER_ROLES)) > budget:
            raise SpecError(
                f"spec.autoscaling.maxGpus is {budget}, but the fewest workers take {needed} GPUs"
            )

        on_gpus = sum(spec.workers(role).upper_bound * self.gpus[role] for role in WORKER_ROLES)
        on_cpu = sum(spec.workers(role).upper_bound * self._ranks[role] for role in WORKER_ROLES) - on_gpus
        self.limited_by_host = on_gpus > budget and budget != spec.autoscaling.max_gpus  # by the host's cards
        names = [f"cuda:{index % machine.gpus}" for index in range(min(on_gpus, budget))] + ["cpu"] * on_cpu
        sharers = Counter(names)
        self.device_shares = [
            DeviceShare(number, device, 1 / sharers[device]) for number, device in enumerate(names)
        ]
        self.threads = max(1, machine.cores // len(names))

    def allocate(self, role: WorkerRole, taken: Collection[Allocation]) -> Allocation | None:
        """On as many different cards as are free, since NCCL needs one for each rank."""
        used = {part for allocation in taken for part in allocation}
        free = [
            s for s in self.device_shares if (s.device != "cpu") == bool(self.gpus[role]) and s not in used
        ]
        if len(free) < self._ranks[role]:
            return None
        earlier = {
            part: sum(other.device == part.device for other in free[:at]) for at, part in enumerate(free)
        }
        return tuple(sorted(free, key=earlier.__getitem__)[: self._ranks[role]])

    def arguments(self, role: WorkerRole, allocation: Allocation) -> list[str]:
        return [
            *worker_arguments(self.spec, role, self._model, "local"),
            f"--tp-size={self._tp[role]}",
            f"--device={','.join(part.device for part in allocation)}",
            f"--device-share={min(part.share for part in allocation):g}",
            f"--host-share={len(allocation) / len(self.device_shares):g}",
            *self._store_flags[role],
        ]


def ignored_fields(spec: Spec, machine: Machine) -> list[str]:
    """The fields that are set and mean nothing here, some with what to use instead."""
    password = spec.router.response_store.password_secret_ref
    fields = {
        "spec.hfTokenSecretRef (set HF_TOKEN)": spec.hf_token_secret_ref,
        f"spec.router.responseStore.passwordSecretRef (set {STORE_PASSWORD_ENV})": password,
        "spec.cache (set HF_HOME)": spec.cache,
        "spec.kvStore.podTemplate": spec.kv_store and spec.kv_store.pod_template,
        "spec.image": spec.image,
        "spec.podTemplate": spec.pod_template,
        "spec.service (use --host and --port)": spec.service.type or spec.service.annotations,
        "spec.router.resources": spec.router.resources.requests or spec.router.resources.limits,
        "spec.rollout.canaryPercent": spec.rollout.canary_percent is not None,
        "spec.rollout.overrideHalt": spec.rollout.override_halt,
    }
    ignored = [name for name, value in fields.items() if value]
    for role in WORKER_ROLES:
        workers = spec.workers(role)
        if workers.gpus and not machine.gpus:
            ignored.append(f"spec.{role}.gpus (this host has no GPU, so the ranks run on the CPU)")
        if workers.nodes > 1:
            ignored.append(f"spec.{role}.nodes (the ranks of all run on this host)")
        if workers.resources.requests or workers.resources.limits:
            ignored.append(f"spec.{role}.resources")
        if workers.resource_claims:
            ignored.append(f"spec.{role}.resourceClaims")
        if workers.pod_template:
            ignored.append(f"spec.{role}.podTemplate")
    if "replicas" in spec.router.model_fields_set and spec.router.replicas != 1:
        ignored.append("spec.router.replicas (one router runs)")
    if spec.router.pod_template:
        ignored.append("spec.router.podTemplate")
    if "startup_timeout" in spec.rollout.model_fields_set and not spec.scales_to_zero:
        ignored.append("spec.rollout.startupTimeout")
    if "scheduling_timeout" in spec.rollout.model_fields_set:
        ignored.append("spec.rollout.schedulingTimeout")
    if spec.rollout.allow_downtime:
        ignored.append("spec.rollout.allowDowntime")
    if spec.autoscaling.max_gpus is not None and (
        not machine.gpus or spec.prefill.gpus == spec.decode.gpus == 0
    ):
        ignored.append("spec.autoscaling.maxGpus (no worker has a GPU)")
    if all(spec.workers(role).lower_bound == spec.workers(role).upper_bound for role in WORKER_ROLES):
        targets = sorted(spec.autoscaling.model_fields_set - {"max_gpus", "tpot"})
        ignored += [f"spec.autoscaling.{to_camel(name)} (no role has a range)" for name in targets]
    return ignored
