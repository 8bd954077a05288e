"""Which changes of a spec make a new revision."""

import pytest

from baton_operator.api.names import INPUTS_ANNOTATION, name_of
from baton_operator.api.resource import Resource, parse_section
from baton_operator.api.spec import Spec
from baton_operator.api.values import Values
from baton_operator.manifests import children, pod
from baton_operator.manifests.worker import worker_images
from baton_operator.plan.targets import target_workloads
from tests.support.specs import SQL


def render(spec=(), values=(), secret="one", live=None):
    """By the plain rendering if `live` is None."""
    resource = Resource("chat", "apps", parse_section(Spec, {"model": "a/b", **dict(spec)}))
    chart = parse_section(Values, dict(values))
    arguments = resource, chart, worker_images(resource.spec, chart, {}), secret
    return (
        [*children.workloads(*arguments).values()]
        if live is None
        else target_workloads(*arguments, live).current
    )


def test_an_operator_that_renders_differently_keeps_the_running_workers(monkeypatch):
    live = render(live=[])
    monkeypatch.setattr(pod, "USER_ID", 1000)
    scaled = {"decode": {"minReplicas": 0, "maxReplicas": 3}, "rollout": {"allowDowntime": True}}
    assert [target in live for target in render(scaled, live=live)] == [True, True, False]
    changed = {"decode": {"engine": {"pageSize": 32}}}
    assert [target in live for target in render(changed, live=live)] == [True, False, False]


@pytest.mark.parametrize(
    "change",
    [
        {"secret": "two"},
        {"values": {"defaults": {"gpus": 0}}},
        {"values": {"images": {"pullPolicy": "Never"}}},
        {"values": {"images": {"pullSecrets": ["registry"]}}},
        {"spec": {"image": "other"}},
        {"spec": {"servedModelName": "x", "apiKeySecretRef": {"name": "a", "key": "b"}}},
        {"spec": {"rollout": {"drainTimeout": "1s"}}},
        {"spec": {"autoscaling": {"tpot": "1s", "maxGpus": 9}, "router": {"replicas": 0}}},
        {"spec": {"prefill": {"replicas": 0}}},
        {"spec": {"prefill": {"gpus": 0}}},
        {"spec": {"decode": {"nodes": 2}, "rollout": {"schedulingTimeout": "1s"}}},
        {"spec": {"decode": {"podTemplate": {"spec": {"priorityClassName": "high"}}}}},
    ],
)
def test_whatever_a_user_changes_in_a_pod_still_makes_a_revision(change):
    assert [*map(name_of, render(**change, live=render(live=[])))] == [*map(name_of, render(**change))]


def test_adapters_make_no_revision_even_after_the_operator_has_changed(monkeypatch):
    live = render({"adapters": []}, live=[])
    assert render(SQL, live=live) == live
    monkeypatch.setattr(pod, "USER_ID", 1000)
    assert render(SQL, live=live)[:2] == live[:2]


# What the operator of 0.1.0 wrote for these specs.
@pytest.mark.parametrize(
    ("spec", "digests"), [(SQL, ["4be3bdac", "95d04991"]), ({"adapters": []}, ["5ea0a2bb", "b53288f4"])]
)
def test_the_workers_of_the_first_release_are_kept(spec, digests):
    live = [{"metadata": {"name": own, "annotations": {INPUTS_ANNOTATION: own}}} for own in digests]
    resource, values = Resource("chat", "apps", parse_section(Spec, {"model": "a/b"} | spec)), Values()
    images = {"runtime": "localhost/baton-runtime:0.1.0"}
    assert target_workloads(resource, values, images, "one", live, images.values()).current[:2] == live
