"""The condition `KVStoreReady`."""

from datetime import UTC, datetime

import pytest

from baton_operator.observe.failures import FailureReason
from baton_operator.observe.replicas import ObservedReplica
from baton_operator.observe.state import ObservedRouters, ObservedState
from baton_operator.plan.store_status import store_problem
from baton_runtime.load import RouterReport, TierLoad, WorkerLoad, WorkerReport

NAME, LONG_AGO = "chat-store-0", "2020-01-01T00:00:00Z"
READY = {"type": "Ready", "status": "True", "lastTransitionTime": LONG_AGO}
PENDING = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "Insufficient memory",
}


def problem(condition=None, available=True, refusal=None):
    pod = {"metadata": {"name": "pod"}, "spec": {}, "status": {"conditions": [condition]}}
    replicas = [ObservedReplica("pod", NAME, "store", [pod], False)] if condition else []
    observed = ObservedState(0, datetime.now(UTC), {}, {}, [], replicas, ObservedRouters({}), {}, 0)
    worker = WorkerReport(
        "decode-1", "", "decode", "", True, 1, 1, 1, WorkerLoad(store=TierLoad(available=available))
    )
    return store_problem(NAME, observed, [RouterReport("router", workers=[worker])], refusal)


@pytest.mark.parametrize(
    ("given", "reason", "detail"),
    [
        ({}, "Starting", "not ready"),
        ({"refusal": FailureReason("ApplyFailed", "exceeded quota")}, "ApplyFailed", "quota"),
        ({"condition": PENDING}, "Unschedulable", "memory"),
        ({"condition": READY, "available": False}, "KVStoreUnreachable", "decode-1"),
    ],
)
def test_it_says_why_the_store_does_not_work(given, reason, detail):
    found = problem(**given)
    assert (found.reason, detail in found.message) == (reason, True)


def test_a_ready_store_that_workers_reach_has_no_problem():
    assert problem(READY) is None
