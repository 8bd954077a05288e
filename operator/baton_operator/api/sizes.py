"""A replica's number of ranks, and the validation rules for its parallel sizes."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton_operator.api.cel import ValidationRule, effective, first, has, upper_bound
from baton_operator.api.names import WorkerRole
from baton_operator.api.spec import Spec, SpecError, WorkerSpec
from baton_runtime.options import EngineOptions


def devices(workers: WorkerSpec) -> int:
    """Of one replica. A pod without a GPU is one device."""
    return (workers.gpus or 1) * workers.nodes


def tp_size(engine: EngineOptions, devices: int) -> int:
    return engine.tp_size or max(1, devices // engine.pp_size)


class _ReplicaSizes(NamedTuple):
    gpus: int | None
    nodes: int
    tp: int
    engine: EngineOptions

    @classmethod
    def of(cls, spec: Spec, role: WorkerRole) -> "_ReplicaSizes":
        workers, engine = spec.workers(role), spec.engine_of(role)
        return cls(workers.gpus, workers.nodes, tp_size(engine, devices(workers)), engine)

    @property
    def ranks(self) -> int:
        return self.tp * self.engine.pp_size


def size_rules(role: WorkerRole) -> Iterator[ValidationRule]:
    """They pass a role that sets neither `gpus` nor `tpSize`, since its sizes depend on the chart."""
    gpus, nodes = first(f"{role}.gpus", default=-1), first(f"{role}.nodes", default=1)
    given, stages, attn_dp_size, ep, backend = (
        effective(role, option, unset=0)
        for option in ("tp_size", "pp_size", "attn_dp_size", "ep_size", "moe_a2a_backend")
    )
    share = f"({gpus} > 0 ? {gpus} : 1) * {nodes} / {stages}"
    # CEL has no variables, so a list of one element names the value. Kubernetes 1.29 refuses a loop over
    # the result of `map`, whose length it cannot estimate.
    with_tp = f"[{given} > 0 ? {given} : {share} > 0 ? {share} : 1].all(tp, "

    def rule(field: str, message: str, cel: str, holds: Callable[[_ReplicaSizes], bool]) -> ValidationRule:
        def check(spec: Spec) -> bool:
            sizes = _ReplicaSizes.of(spec, role)
            unknown = sizes.gpus is None and sizes.engine.tp_size is None
            return not spec.workers(role).upper_bound or unknown or holds(sizes)

        exempt = f"{upper_bound(role)} == 0 || (!{has(f'{role}.gpus')} && {given} == 0)"
        return ValidationRule(
            f"{role}.{field}", message, f"{exempt} || {with_tp}{cel})", check, pods_only=True
        )

    default = "which by default is gpus times nodes, divided by ppSize"
    yield rule(
        "gpus",
        "gpus times nodes must equal tpSize times ppSize, so that each rank has one GPU",
        f"{gpus} <= 0 || {gpus} * {nodes} == tp * {stages}",
        lambda s: not s.gpus or s.gpus * s.nodes == s.ranks,
    )
    yield rule(
        "nodes",
        "must divide tpSize times ppSize, so that each pod has as many ranks",
        f"tp * {stages} % {nodes} == 0",
        lambda s: s.ranks % s.nodes == 0,
    )
    yield rule(
        "engine.attnDpSize",
        f"must divide tpSize, {default}",
        f"tp % {attn_dp_size} == 0",
        lambda s: s.tp % s.engine.attn_dp_size == 0,
    )
    yield rule(
        "engine.epSize",
        f"must divide tpSize, {default}, and equal it unless moeA2aBackend is none",
        f"{ep} == 0 || ({backend} == 'none' ? tp % {ep} == 0 : tp == {ep})",
        lambda s: (
            s.engine.ep_size is None
            or (
                s.tp % s.engine.ep_size == 0
                if s.engine.moe_a2a_backend == "none"
                else s.tp == s.engine.ep_size
            )
        ),
    )
    yield rule(
        "engine.moeA2aBackend",
        "deepep needs GPUs; on CPUs use torch",
        f"{gpus} != 0 || {backend} != 'deepep'",
        lambda s: s.gpus != 0 or s.engine.moe_a2a_backend != "deepep",
    )


def check_sizes(spec: Spec, role: WorkerRole, source: str) -> None:
    """What the API server could not check. The role's `gpus` has been filled in, from `source`."""
    if failed := next((rule for rule in size_rules(role) if not rule.holds(spec)), None):
        sizes = _ReplicaSizes.of(spec, role)
        raise SpecError(
            f"spec.{failed.field}: {failed.message}; here gpus is {sizes.gpus} ({source}), "
            f"nodes {sizes.nodes}, tpSize {sizes.tp} and ppSize {sizes.engine.pp_size}"
        )
