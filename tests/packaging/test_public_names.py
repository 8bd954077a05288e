"""`public_names.txt` only grows: a released name stays, as docs/reference/compatibility.md promises.

Names are read from the running code where that is cheap. Reasons and codes are looked for in the source.
"""

import ast
import json
import logging
import re
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import get_args

import pytest
import yaml
from prometheus_client.metrics import MetricWrapperBase
from prometheus_client.parser import text_string_to_metric_families

from baton_operator.api import names
from baton_operator.api.crd import NOT_A_FIELD
from baton_operator.controller import metrics as operator_metrics
from baton_runtime.api.openai.endpoints import ENDPOINTS, STORED_RESPONSE_ROUTES
from baton_runtime.load import TierLoad
from baton_runtime.router.workers.transfer_health import HandoffState
from tests.support.paths import ROOT
from tests.support.processes.revisions import OLD, worker_of
from tests.support.processes.router import Service

LISTED = Path(__file__).with_name("public_names.txt").read_text().splitlines()
INTERNAL_WORKER_FIELDS = {"uptime", "prompt_times"}
FIXED_LABELS = ("cause", "outcome", "part", "reason", "role", "stage", "tier")  # Baton chooses their values


def listed(*kinds):
    return {line for line in LISTED if line.split()[0] in kinds}


def assert_listed(present, *kinds):
    present = set(present)
    assert not listed(*kinds) - present, "users rely on these, so keep them working"
    assert not present - listed(*kinds), "add these to public_names.txt, once their names are final"


def fields(schema, path):
    if schema.get("description", "").startswith(NOT_A_FIELD):
        return
    yield f"field {path}: {schema.get('type', 'any')}"
    yield from (f"field {path} = {value}" for value in schema.get("enum", ()))
    if re.fullmatch(r"spec\.(prefill|decode)\.engine", path):  # one model makes these and spec.engine
        return
    for name, child in schema.get("properties", {}).items():
        yield from fields(child, f"{path}.{name}")
    if "items" in schema:
        yield from fields(schema["items"], f"{path}[]")


def test_the_resource_keeps_its_versions_and_fields():
    present = []
    for version in yaml.safe_load((ROOT / "crds/inferenceservices.yaml").read_text())["spec"]["versions"]:
        present.append(f"version {version['name']}")
        for part in "spec", "status":
            present += fields(version["schema"]["openAPIV3Schema"]["properties"][part], part)
    assert_listed(present, "version", "field")


def values(tree, path=""):
    for name, child in tree.items():
        yield f"value {path}{name}"
        if isinstance(child, dict) and not name.lower().endswith(("resources", "securitycontext")):
            yield from values(child, f"{path}{name}.")


def test_the_chart_keeps_its_values():
    assert_listed(values(yaml.safe_load((ROOT / "charts/baton/values.yaml").read_text())), "value")


def test_objects_keep_the_labels_and_annotations_that_clusters_have_stored():
    keys = [value for value in vars(names).values() if isinstance(value, str) and value != names.API_VERSION]
    assert_listed((f"metadata {key}" for key in keys if key.startswith(f"{names.GROUP}/")), "metadata")


def help_of(*command):
    return subprocess.check_output([sys.executable, "-m", "baton_operator", *command, "--help"], text=True)


@pytest.mark.slow
def test_the_commands_keep_their_flags():
    present = [
        f"flag {command} {flag}"
        for command in re.search(r"\{(.*)\}", help_of())[1].split(",")
        for flag in re.findall(r"^  (--[\w-]+)", help_of(command), re.MULTILINE)
    ]
    assert_listed(present, "flag")


def test_the_api_keeps_its_routes():
    stored = (path for _, path, _ in STORED_RESPONSE_ROUTES.values())
    assert_listed((f"route {path}" for path in (*ENDPOINTS, *stored)), "route")


def metric_names(families):
    for family in families:
        if family.name.startswith(("baton_", "vllm:")):
            yield f"metric {(name := family.name + '_total' * (family.type == 'counter'))}"
            for sample in family.samples:
                for label in sample.labels.keys() - {"le"}:
                    yield f"label {name} {label}"
                    if label in FIXED_LABELS and sample.labels[label]:
                        yield f"label {name} {label}={sample.labels[label]}"


def operator_metric_names():
    counts = {role: {"desired": 1, "ready": 1} for role in names.POD_ROLES}
    status = {"conditions": [{"type": "", "reason": "", "status": "True"}], **counts}
    resource = {"metadata": {"namespace": "", "name": ""}, "status": status}
    yield from metric_names(operator_metrics.StatusCollector(lambda: [resource]).collect())
    for metric in vars(operator_metrics).values():
        if isinstance(metric, MetricWrapperBase):  # it has samples only once the operator has run
            (line,) = metric_names(metric.describe())
            yield line
            yield from (f"label {line.split()[1]} {label}" for label in metric._labelnames)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_metrics_the_request_log_and_the_list_of_workers_keep_their_names(tmp_path, caplog):
    caplog.set_level(logging.INFO, "baton_runtime.requests")

    async def refuse(job):
        job.fail("overloaded")

    service, worker = Service(tmp_path), worker_of(OLD)
    load = worker.load
    load.draft_tokens = load.expert_imbalance = load.adapter_loads = 1  # or their metrics have no samples
    load.host = load.store = TierLoad()
    try:
        await service.start(worker)
        await service.text()
        worker.script = refuse
        assert (await service.post()).status_code == 429
        entry, scrape = await service.listed(worker), (await service.http.get("/metrics")).text
    finally:
        await service.close()
    line, _ = [record.message for record in caplog.records if record.name == "baton_runtime.requests"]
    present = [
        *metric_names(text_string_to_metric_families(scrape)),
        *operator_metric_names(),
        *(f"log {field}" for field in json.loads(line)),
        *(f"workers {field}" for field in entry.keys() - INTERNAL_WORKER_FIELDS),
        *(f"workers handoff={value}" for value in get_args(HandoffState)),
    ]
    assert_listed(present, "metric", "label", "log", "workers")


@cache
def strings_in(folder):
    trees = (ast.parse(file.read_text()) for file in (ROOT / folder).rglob("*.py"))
    return {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}


@pytest.mark.parametrize(
    ("kind", "folder"),
    [
        ("status", "operator"),
        ("event", "operator"),
        ("error", "runtime"),
        ("router-outcome", "runtime/baton_runtime/router"),
        ("operator-outcome", "operator/baton_operator/controller"),
    ],
)
def test_the_source_keeps_its_reasons_and_codes(kind, folder):
    lost = {line.split()[1] for line in listed(kind)} - strings_in(folder)
    assert not lost, "users rely on these, so keep them working"


def test_every_reason_and_error_code_in_the_docs_tables_is_listed():
    def find(pattern, texts):
        return re.findall(pattern, "\n".join(texts), re.MULTILINE)

    pages = [page.read_text() for page in (ROOT / "docs").rglob("*.md")]
    tables = find(r"^\| (?:REASON|Reason|Condition|Event) \|.*\n((?:\|.*\n)+)", pages)
    reasons = set(find(r"`([A-Z]\w+)`", find(r"^\| (.*?) \|", tables))) & strings_in("operator")
    errors = set(find(r"`(\w+)`", find(r"^\| [45]\d\d[^|]* \| (.*?) \|", pages))) & strings_in("runtime")
    assert reasons and errors
    assert reasons | errors <= {line.split()[1] for line in listed("status", "event", "error")}
