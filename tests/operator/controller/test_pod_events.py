"""Failure reasons that only a pod's Events give."""

import asyncio

import pytest

from baton_operator.controller.kube import KubeError
from baton_operator.controller.pod_events import ASK_SECONDS, PodEventReader
from baton_operator.observe.failures import pod_failure

MOUNT = 'MountVolume.SetUp failed for volume "secret" : '


def pod(name="p", state=None):
    container = {"name": "worker", "state": state or {"waiting": {"reason": "ContainerCreating"}}}
    return {"metadata": {"name": name}, "status": {"containerStatuses": [container]}}


class Kubelet:
    def __init__(self, *events):
        self.events, self.asked, self.now = [*events], [], 0
        self.reader = PodEventReader(self.events_of)

    async def events_of(self, pod):
        self.asked.append(pod["metadata"]["name"])
        if self.events is None:
            raise KubeError(403, "forbidden")
        return [{"reason": reason, "message": message} for reason, message in self.events]

    def reasons(self, *pods):
        """Of a reconcile that comes a while after the last."""
        self.now += ASK_SECONDS
        events = asyncio.run(self.reader.read(pods, self.now))
        failures = [pod_failure(pod, events.get(pod["metadata"]["name"])) for pod in pods]
        return [failure and failure.reason for failure in failures]


@pytest.mark.parametrize(
    ("event", "reason"),
    [
        (("FailedMount", MOUNT + 'secret "a" not found'), "MissingSecret"),
        (("FailedMount", MOUNT + "references non-existent secret key: a"), "MissingSecret"),
        (("FailedMount", MOUNT + 'configmap "secret" not found'), "MountFailed"),
        (("FailedAttachVolume", 'Multi-Attach error for volume "a"'), "MountFailed"),
        (("FailedCreatePodSandBox", "no IP addresses available"), "ContainerFailed"),
        (("Scheduled", "assigned"), None),
    ],
)
def test_a_pod_that_goes_on_waiting_is_explained_by_its_events(event, reason):
    kubelet = Kubelet(event)
    assert (kubelet.reasons(pod()), kubelet.asked) == ([None], [])
    assert kubelet.reasons(pod()) == [reason]
    assert kubelet.reasons(pod(state={"running": {}})) == [None]


def test_a_long_pull_ends_the_failure_and_the_asking():
    kubelet = Kubelet(("FailedMount", "timed out"))
    assert [kubelet.reasons(pod()) for _ in range(2)] == [[None], ["MountFailed"]]
    kubelet.events.append(("Pulling", "an image"))
    assert [kubelet.reasons(pod()) for _ in range(3)] == [[None]] * 3
    assert len(kubelet.asked) == 2


def test_pods_are_asked_about_in_turn_and_a_refusal_fails_no_reconcile():
    kubelet = Kubelet()
    kubelet.events = None
    assert [kubelet.reasons(pod("a"), pod("b")) for _ in range(4)] == [[None, None]] * 4
    assert kubelet.asked == ["a", "b", "a"]
