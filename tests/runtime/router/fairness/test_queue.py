"""Whose turn it is."""

import random
from collections import Counter

import pytest

from baton_runtime.protocol.messages import FairShare
from baton_runtime.protocol.sharing import STARTS_PER_PASSED_TURN
from baton_runtime.router.fairness.queue import INTERACTIVE_WEIGHT, FairQueue


def served(items, count):
    """The costs that each tenant gets in so many turns."""
    queue, costs = FairQueue(), Counter()
    for number, (share, cost) in enumerate(items):
        queue.push(number, share, cost)
    for _ in range(count):
        share, cost = items[queue.pop()]
        costs[share.tenant] += cost
    return costs


def test_tenants_get_costs_by_weight_whatever_their_clients_and_priorities():
    rng = random.Random(0)
    items = [(FairShare("b", client=n % 50, priority=-9), rng.randint(1, 99)) for n in range(300)]
    costs = served(items + [(FairShare("a", 3), 20)] * 600, 500)
    assert costs["a"] / costs["b"] == pytest.approx(3, rel=0.05)


def test_batch_tenants_get_a_small_part_whatever_their_weight():
    items = [(FairShare("b", 100, True), 1)] * 9 + [(FairShare("a"), 1)] * 200
    assert served(items, INTERACTIVE_WEIGHT - 1)["b"] == 0
    assert served(items, 3 * INTERACTIVE_WEIGHT + 9)["b"] == 3


def test_a_tenants_items_go_by_priority_and_then_its_clients_take_turns():
    queue = FairQueue()
    for name in ("a1", "a2", "a3", "a4", "b1", "b2", "c-", "c+"):
        queue.push(name, FairShare(client=ord(name[0]), priority={"-": -1, "+": 1}.get(name[1], 0)), 1)
    queue.discard("a2")
    assert [queue.pop() for _ in range(len(queue))] == ["c-", "a1", "b1", "a3", "b2", "a4", "c+"]


@pytest.mark.parametrize(("tenant", "place"), [("default", STARTS_PER_PASSED_TURN - 1), ("a", 20)])
def test_only_in_a_declared_tenant_does_priority_pass_other_clients_without_bound(tenant, place):
    queue = FairQueue()
    queue.push("passed", FairShare(tenant, client=1), 1)
    for number in range(20):
        queue.push(number, FairShare(tenant, client=2, priority=-1), 1)
    assert [queue.pop() for _ in range(21)].index("passed") == place


def test_a_costly_item_is_not_passed_for_ever_by_one_new_user_after_another():
    queue = FairQueue()
    queue.push("costly", FairShare("a"), 10)
    order = []
    for number in range(20):
        queue.push(number, FairShare("b", client=number), 1)
        order.append(queue.pop())
    assert order.index("costly") == 9
