"""The chart's Grafana dashboard asks only for what the routers and the operator export."""

import json
import re
from collections import defaultdict

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from baton_operator.api.names import POD_ROLES
from baton_operator.controller import metrics as operator
from baton_runtime.router.metrics import RouterMetrics
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources.memory_budget import MemoryBudget
from baton_runtime.router.workers.fleet import WorkerFleet
from scripts.generate import ROOT

DASHBOARD = json.loads((ROOT / "charts/baton/dashboards/baton.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
VARIABLES = [{"expr": v["query"]} for v in DASHBOARD["templating"]["list"] if v["type"] == "query"]
ADDED_TO_ROUTERS = {"namespace", "resource"}  # by the PodMonitor


@pytest.fixture(scope="module")
def exported() -> dict[str, set[str]]:
    """The labels of each series."""
    router = RouterMetrics(WorkerFleet([], "secret", 0, ()), MemoryBudget())
    router.ended(RequestStats(RequestContext("id"), "other"))
    operator.RECONCILES.labels("ok")
    operator.API_REQUESTS.labels("GET", "200")
    status = {role: {"desired": 1, "ready": 1} for role in POD_ROLES}
    status["conditions"] = [{"type": "Ready", "reason": "Ready", "status": "True"}]
    resources = CollectorRegistry()
    resources.register(
        operator.StatusCollector(lambda: [{"metadata": {"namespace": "a", "name": "b"}, "status": status}])
    )
    series = defaultdict(set)
    for text, added in (
        (router.render(), ADDED_TO_ROUTERS),
        (generate_latest(operator.REGISTRY) + generate_latest(resources), set()),
    ):
        for family in text_string_to_metric_families(text.decode()):
            for sample in family.samples:
                series[sample.name] |= sample.labels.keys() | added
    return dict(series)


@pytest.mark.parametrize("target", TARGETS + VARIABLES, ids=lambda target: target["expr"][:60])
def test_a_query_names_only_metrics_and_labels_that_exist(exported: dict, target: dict) -> None:
    query = target["expr"]
    names = re.findall(r"\bbaton_\w+", query)
    labels = {
        *re.findall(r'(\w+)="', query),
        *re.findall(r"\w+", " ".join(re.findall(r"by \(([^)]*)\)", query))),
        *re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", "")),
    }
    assert names
    for name in names:
        assert labels <= exported[name]
