"""The NetworkPolicy and the disruption budgets."""

from datetime import UTC, datetime

import pytest

from baton_operator.manifests.guards import guards
from tests.operator.manifests.test_children import deployments, resource

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC)
LONG_AGO, LATELY = "2030-01-01T11:00:00Z", "2030-01-01T11:59:00Z"
LABELS = {role: child["spec"]["template"]["metadata"]["labels"] for role, child in deployments().items()}
STRANGER = LABELS["decode"] | {"serving.baton.dev/service": "other"}


def selected(selector: dict) -> set[str]:
    pods = LABELS | {"stranger": STRANGER}
    return {name for name, labels in pods.items() if selector["matchLabels"].items() <= labels.items()}


def test_only_the_services_own_pods_reach_its_workers_and_routers_are_left_open() -> None:
    [policy] = [child["spec"] for child in guards(resource()) if child["kind"] == "NetworkPolicy"]
    assert (selected(policy["podSelector"]), policy["policyTypes"]) == ({"prefill", "decode"}, ["Ingress"])
    [rule] = policy["ingress"]
    [peer] = rule["from"]
    assert (list(rule), list(peer)) == (["from"], ["podSelector"])
    assert selected(peer["podSelector"]) == {"prefill", "decode", "router"}


def budgets(*pods: dict) -> dict[str, int]:
    made = [child["spec"] for child in guards(resource(), pods, NOW) if "Budget" in child["kind"]]
    return {"+".join(selected(budget["selector"])): budget["maxUnavailable"] for budget in made}


def decode_pod(phase: str, created: str = LONG_AGO, ready: tuple = (), restarts: int = 0) -> dict:
    conditions = [{"type": "Ready", "status": ready[0], "lastTransitionTime": ready[1]}] if ready else []
    return {
        "metadata": {"name": "pod", "labels": LABELS["decode"], "creationTimestamp": created},
        "status": {
            "phase": phase,
            "conditions": conditions,
            "containerStatuses": [{"restartCount": restarts}],
        },
    }


@pytest.mark.parametrize(
    ("pod", "unavailable"),
    [
        pytest.param(decode_pod("Running", ready=("True", LONG_AGO), restarts=3), 1, id="ready"),
        pytest.param(decode_pod("Pending", created=LATELY), 1, id="waiting-for-a-node"),
        pytest.param(decode_pod("Running", ready=("False", LONG_AGO)), 1, id="loading"),
        pytest.param(decode_pod("Running", ready=("False", LATELY), restarts=1), 1, id="just-crashed"),
        pytest.param(decode_pod("Failed", ready=("False", LONG_AGO), restarts=1), 1, id="replaced"),
        pytest.param(decode_pod("Pending"), 2, id="unschedulable"),
        pytest.param(decode_pod("Running", ready=("False", LONG_AGO), restarts=9), 2, id="crash-loop"),
    ],
)
def test_a_budget_allows_one_eviction_beside_the_pods_that_cannot_start(pod: dict, unavailable: int) -> None:
    assert budgets(pod) == {"prefill": 1, "decode": unavailable, "router": 1}
