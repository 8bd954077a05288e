"""From pods, Deployments and routers' reports to what `kubectl get` shows."""

from dataclasses import replace

import pytest

from baton_operator.api.names import REVISION_LABEL, ROLE_LABEL, SERVICE_LABEL
from baton_operator.api.resource import parse_section
from baton_operator.api.spec import Spec
from baton_operator.autoscaler import LoadHistory, ScalingLimit
from baton_operator.observe.failures import FailureReason
from baton_operator.observe.replicas import replicas_of
from baton_operator.observe.revisions import take_census
from baton_operator.plan.counts import last_counts, next_counts
from baton_operator.plan.rollout import Revision, RolloutPlan
from baton_operator.plan.status import StatusInputs, build_status
from baton_runtime.load import RouterReport, WorkerLoad, WorkerReport

BODY = {"metadata": {"name": "chat", "namespace": "apps", "generation": 3}}
ROLES = ("prefill", "decode", "router")
CRASH = FailureReason("Crashing", "")
TO_ZERO = {"prefill": {"replicas": 0}, "decode": {"minReplicas": 0, "maxReplicas": 2}}


def spec_of(**fields):
    return parse_section(Spec, {"model": "a/b", "router": {"replicas": 1}} | fields)


def seen(up=(1, 1, 1), desired=(1, 1, 1), served=True, **fields):
    spec = spec_of(**fields)
    revisions = [
        Revision(role, role, True, want, 0, want, n, n, served=served, needs_prefill=spec.needs_prefill)
        for role, n, want in zip(ROLES, up, desired, strict=True)
    ]
    return StatusInputs(spec, dict(zip(ROLES, desired, strict=True)), revisions)


def rolling(**changes):
    base = seen((1, 0, 1))
    old = Revision("old", "decode", False, 1, 0, 1, 1, 1, served=True)
    return replace(base, revisions=[*base.revisions, old], **changes)


def report(*pods, failure=None, model="f"):
    workers = [
        WorkerReport(pod, pod, pod.split("-")[1], model, True, 1, 1, 1, WorkerLoad(uptime=1), failure)
        for pod in pods
    ]
    return RouterReport("router", workers=workers, handoff_fault=failure)


TWO_MODELS = [report("a-decode"), report("a-prefill", model="g")]


@pytest.mark.parametrize(
    ("observation", "reason", "true"),
    [
        (seen(), "Ready", {"Ready"}),
        (seen((1, 0, 0)), "Starting", {"Progressing"}),
        (seen((1, 1, 0)), "Starting", {"Progressing"}),
        (seen((0, 1, 1)), "Scaling", {"Ready", "Progressing"}),
        (seen((0, 1, 1), engine={"disaggregate": "always"}), "Starting", {"Progressing"}),
        (seen((1, 0, 1), (1, 0, 1), decode={"replicas": 0}), "Stopped", set()),
        (replace(seen(), probed=False), "Starting", set()),
        (replace(seen(), reports=[report()]), "Starting", set()),
        (replace(seen(), probe_error="refused"), "ServiceUnreachable", set()),
        (replace(seen(), report_error="refused"), "RouterUnreachable", {"Ready", "Degraded"}),
        (
            replace(seen(), spec=None, apply_failure=FailureReason("InvalidSpec", "")),
            "InvalidSpec",
            {"Ready", "Degraded"},
        ),
        (replace(seen((1, 0, 0)), failures={"decode": CRASH}), "Crashing", {"Progressing", "Degraded"}),
        (replace(seen(), limit=ScalingLimit("AtMaxGpus", "")), "Ready", {"Ready", "ScalingLimited"}),
        (
            replace(seen(), reports=[report("a-decode", failure="cut")]),
            "HandoffFailed",
            {"Ready", "Degraded"},
        ),
        (
            replace(seen(), reports=[report("a-decode", failure="cut")], probe_error="503"),
            "HandoffFailed",
            {"Degraded"},
        ),
        (
            replace(seen((0, 0, 1), (0, 0, 1)), limit=ScalingLimit("AtMaxGpus", "")),
            "AtMaxGpus",
            {"ScalingLimited"},
        ),
        (seen((0, 0, 1), (0, 0, 1), **TO_ZERO), "ScaledToZero", {"Ready"}),
        (seen((0, 0, 1), (0, 1, 1), **TO_ZERO), "Waking", {"Ready", "Progressing"}),
        (seen((0, 0, 1), (0, 1, 1), served=False, **TO_ZERO), "Starting", {"Progressing"}),
        (
            replace(seen((0, 0, 1), (0, 1, 1), **TO_ZERO), failures={"decode": CRASH}),
            "Crashing",
            {"Progressing", "Degraded"},
        ),
        (replace(seen(), reports=TWO_MODELS), "ModelsDiffer", {"Ready", "Degraded"}),
        (rolling(reports=TWO_MODELS), "RollingOut", {"Ready", "Progressing"}),
        (rolling(failures={"old": CRASH}), "RollingOut", {"Ready", "Progressing"}),
        (
            rolling(failures={"decode": CRASH}, plan=RolloutPlan({}, halted=True)),
            "Crashing",
            {"Ready", "Degraded"},
        ),
        (rolling(plan=RolloutPlan({}, blocked="no room")), "RolloutBlocked", {"Ready", "Degraded"}),
    ],
)
def test_ready_means_that_a_request_would_be_answered(observation, reason, true):
    status = build_status(BODY, observation, "now")
    assert [c["observedGeneration"] for c in status["conditions"]] == [3] * 4
    assert (status["reason"], {c["type"] for c in status["conditions"] if c["status"] == "True"}) == (
        reason,
        true,
    )


