"""Placement, as pure code."""

import random
from collections import Counter
from functools import partial

import pytest
from msgspec.structs import replace

from baton_runtime.load import WorkerLoad
from baton_runtime.protocol.block_hash import prefix_hashes, snapshot_hash
from baton_runtime.protocol.messages import LoadReport
from baton_runtime.router.workers.cache_index import CacheIndex
from baton_runtime.router.workers.placement import WorkerView, choose
from benchmarks import placement as benchmark
from tests.support.fakes.worker import INFO

PROMPT = list(range(4096))
HASHES = prefix_hashes(PROMPT, INFO.block_tokens)


def view(cached=(), **load) -> WorkerView:
    made = WorkerView(INFO, CacheIndex())
    made.update(LoadReport(WorkerLoad(**load), list(cached)), 0)
    return made


def choices(views: list[WorkerView], prompt=PROMPT) -> Counter:
    rng, hashes = random.Random(0), prefix_hashes(prompt, INFO.block_tokens)
    return Counter(views.index(choose(views, lambda _: hashes, rng)) for _ in range(100))


def test_the_longest_prefix_wins_over_a_little_load():
    assert choices([view(), view(HASHES[:100]), view(HASHES, running=3)]) == {2: 100}


def test_a_prefix_counts_only_up_to_its_first_gap():
    assert view(HASHES[:3] + HASHES[4:]).cache.tokens(HASHES) == 3 * INFO.block_tokens


def test_a_model_with_only_windows_needs_only_the_end_of_a_prefix():
    worker = WorkerView(replace(INFO, caches_windows=True), CacheIndex())
    worker.update(LoadReport(WorkerLoad(), HASHES[7:9]), 0)
    assert (worker.cache.tokens(HASHES), worker.cache.tokens(HASHES[:7])) == (9 * INFO.block_tokens, 0)


def hybrid(blocks, snapshots=(), **load) -> WorkerView:
    """With so many blocks of the prompt in its pages, and snapshots after these."""
    made = WorkerView(replace(INFO, states_total=12, max_running=8), CacheIndex())
    cached = HASHES[:blocks] + [snapshot_hash(HASHES[n - 1]) for n in snapshots]
    made.update(LoadReport(WorkerLoad(**load), cached), 0)
    return made


def test_a_hybrid_worker_is_expected_to_compute_from_the_last_snapshot_within_its_pages():
    worker = hybrid(100, snapshots=[20, 60, 140])
    worker.claim(HASHES[:100], len(PROMPT))
    assert worker.pending_tokens == len(PROMPT) - 60 * INFO.block_tokens
    worker.update(LoadReport(WorkerLoad(), evicted=[snapshot_hash(HASHES[59])]), 1)
    assert worker.cache.tokens(HASHES) == 20 * INFO.block_tokens


def test_a_snapshot_wins_over_more_pages_and_pages_over_nothing():
    assert choices([hybrid(256), hybrid(192, snapshots=[192])]) == {1: 100}
    assert choices([hybrid(0), hybrid(128)]) == {1: 100}


def test_an_evicted_prefix_is_forgotten():
    worker = view(HASHES)
    worker.update(LoadReport(WorkerLoad(), evicted=HASHES[2:]), 1)
    assert worker.cache.tokens(HASHES) == 2 * INFO.block_tokens


@pytest.mark.parametrize("load", [{"running": 5}, {"pending_tokens": 50_000}])
def test_with_equal_prefixes_the_lighter_worker_wins(load):
    assert choices([view(**load), view()]) == {1: 100}


def test_ties_are_spread_so_that_routers_do_not_herd():
    assert min(choices([view() for _ in range(4)])[index] for index in range(4)) > 10


def test_a_popular_prefix_spreads_instead_of_burying_one_worker():
    prompt = list(range(100_000))
    hashes, views, rng = prefix_hashes(prompt, 16), [view() for _ in range(4)], random.Random(0)
    for _ in range(100):
        choose(views, lambda _: hashes, rng).claim(hashes, len(prompt))
    assert max(worker.requests for worker in views) <= 1.5 * 25 + 5


def test_what_was_just_sent_counts_until_reports_can_show_it():
    worker = view()
    worker.claim(HASHES, len(PROMPT))
    assert (worker.requests, worker.pending_tokens, worker.cache.tokens(HASHES)) == (1, 4096, 4096)
    worker.update(LoadReport(WorkerLoad(running=3)), 1)
    assert worker.requests == 3
    worker.release(HASHES)
    assert worker.requests == 2
    worker.update(LoadReport(WorkerLoad()), 2)
    assert worker.cache.tokens(HASHES) == 4096
    worker.update(LoadReport(WorkerLoad()), 3)
    assert worker.cache.tokens(HASHES) == 0


@pytest.mark.parametrize(("rate", "overloaded"), [(1_000, True), (15_000, False)])
def test_a_backlog_overloads_a_worker_by_the_rate_it_has_shown(rate, overloaded):
    worker = view()
    for second in range(1, 5):
        worker.update(LoadReport(WorkerLoad(pending_tokens=20_000, prefill_tokens=rate * second)), second)
    assert worker.overloaded is overloaded


def test_light_traffic_is_not_mistaken_for_a_slow_worker():
    worker = view()
    for second in range(1, 20):
        worker.update(LoadReport(WorkerLoad(pending_tokens=500, prefill_tokens=1000 * second)), second)
    worker.claim(HASHES, 50_000)
    assert not worker.overloaded


def conversations(rng: random.Random) -> list[benchmark.Request]:
    """Chats of six turns that all share their first block."""
    trace, new_block = [], partial(rng.getrandbits, 60)
    for _ in range(300):
        at, blocks = rng.uniform(0, 300), [0]
        for _ in range(6):
            blocks = blocks + [new_block() for _ in range(rng.randint(1, 8))]
            trace.append(benchmark.Request(at, len(blocks) * benchmark.BLOCK_TOKENS + 1, 300, blocks))
            at += rng.uniform(10, 40)
    return sorted(trace)


@pytest.mark.parametrize("routers", [1, 4])
def test_conversations_hit_nearly_as_in_one_pooled_cache_with_even_load(routers):
    trace = conversations(random.Random(0))
    pooled = benchmark.pooled_hit_rate(trace, 8 * 600)
    placed = benchmark.simulate(trace, 8, benchmark.TierBlocks(600), routers, decodes=True)
    assert placed.hit_rate >= 0.9 * pooled
    assert max(placed.imbalance.values()) <= 1.25
    assert benchmark.simulate(trace, 8, benchmark.TierBlocks(600), 0, decodes=True).hit_rate < 0.6 * pooled


def test_requests_that_still_wait_on_decode_workers_overload_no_prefill_worker():
    worker = view()
    for _ in range(worker.free_capacity + 1):
        worker.claim(HASHES, 1000)
    assert not worker.overloaded
