"""Which worker processes a spec becomes on a machine, and on which devices. Pure."""

import itertools
from collections import Counter
from dataclasses import dataclass

from baton_operator.commands import worker_arguments
from baton_operator.local.machine import Machine
from baton_operator.names import WORKER_ROLES
from baton_operator.spec import Spec, SpecError


@dataclass(frozen=True)
class WorkerPlan:
    name: str
    arguments: list[str]
    threads: int


def plan_workers(spec: Spec, model: str, machine: Machine) -> list[WorkerPlan]:
    if not spec.decode.most:
        raise SpecError("spec.decode.replicas is 0, so nothing would answer")
    cards = itertools.cycle([f"cuda:{index}" for index in range(machine.gpus)] or ["cpu"])
    placed = [
        (role, index, "cpu" if spec.workers(role).gpus == 0 else next(cards))
        for role in WORKER_ROLES
        for index in range(spec.replicas(role))
    ]
    sharers = Counter(device for _, _, device in placed)

    plans = []
    for role, index, device in placed:
        arguments = worker_arguments(spec, role, model, "local")
        arguments += [f"--device={device}", f"--device-share={1 / sharers[device]:g}"]
        plans.append(WorkerPlan(f"{role}-{index}", arguments, max(1, machine.cores // len(placed))))
    return plans


def ignored_fields(spec: Spec, machine: Machine) -> list[str]:
    """The fields that are set and mean nothing here, some with what to use instead."""
    fields = {
        "spec.hfTokenSecretRef (set HF_TOKEN)": spec.hf_token_secret_ref,
        "spec.apiKeySecretRef (pass --api-key)": spec.api_key_secret_ref,
        "spec.cache (set HF_HOME)": spec.cache,
        "spec.image": spec.image,
        "spec.podTemplate": spec.pod_template,
    }
    ignored = [name for name, value in fields.items() if value]
    for role in WORKER_ROLES:
        workers = spec.workers(role)
        if workers.gpus and not machine.gpus:
            ignored.append(f"spec.{role}.gpus (this host has no GPU)")
        if workers.resources.requests or workers.resources.limits:
            ignored.append(f"spec.{role}.resources")
        if workers.pod_template:
            ignored.append(f"spec.{role}.podTemplate")
    if "replicas" in spec.router.model_fields_set and spec.router.replicas != 1:
        ignored.append("spec.router.replicas (one router runs)")
    if spec.router.pod_template:
        ignored.append("spec.router.podTemplate")
    if "startup_timeout" in spec.rollout.model_fields_set:
        ignored.append("spec.rollout.startupTimeout")
    return ignored
