"""Revisions, as counted from pods, Deployments and routers' reports."""

import pytest
from msgspec.structs import replace

from baton_operator.api.names import REVISION_LABEL, ROLE_LABEL, SERVICE_LABEL
from baton_operator.observe.replicas import replicas_of
from baton_operator.observe.revisions import observe_revisions
from tests.support.observations import report


def deployment(role, revision, replicas=1, **limits):
    template = {"metadata": {}, "spec": {"containers": [{"resources": {"limits": limits}}]}}
    metadata = {"name": f"chat-{role}-{revision}", "labels": {ROLE_LABEL: role}}
    return {"metadata": metadata, "spec": {"replicas": replicas, "template": template}}


def pod(role, revision, suffix="1", pending=None, **metadata):
    labels = {SERVICE_LABEL: "chat", ROLE_LABEL: role, REVISION_LABEL: revision}
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": pending}
    return {
        "metadata": {"name": f"chat-{role}-{revision}-{suffix}", "labels": labels, **metadata},
        "spec": {"nodeName": None if pending else "node", "containers": []},
        "status": {"conditions": [unplaced if pending else {"type": "Ready", "status": "True"}]},
    }


def test_a_worker_serves_once_every_ready_router_has_it():
    deployments = [deployment("decode", "b"), deployment("router", "b", 2)]
    pods = [pod("decode", "b"), pod("router", "b", "1"), pod("router", "b", "2")]
    has, lacks = report("chat-decode-b-1"), report()
    for reports, serving in [([has, has], 1), ([has, lacks], 0), ([has], 0)]:
        by_pod = {f"chat-router-b-{index + 1}": each for index, each in enumerate(reports)}
        decode = observe_revisions(
            deployments, ["chat-decode-b", "chat-router-b"], replicas_of(pods), by_pod
        ).revisions[0]
        assert (decode.status.ready, decode.status.serving, decode.status.has_served) == (
            1,
            serving,
            bool(serving),
        )


def test_terminating_and_surplus_pods_still_hold_their_gpus():
    pods = [
        pod("decode", "b", "1"),
        pod("decode", "b", "2"),
        pod("decode", "b", "3", deletionTimestamp="soon"),
    ]
    pods.append(pod("decode", "deleted", deletionTimestamp="soon"))
    sliced = deployment("decode", "b", **{"nvidia.com/mig-1g.10gb": "2", "nvidia.com/rdma": "1"})
    own, orphaned = observe_revisions([sliced], ["chat-decode-b"], replicas_of(pods), {}).revisions
    assert (own.template.gpus, own.status.ready, own.status.terminating, orphaned.status.terminating) == (
        2,
        1,
        2,
        1,
    )


@pytest.mark.parametrize(
    ("message", "cpu", "blocked"),
    [
        (
            "0/3 nodes are available: 1 node(s) had untolerated taint, 2 Insufficient cpu. preemption: no",
            "6",
            True,
        ),
        ("0/1 nodes are available: 1 Too many pods.", "4", True),
        ("0/1 nodes are available: 1 Insufficient cpu.", "4000", False),
        ("0/1 nodes are available: 1 Insufficient nvidia.com/gpu.", "4", False),
        ("0/1 nodes are available: 1 node(s) didn't match Pod's node affinity/selector.", "4", False),
    ],
)
def test_a_pending_pod_asks_only_for_capacity_that_old_pods_could_give(message, cpu, blocked):
    deployments = [
        deployment("decode", "b", cpu=cpu, **{"nvidia.com/gpu": 1}),
        deployment("decode", "a", cpu="4"),
    ]
    pods = [pod("decode", "b", pending=message), pod("decode", "a")]
    new = observe_revisions(deployments, ["chat-decode-b"], replicas_of(pods), {}).revisions[0]
    assert ("chat-decode-a" in new.scheduling.blocked_by, new.status.failed) == (blocked, not blocked)


def test_a_full_quota_is_a_full_node():
    new, old = (deployment("decode", revision, **{"nvidia.com/gpu": 1}) for revision in "ba")
    message = "exceeded quota: gpus, requested: requests.nvidia.com/gpu=1, used: requests.nvidia.com/gpu=1"
    new["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": message}]}
    counted = observe_revisions(
        [new, old], ["chat-decode-b"], replicas_of([pod("decode", "a")]), {}
    ).revisions[0]
    assert ("chat-decode-a" in counted.scheduling.blocked_by, counted.status.failed) == (True, 0)


@pytest.mark.parametrize(("revisions", "serving"), [("b", 1), ("ba", 0)])
def test_only_a_rollout_waits_for_a_workers_adapters(revisions, serving):
    deployments = [*(deployment("decode", revision) for revision in revisions), deployment("router", "b")]
    seen = report("chat-decode-b-1")
    seen.workers[0] = replace(seen.workers[0], adapters_loading=1)
    replicas, current = (
        replicas_of([pod("decode", "b"), pod("router", "b")]),
        ["chat-decode-b", "chat-router-b"],
    )
    found = observe_revisions(deployments, current, replicas, {"chat-router-b-1": seen})
    assert found.revisions[0].status.serving == serving
