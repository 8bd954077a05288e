"""The chart's values that apply to a resource's pods."""

from typing import Literal

from pydantic import Field

from baton_operator import __version__
from baton_operator.api.names import Json
from baton_operator.api.spec import Section


class ImageValues(Section):
    control: str = f"localhost/baton-control:{__version__}"
    runtime: str = f"localhost/baton-runtime:{__version__}"
    runtime_cpu: str = f"localhost/baton-runtime-cpu:{__version__}"
    pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    pull_secrets: list[str | dict[Literal["name"], str]] = []  # noqa: RUF012 (pydantic copies it)


class DefaultValues(Section):
    gpus: int = Field(default=1, ge=0, le=1024, strict=True)
    pod_template: Json = {}  # noqa: RUF012 (pydantic copies it)


class Values(Section):
    images: ImageValues = ImageValues()
    defaults: DefaultValues = DefaultValues()
