"""The type of a validation rule, and builders for its CEL. In CEL, `self` is the spec."""

import json
from collections.abc import Callable
from dataclasses import dataclass

from baton_operator.api.names import WorkerRole
from baton_operator.api.spec import Spec
from baton_runtime.options import EngineOptions


@dataclass(frozen=True)
class ValidationRule:
    field: str  # under `spec`
    message: str
    cel: str
    holds: Callable[[Spec], bool]
    pods_only: bool = False


def has(path: str) -> str:
    parts = path.split(".")
    return "(" + " && ".join(f"has(self.{'.'.join(parts[: n + 1])})" for n in range(len(parts))) + ")"


def first(*paths: str, default: object) -> str:
    """The first of these fields that is set."""
    return "(" + "".join(f"{has(path)} ? self.{path} : " for path in paths) + f"{json.dumps(default)})"


def lower_bound(role: WorkerRole) -> str:
    return first(f"{role}.replicas", f"{role}.minReplicas", default=1)


def upper_bound(role: WorkerRole) -> str:
    return first(f"{role}.maxReplicas", f"{role}.replicas", default=1)


def effective(role: WorkerRole, option: str, unset: object = "") -> str:
    """`Spec.engine_of`. `unset` stands for None, and must have the option's type."""
    field = EngineOptions.model_fields[option]
    name, default = field.alias, field.default
    return first(f"{role}.engine.{name}", f"engine.{name}", default=unset if default is None else default)
