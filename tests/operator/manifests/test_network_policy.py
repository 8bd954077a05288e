"""The NetworkPolicy of a resource's workers."""

from baton_operator.manifests.network_policy import network_policy
from tests.support.manifests import resource, selected


def test_only_the_services_own_pods_reach_its_workers_and_routers_are_left_open() -> None:
    policy = network_policy(resource())["spec"]
    assert (selected(policy["podSelector"]), policy["policyTypes"]) == ({"prefill", "decode"}, ["Ingress"])
    [rule] = policy["ingress"]
    [peer] = rule["from"]
    assert (list(rule), list(peer)) == (["from"], ["podSelector"])
    assert selected(peer["podSelector"]) == {"prefill", "decode", "router"}
