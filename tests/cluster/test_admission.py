"""What the API server takes and refuses at `kubectl apply`."""

import json
from pathlib import Path

import pytest
import yaml

from baton_operator.cli.main import main
from baton_operator.observe.workloads import WORKLOAD_KINDS, template_of
from tests.cluster.driver import ROOT, Cluster, Refused, inference_service
from tests.support.specs import ACCEPTED, REFUSED

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize(("spec", "named"), REFUSED)
def test_a_bad_spec_is_refused_by_its_field(installed: Cluster, spec: dict, named: str) -> None:
    with pytest.raises(Refused) as refusal:
        installed.apply(inference_service("chat", **spec), "--dry-run=server")
    assert named in str(refusal.value)


@pytest.mark.parametrize("spec", ACCEPTED)
def test_a_good_spec_is_stored_with_no_defaults_added(installed: Cluster, spec: dict) -> None:
    document = json.dumps(inference_service("c" * 40, **spec))
    stored = installed.kubectl("create", "--filename=-", "--dry-run=server", "--output=json", stdin=document)
    assert json.loads(stored)["spec"] == spec


@pytest.mark.parametrize("name", ["c" * 41, "llama-3.1", "8b"])
def test_a_name_that_its_children_cannot_bear_is_refused(installed: Cluster, name: str) -> None:
    with pytest.raises(Refused, match=r"metadata\.name must be at most 40"):
        installed.apply(inference_service(name, model="a/b"), "--dry-run=server")


@pytest.mark.parametrize("example", sorted(path.name for path in (ROOT / "examples").glob("*.yaml")))
def test_an_example_and_its_pods_pass_the_restricted_profile(
    installed: Cluster, example: str, capsys: pytest.CaptureFixture[str]
) -> None:
    path = str(ROOT / "examples" / example)
    # The cluster has no Gateway API.
    written = [d for d in yaml.safe_load_all(Path(path).read_text()) if d["kind"] != "HTTPRoute"]
    assert "InferenceService" in [document["kind"] for document in written]

    assert main(["render", path]) == 0
    children = list(yaml.safe_load_all(capsys.readouterr().out))
    templates = [template_of(child) for child in children if child["kind"] in WORKLOAD_KINDS]
    assert len(templates) == 3
    # The profile is enforced on pods only, not on the Deployments that would make them.
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": t["spec"]}
        for t in templates
    ]
    everything = {"apiVersion": "v1", "kind": "List", "items": written + children + pods}
    installed.apply(everything, "--dry-run=server")
