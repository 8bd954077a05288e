"""The memory that a worker's pod asks for its host cache, and the KV store's objects."""

import pytest
from pydantic import ValidationError

from baton_operator.api.spec import SpecError
from baton_operator.api.values import Values
from baton_operator.manifests.kv_store import kv_store_objects
from tests.support.manifests import container, deployments, resource

STORE = {"kvStore": {"size": "64Gi"}}


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ({}, {"requests": "66Gi"}),
        (
            {"requests": {"memory": "8Gi"}, "limits": {"memory": "16Gi"}},
            {"requests": "72Gi", "limits": "80Gi"},
        ),
        ({"limits": {"memory": "16Gi"}}, {"limits": "80Gi"}),
        ({"limits": {"memory": "100Gi"}}, {"limits": "100Gi"}),
        (
            {"requests": {"memory": "60Gi"}, "limits": {"memory": "100Gi"}},
            {"requests": "100Gi", "limits": "100Gi"},
        ),
        (
            {"requests": {"memory": "60G"}, "limits": {"memory": "100G"}},
            {"requests": "100G", "limits": "100G"},
        ),
    ],
)
def test_a_host_cache_is_added_to_each_amount_of_memory_that_cannot_include_it(given, asked):
    own = container(engine={"hostCacheSize": "64Gi"}, decode={"gpus": 1, "resources": given})
    assert {kind: each["memory"] for kind, each in own["resources"].items() if "memory" in each} == asked
    assert "--host-cache-size=64Gi" in own["args"]


def test_no_host_cache_asks_for_nothing_more():
    assert container(engine={"hostCacheSize": 0})["resources"] == container()["resources"]


@pytest.mark.parametrize(
    "spec", [{"engine": {"hostCacheSize": s}} for s in ("64GB", -1, True, "")] + [{"kvStore": {"size": 100}}]
)
def test_a_size_that_cannot_work_is_refused(spec):
    with pytest.raises((ValidationError, SpecError), match="must be"):
        resource(**spec)


def test_one_field_gives_a_store_that_only_the_services_pods_reach_at_the_workers_address():
    assert kv_store_objects(resource(), Values()) == []
    policy, service, deployment = kv_store_objects(resource(**STORE), Values())
    template = deployment["spec"]["template"]
    labels, (own,) = template["metadata"]["labels"].items(), template["spec"]["containers"]
    assert service["spec"]["selector"].items() <= labels
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels
    assert own["resources"]["requests"]["memory"] == own["resources"]["limits"]["memory"] == "68096Mi"
    assert f"--kv-store={service['metadata']['name']}:8000" in container(**STORE)["args"]


def test_resizing_or_moving_the_store_restarts_no_worker():
    moved = {"size": "1Gi", "podTemplate": {"spec": {"nodeSelector": {"pool": "memory"}}}}
    assert deployments(**STORE) == deployments(kvStore=moved)
    pod = kv_store_objects(resource(kvStore=moved), Values())[-1]["spec"]["template"]["spec"]
    assert pod["nodeSelector"] == {"pool": "memory"}


def test_a_role_without_a_host_cache_does_not_use_the_store_and_both_cannot_lack_one():
    without = {"engine": {"hostCacheSize": 0}}
    assert not any("kv-store" in argument for argument in container(**STORE, decode=without)["args"])
    with pytest.raises(SpecError, match=r"spec\.kvStore: .*hostCacheSize"):
        deployments(**STORE, **without)
