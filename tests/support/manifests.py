"""A resource named `chat` from spec fields, and the parts of the workloads that it renders to."""

import os
import re
from typing import Any
from unittest import mock

from baton_operator.api.resource import Resource, parse_section
from baton_operator.api.spec import Spec
from baton_operator.api.values import Values
from baton_operator.manifests import children
from baton_operator.manifests.worker import worker_images
from baton_operator.observe.workloads import template_of
from baton_runtime.__main__ import build_parser


def resource(**spec: Any) -> Resource:
    return Resource("chat", "apps", parse_section(Spec, {"model": "a/b"} | spec, "spec"))


def deployments(values: dict | None = None, **spec: Any) -> dict:
    chart, subject = parse_section(Values, values or {}), resource(**spec)
    return children.workloads(subject, chart, worker_images(subject.spec, chart, {}))


def pod(role: str = "decode", values: dict | None = None, **spec: Any) -> dict:
    return template_of(deployments(values, **spec)[role])["spec"]


def container(role: str = "decode", values: dict | None = None, **spec: Any) -> dict:
    return pod(role, values, **spec)["containers"][0]


def env(of: dict) -> dict:
    return {variable["name"]: variable for variable in of["env"]}


def flags(of: dict, labels: dict | None = None) -> Any:
    """What the process parses, after the kubelet's expansion."""
    variables = {name: "10.0.0.7" if name == "BATON_POD_IP" else "expanded" for name in env(of)}
    for key, value in (labels or {}).items():
        source = {"fieldRef": {"fieldPath": f"metadata.labels['{key}']"}}
        variables |= {name: value for name, entry in env(of).items() if entry.get("valueFrom") == source}
    expand = re.compile(r"\$\$|\$\((\w+)\)")
    words = [expand.sub(lambda m: variables.get(m[1], m[0]) if m[1] else "$", word) for word in of["args"]]
    with mock.patch.dict(os.environ, {e["name"]: e["value"] for e in of["env"] if "value" in e}):
        return build_parser().parse_args(words)


def pod_labels(role: str) -> dict:
    return template_of(deployments()[role])["metadata"]["labels"]


def selected(selector: dict) -> set[str]:
    """The roles whose pods it selects, and "stranger" if it selects those of another resource."""
    pods = {role: pod_labels(role) for role in ("prefill", "decode", "router")}
    pods["stranger"] = pods["decode"] | {"serving.baton.dev/service": "other"}
    return {name for name, labels in pods.items() if selector["matchLabels"].items() <= labels.items()}
