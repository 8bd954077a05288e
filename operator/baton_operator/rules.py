"""Rules across fields. Each is in CEL for the API server, and in Python for files that never reach one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from pydantic.alias_generators import to_camel

from baton_operator.names import MAX_NAME_LENGTH, NAME_PATTERN, WORKER_ROLES, WorkerRole
from baton_operator.spec import Spec, SpecError
from baton_runtime.options import FINGERPRINT_OPTIONS, TRANSPORT_OPTIONS, EngineOptions


@dataclass(frozen=True)
class Rule:
    field: str  # under `spec`
    message: str
    cel: str  # `self` is the spec
    holds: Callable[[Spec], bool]
    pods_only: bool = False


NAME_CEL = f"self.metadata.name.size() <= {MAX_NAME_LENGTH} && self.metadata.name.matches('{NAME_PATTERN}')"
NAME_MESSAGE = (
    f"metadata.name must be at most {MAX_NAME_LENGTH} lower-case letters, digits and dashes, "
    "start with a letter and not end with a dash"
)

_CLAIM_PATTERN = "^pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/.*)?$"
_NO_PREFILL = "(has(self.prefill) && has(self.prefill.replicas) && self.prefill.replicas == 0)"


def _effective(role: WorkerRole, option: str) -> str:
    """`Spec.engine_of` in CEL, for an option that holds text."""
    name, default = to_camel(option), json.dumps(EngineOptions.model_fields[option].default or "")
    return (
        f"(has(self.{role}) && has(self.{role}.engine) && has(self.{role}.engine.{name})"
        f" ? self.{role}.engine.{name}"
        f" : has(self.engine) && has(self.engine.{name}) ? self.engine.{name} : {default})"
    )


def _same_in_both_roles(option: str) -> Rule:
    name = to_camel(option)
    return Rule(
        f"decode.engine.{name}",
        f"prefill and decode must have the same {name}; set it once, in spec.engine",
        f"{_NO_PREFILL} || {_effective('prefill', option)} == {_effective('decode', option)}",
        lambda spec: (
            not spec.prefill.most
            or getattr(spec.engine_of("prefill"), option) == getattr(spec.engine_of("decode"), option)
        ),
    )


RULES = (
    Rule(
        "model",
        "must be a Hugging Face id, pvc://claim/path or /path",
        f"!self.model.contains('://') || self.model.matches('{_CLAIM_PATTERN}')",
        lambda spec: "://" not in spec.model or bool(re.fullmatch(_CLAIM_PATTERN, spec.model)),
    ),
    *map(_same_in_both_roles, FINGERPRINT_OPTIONS + TRANSPORT_OPTIONS),
    Rule(
        "prefill.replicas",
        "disaggregate: always needs at least one prefill replica",
        f"!{_NO_PREFILL} || {_effective('decode', 'disaggregate')} != 'always'",
        lambda spec: bool(spec.prefill.most) or not spec.needs_prefill,
    ),
    Rule(
        "engine.transferBackend",
        "transferBackend: local cannot reach another pod; use auto or mooncake",
        f"{_NO_PREFILL} || {_effective('decode', 'transfer_backend')} != 'local'",
        lambda spec: (
            not spec.prefill.most
            or all(spec.engine_of(role).transfer_backend != "local" for role in WORKER_ROLES)
        ),
        pods_only=True,
    ),
)


def check_spec(spec: Spec, *, in_pods: bool) -> None:
    broken = [rule for rule in RULES if (in_pods or not rule.pods_only) and not rule.holds(spec)]
    if broken:
        raise SpecError("; ".join(f"spec.{rule.field}: {rule.message}" for rule in broken))


def check_name(name: str) -> None:
    if len(name) > MAX_NAME_LENGTH or not re.fullmatch(NAME_PATTERN, name):
        raise SpecError(f"{NAME_MESSAGE}, not {name!r}")
