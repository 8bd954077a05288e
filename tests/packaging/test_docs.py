"""What the README and docs/ say that the source can confirm."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from baton_operator.api.resource import parse_section
from baton_operator.api.rules import check_spec
from baton_operator.api.spec import Spec
from scripts.generate import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = [
    pytest.param(sample, id=page.name)
    for page in PAGES
    for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)
    if "kind" not in (sample := yaml.safe_load(text))
]
# Each has a process of its own, because prometheus_client keeps a setting in a global.
EXPORTERS = {
    "reference/observability.md": """
from baton_runtime.router.metrics import RouterMetrics, WorkerRegistry
print(RouterMetrics(WorkerRegistry([], "secret")).render().decode())
""",
    "guides/troubleshooting.md": """
from prometheus_client import generate_latest
from baton_operator.controller.metrics import DECISIONS, REGISTRY, StatusCollector
REGISTRY.register(StatusCollector(list))
DECISIONS.labels("ScaledUp")
print(generate_latest(REGISTRY).decode())
""",
}


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings_that_exist(page: Path) -> None:
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_of_a_spec_is_valid(sample: dict) -> None:
    check_spec(parse_section(Spec, {"model": "a/b"} | sample.get("spec", sample), "spec"), in_pods=True)


@pytest.mark.parametrize("page", EXPORTERS)
def test_the_metrics_that_are_exported_are_those_that_are_listed(page: str) -> None:
    text = subprocess.check_output([sys.executable, "-c", EXPORTERS[page]], text=True)
    exported = set(re.findall(r"^# TYPE (baton_\w+)", text, re.MULTILINE))
    assert exported == set(re.findall(r"`(baton_\w+)`", (ROOT / "docs" / page).read_text()))
