from dataclasses import replace

import pytest

from baton_operator.faults import Fault, pod_fault
from baton_operator.names import REVISION_LABEL, ROLE_LABEL
from baton_operator.resource import parse_section
from baton_operator.spec import Spec
from baton_operator.status import Observation, build_status

BODY = {"metadata": {"name": "chat", "namespace": "apps", "generation": 3}}
CRASHED = {"lastState": {"terminated": {"exitCode": 1, "message": "Traceback\nKeyError: 1\n"}}}


def deployment(role: str, up: int, revision: str = "new") -> dict:
    return {
        "metadata": {"name": f"{role}-{revision}", "labels": {ROLE_LABEL: role, REVISION_LABEL: revision}},
        "spec": {"replicas": 1},
        "status": {"readyReplicas": up, "availableReplicas": up},
    }


def pod(container: dict, revision: str = "new") -> dict:
    return {
        "metadata": {"name": "p", "labels": {REVISION_LABEL: revision}},
        "status": {"containerStatuses": [{"name": "worker", **container}]},
    }


def seen(up: tuple[int, int, int] = (1, 1, 1), **spec: object) -> Observation:
    found = [deployment(role, count) for role, count in zip(("prefill", "decode", "router"), up, strict=True)]
    current = frozenset(d["metadata"]["name"] for d in found)
    return Observation(parse_section(Spec, {"model": "a/b"} | spec), found, current=current)


def summary(observation: Observation) -> tuple[str, set[str]]:
    status = build_status(BODY, observation, "now")
    assert [c["observedGeneration"] for c in status["conditions"]] == [3] * 4
    return status["reason"], {c["type"] for c in status["conditions"] if c["status"] == "True"}


@pytest.mark.parametrize(
    ("observation", "reason", "true"),
    [
        (seen(), "Ready", {"Ready"}),
        (seen((1, 0, 0)), "Starting", {"Progressing"}),
        (seen((1, 1, 0)), "Starting", {"Progressing"}),
        (seen((0, 1, 1)), "Scaling", {"Ready", "Progressing"}),
        (seen((0, 1, 1), engine={"disaggregate": "always"}), "Starting", {"Progressing"}),
        (seen(decode={"replicas": 0}), "Stopped", set()),
        (replace(seen(), unanswered="refused"), "ServiceUnreachable", set()),
        (replace(seen(), spec=None, fault=Fault("InvalidSpec", "")), "InvalidSpec", {"Ready", "Degraded"}),
        (replace(seen((1, 0, 0)), pods=[pod(CRASHED)]), "Crashing", {"Progressing", "Degraded"}),
    ],
)
def test_ready_means_that_a_request_would_be_answered(
    observation: Observation, reason: str, true: set
) -> None:
    assert summary(observation) == (reason, true)


def test_an_old_revision_keeps_it_ready_and_only_the_new_ones_faults_count() -> None:
    rolling = seen((1, 0, 1))
    rolling = replace(rolling, deployments=[*rolling.deployments, deployment("decode", 1, "old")])
    assert summary(replace(rolling, pods=[pod(CRASHED, "old")])) == ("RollingOut", {"Ready", "Progressing"})
    assert summary(replace(rolling, pods=[pod(CRASHED)])) == (
        "Crashing",
        {"Ready", "Progressing", "Degraded"},
    )


def test_a_transition_time_moves_only_with_its_condition() -> None:
    body = BODY | {"status": build_status(BODY, seen((1, 0, 0)), "first")}
    assert build_status(body, seen((1, 0, 0)), "second") == body["status"]
    times = {c["type"]: c["lastTransitionTime"] for c in build_status(body, seen(), "second")["conditions"]}
    assert times == {
        "Ready": "second",
        "Progressing": "second",
        "Degraded": "first",
        "ScalingLimited": "first",
    }


@pytest.mark.parametrize(
    ("container", "fault"),
    [
        (CRASHED, Fault("Crashing", "pod p: worker exited with status 1: KeyError: 1")),
        (CRASHED | {"ready": True}, None),
        ({"state": {"waiting": {"reason": "ContainerCreating"}}}, None),
        ({"state": {"terminated": {"exitCode": 0}}}, None),
        (
            {"state": {"waiting": {"reason": "ImagePullBackOff", "message": "denied"}}},
            Fault("ImagePullFailed", "pod p: denied"),
        ),
        (
            {"state": {"terminated": {"exitCode": 78, "message": "INFO a\nerror: it is gated\nbye\n"}}},
            Fault("Misconfigured", "pod p: it is gated"),
        ),
    ],
)
def test_a_containers_state_names_its_fault(container: dict, fault: Fault | None) -> None:
    assert pod_fault(pod(container)) == fault
