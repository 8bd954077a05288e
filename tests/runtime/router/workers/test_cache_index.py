"""Placement by every tier of the prefix cache, and by `prompt_cache_key`."""

import random
import tracemalloc
from collections import Counter

import pytest
from msgspec.structs import replace

from baton_runtime.load import TierLoad, WorkerLoad
from baton_runtime.protocol.block_hash import prefix_hashes, snapshot_hash
from baton_runtime.protocol.messages import CacheChanges, LoadReport
from baton_runtime.router.workers.cache_index import CacheIndex
from baton_runtime.router.workers.placement import WorkerView, choose
from tests.support.fakes.worker import INFO

SIZE = INFO.block_tokens
HASHES = prefix_hashes(list(range(1000 * SIZE)), SIZE)
MEASURED = WorkerLoad(prefill_tokens=10_000, prefill_seconds=1)
FAST, SLOW = TierLoad(tokens_per_second=100_000), TierLoad(tokens_per_second=5_000)


class Fleet:
    def __init__(self) -> None:
        self.index, self.views = CacheIndex(), []

    def add(self, device=(), in_host=(), in_store=(), info=INFO, **load) -> WorkerView:
        self.views.append(view := WorkerView(replace(info, incarnation=str(len(self.views))), self.index))
        tiers = {"host": CacheChanges(list(in_host)), "store": CacheChanges(list(in_store))}
        view.update(LoadReport(replace(MEASURED, **load), list(device), **tiers), 0)
        return view

    def choices(self, key=b"") -> Counter:
        rng = random.Random(0)
        return Counter(
            self.views.index(choose(self.views, lambda _: HASHES, rng, key=key)) for _ in range(50)
        )


def test_each_tier_is_worth_what_it_saves_over_computing():
    store = TierLoad(tokens_per_second=20_000)
    view = Fleet().add(HASHES[:100], HASHES[50:300], HASHES[:700], host=FAST, store=store)
    assert view.cache.tokens(HASHES) == 700 * SIZE
    assert view.cache.value(HASHES) == pytest.approx((100 + 0.9 * 200 + 0.5 * 400) * SIZE)


@pytest.mark.parametrize(("tier", "chosen"), [(FAST, 1), (TierLoad(), 1), (SLOW, 0)])
def test_a_longer_prefix_in_host_memory_wins_unless_it_loads_too_slowly(tier, chosen):
    fleet = Fleet()
    fleet.add(HASHES[:300])
    fleet.add(in_host=HASHES, host=tier)
    assert fleet.choices() == {chosen: 50}


@pytest.mark.parametrize(("available", "chosen"), [(True, 1), (False, 0)])
def test_the_store_lets_a_conversation_leave_a_worker_with_a_backlog(available, chosen):
    fleet, store = Fleet(), replace(FAST, available=available)
    fleet.add(HASHES, in_store=HASHES, store=store, pending_tokens=80_000)
    fleet.add(store=store)
    assert fleet.choices() == {chosen: 50}


def test_a_conversation_stays_with_its_worker_however_fast_the_store_is():
    fleet, store = Fleet(), TierLoad(tokens_per_second=1e9)
    fleet.add(store=store)
    fleet.add(in_host=HASHES, in_store=HASHES, host=FAST, store=store, running=2)
    assert fleet.choices() == {1: 50}


def test_a_short_conversation_does_not_wander_between_idle_workers():
    fleet = Fleet()
    fleet.add(store=FAST)
    fleet.add(in_host=HASHES[:16], in_store=HASHES[:16], host=FAST, store=FAST)
    assert fleet.choices() == {1: 50}


def test_host_memory_is_one_workers_and_a_store_is_shared_by_its_id():
    fleet, tiers = Fleet(), {"host": FAST, "store": FAST}
    fleet.add(in_host=HASHES, in_store=HASHES[:10], info=replace(INFO, store_id="a"), **tiers)
    same, other = (fleet.add(info=replace(INFO, store_id=name), **tiers) for name in "ab")
    assert (same.cache.tokens(HASHES), other.cache.tokens(HASHES)) == (10 * SIZE, 0)
    same.update(LoadReport(same.load, store=CacheChanges(evicted=HASHES[4:])), 1)
    assert same.cache.tokens(HASHES) == 4 * SIZE


def test_a_hybrid_worker_starts_from_its_last_snapshot_in_any_tier():
    snapshots = [snapshot_hash(HASHES[n - 1]) for n in (50, 400, 900)]
    info = replace(INFO, states_total=8)
    view = Fleet().add(HASHES[:100] + snapshots[:1], HASHES[:500] + snapshots[1:], info=info, host=FAST)
    assert view.cache.tokens(HASHES) == 400 * SIZE


def test_the_index_does_not_grow_with_host_memory_and_still_finds_nearly_all_of_a_prefix():
    fleet, rng = Fleet(), random.Random(0)
    view = fleet.add(in_host=HASHES, host=FAST)
    others = [rng.getrandbits(64) for _ in range(100_000)]
    tracemalloc.start()
    try:
        view.update(LoadReport(view.load, host=CacheChanges(others)), 1)
        assert tracemalloc.get_traced_memory()[0] < 10_000
    finally:
        tracemalloc.stop()
    for _ in range(40):  # as many blocks in all as the table has slots
        fleet.index.host.add(rng.getrandbits(64), others)
    assert 980 * SIZE <= view.cache.tokens(HASHES) <= 1000 * SIZE
    assert view.cache.tokens([block + 1 for block in HASHES]) == 0


def test_a_key_takes_every_router_to_one_worker_and_keys_spread():
    one, another = Fleet(), Fleet()
    for fleet in [one, another] * 4:
        fleet.add()
    homes = [one.choices(b"%d" % key) for key in range(24)]
    assert homes == [another.choices(b"%d" % key) for key in range(24)]
    assert all(len(home) == 1 for home in homes)
    assert sum(homes, Counter()).keys() == {0, 1, 2, 3}


@pytest.mark.parametrize("reason", ["cached", "busy"])
def test_a_key_yields_to_a_known_prefix_and_to_load(reason):
    fleet = Fleet()
    for _ in range(2):
        fleet.add()
    (home,) = fleet.choices(b"key")
    if reason == "cached":
        fleet.views[1 - home].update(LoadReport(MEASURED, HASHES[:150]), 1)
    else:
        fleet.views[home].update(LoadReport(WorkerLoad(pending_tokens=100_000)), 1)
    assert fleet.choices(b"key") == {1 - home: 50}
