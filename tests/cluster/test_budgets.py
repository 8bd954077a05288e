"""What Kubernetes makes of a disruption budget."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from baton_operator.api.resource import Resource
from baton_operator.api.spec import Spec
from baton_operator.manifests.pdb import disruption_budgets
from tests.cluster.driver import NAMESPACE, SERVICE_LABEL, Cluster, Refused, eventually

pytestmark = pytest.mark.cluster

NAME = "budgeted"


def sleeper(cluster: Cluster, revision: str, **placement: dict) -> dict:
    labels = {SERVICE_LABEL: NAME, "serving.baton.dev/role": "decode", "serving.baton.dev/revision": revision}
    container = {
        "name": "worker",
        "image": cluster.control_image,
        "command": ["sleep", "600"],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    pod = {
        "containers": [container],
        "terminationGracePeriodSeconds": 0,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        **placement,
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": f"{NAME}-{revision}", "labels": labels},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        },
    }


def test_a_pod_that_cannot_start_delays_an_eviction_but_not_for_ever(installed: Cluster) -> None:
    resource = Resource(NAME, NAMESPACE, Spec.model_validate({"model": "a/b"}))

    def apply(*objects: dict) -> None:
        installed.apply({"apiVersion": "v1", "kind": "List", "items": objects})

    def evictable(expected: bool) -> None:
        [pod] = [p["metadata"]["name"] for p in installed.children("pods", NAME) if "nodeName" in p["spec"]]
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod}/eviction?dryRun=All"
        budget = installed.get(f"pdb/{NAME}-decode")
        # Until then the API server would make kubectl wait and try again.
        assert budget["status"].get("observedGeneration") == budget["metadata"]["generation"]
        try:
            installed.kubectl("create", f"--raw={path}", "--filename=-", stdin=json.dumps(eviction))
        except Refused as refusal:
            assert not expected and "disruption budget" in str(refusal)
        else:
            assert expected

    try:
        apply(sleeper(installed, "old"), *disruption_budgets(resource))
        installed.kubectl("wait", "--for=condition=Available", f"deployment/{NAME}-old", "--timeout=2m")
        eventually(lambda: evictable(True))
        apply(sleeper(installed, "new", nodeSelector={"example.com/pool": "none"}))
        eventually(lambda: evictable(False))
        apply(
            *disruption_budgets(
                resource, installed.children("pods", NAME), datetime.now(UTC) + timedelta(minutes=11)
            )
        )
        eventually(lambda: evictable(True))
    finally:
        installed.kubectl("delete", "deployments,pdb,networkpolicies", f"--selector={SERVICE_LABEL}={NAME}")