def test_a_transition_time_moves_only_with_its_condition():
    body = BODY | {"status": build_status(BODY, seen((1, 0, 0)), "first")}
    assert build_status(body, seen((1, 0, 0)), "second") == body["status"]
    times = [c["lastTransitionTime"] for c in build_status(body, seen(), "second")["conditions"]]
    assert times == ["second", "second", "first", "first"]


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
        decode = take_census(
            deployments, ["chat-decode-b", "chat-router-b"], replicas_of(pods), by_pod
        ).revisions[0]
        assert (decode.ready, decode.serving, decode.served) == (1, serving, bool(serving))


def test_terminating_and_surplus_pods_still_hold_their_gpus():
    pods = [
        pod("decode", "b", "1"),
        pod("decode", "b", "2"),
        pod("decode", "b", "3", deletionTimestamp="soon"),
    ]
    pods.append(pod("decode", "deleted", deletionTimestamp="soon"))
    sliced = deployment("decode", "b", **{"nvidia.com/mig-1g.10gb": "2", "nvidia.com/rdma": "1"})
    own, orphaned = take_census([sliced], ["chat-decode-b"], replicas_of(pods), {}).revisions
    assert (own.gpus, own.ready, own.terminating, orphaned.terminating) == (2, 1, 2, 1)


@pytest.mark.parametrize(
    ("message", "cpu", "crowded"),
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
def test_a_pending_pod_asks_only_for_room_that_old_pods_could_give(message, cpu, crowded):
    deployments = [
        deployment("decode", "b", cpu=cpu, **{"nvidia.com/gpu": 1}),
        deployment("decode", "a", cpu="4"),
    ]
    pods = [pod("decode", "b", pending=message), pod("decode", "a")]
    new = take_census(deployments, ["chat-decode-b"], replicas_of(pods), {}).revisions[0]
    assert ("chat-decode-a" in new.blocked_by, new.failed) == (crowded, not crowded)


def test_a_full_quota_is_a_full_node():
    new, old = (deployment("decode", revision, **{"nvidia.com/gpu": 1}) for revision in "ba")
    message = "exceeded quota: gpus, requested: requests.nvidia.com/gpu=1, used: requests.nvidia.com/gpu=1"
    new["status"] = {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": message}]}
    counted = take_census([new, old], ["chat-decode-b"], replicas_of([pod("decode", "a")]), {}).revisions[0]
    assert ("chat-decode-a" in counted.blocked_by, counted.failed) == (True, 0)


def test_lost_counts_are_rebuilt_from_the_middle_of_a_rollout():
    revisions = [
        Revision("new", "decode", True, 2, scheduled=2, ready=1, serving=1),
        Revision("old", "decode", False, 2),
        Revision("prefill", "prefill", True, 4),
    ]
    assert last_counts({}, revisions) == {"prefill": 4, "decode": 3}


@pytest.mark.parametrize(("served", "decode", "reason"), [(False, 1, "ProvingRevision"), (True, 0, None)])
def test_a_revision_may_sleep_only_once_it_has_served(served, decode, reason):
    idle = seen((0, 0, 1), (0, 0, 1), served, **TO_ZERO)
    before = {"prefill": 0, "decode": 0}
    counts, change, _ = next_counts(
        idle.spec, before, idle.revisions, [report()], LoadHistory(), 0, complete=True, blocked=False
    )
    assert (counts["decode"], change and change[0]) == (decode, reason)
