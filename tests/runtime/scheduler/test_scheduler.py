"""The real scheduler against a fake device, under seeded random arrivals, aborts and timing."""

import dataclasses
import random
from collections import Counter, deque

import pytest
from msgspec.structs import replace

from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention, SlidingWindow
from baton_runtime.protocol.block_hash import prefix_hashes, with_salt
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler import adapter_queue
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.fakes.device import (
    FULL,
    VOCAB,
    WINDOWED,
    Device,
    random_limits,
    random_orders,
    random_share,
    scores_of,
    undisturbed,
)
from tests.support.runners.speculation import with_depths

CONTEXT = 200
ADAPTER_SIZES = {"a": 1, "b": 1, "c": 2, "d": 3}


def play(seed, seen, dp_size, pp_size, model):
    rng, recurrent = random.Random(seed), model == "recurrent"
    kinds = {"full attention": [FULL], "windows": WINDOWED, "recurrent": [FULL, FULL, FULL, WINDOWED[1]]}[
        model
    ]
    context = 300 if recurrent else CONTEXT  # for a shared prefix's snapshot, and then a prompt's
    limits = random_limits(rng, context, rng.choice(kinds), recurrent)
    users = (
        random.Random(seed) if seed % 3 else None
    )  # with them, steps also take time, and the queue is short
    if users:
        limits = dataclasses.replace(limits, max_queued=users.choice([2, 8, 1000]))
    adapters = random.Random(-seed) if seed % 2 else None
    limits = dataclasses.replace(limits, adapter_bytes=adapters.choice([3, 4]) if adapters else 0)
    drafts = pp_size == 1 and rng.random() < 0.3
    scheduler = with_depths(limits, dp_size=dp_size) if drafts else Scheduler(limits, dp_size, pp_size)
    scheduler.adapters.sizes |= ADAPTER_SIZES
    device, launched, finished = Device(scheduler), deque(), deque()
    orders, requests, aborted = list(random_orders(rng, 20, context)), {}, set()
    arrival_rate, abort_rate = rng.choice([0.1, 0.5]), rng.choice([0, 0.003, 0.02])
    for _ in range(50_000):
        if not (orders or any(scheduler.requests())):
            break
        if orders and rng.random() < arrival_rate:
            prompt, params = orders.pop(0)
            if adapters:
                params = replace(params, adapter_id=adapters.choice(["", *ADAPTER_SIZES]))
            expected = undisturbed(prompt, params, context)
            resumed = expected[: rng.choice([0, 0, rng.randrange(len(expected) or 1)])]
            requests[request := Request.for_generation(prompt, resumed, params, context)] = expected
            if users:
                request.share, request.is_refusable = random_share(users), not resumed
            if refused := scheduler.offer(request):
                assert (
                    refused.status in (RequestStatus.WAITING, RequestStatus.PARKED)
                    and not refused.admitted_with
                )
                seen["refused the newcomer" if refused is request else "refused another"] += 1
                aborted.add(refused)
                scheduler.end(refused)
        live = [*scheduler.active(), *scheduler.waiting, *scheduler.parked.requests]
        # A preempted request stays in that state for two steps at most, so chance alone would rarely find it.
        preempted = [request for request in live if request.status is RequestStatus.PREEMPTED]
        if live and rng.random() < (0.2 if preempted else abort_rate):
            aborted.add(victim := rng.choice(preempted or live))
            seen[victim.status] += 1
            scheduler.end(victim)
        while rng.random() < 0.8 and (scheduled := scheduler.schedule()) and (steps := scheduled.batches):
            launched.append(steps)
            seen["made room"] += scheduler.waiting.reserved is not None
            seen["busy DP ranks", sum(bool(step.rows) for step in steps)] += 1
            seen["verified"] += bool(steps[0].verification)
        if launched and rng.random() < 0.7:
            finished.append(device.run(launched.popleft()))
        if finished and rng.random() < 0.7:
            seen["in flight", scheduler.steps_in_flight] += 1
            seconds = users.expovariate(5) if users else 0
            assert aborted.isdisjoint(scheduler.commit(finished.popleft(), seconds).requests)
            device.audit()
    device.assert_idle()
    for request, expected in requests.items():
        output = request.tokens[request.num_prompt_tokens :]
        assert output == (expected[: len(output)] if request in aborted else expected)
        if request not in aborted:
            stopped = output and output[-1] in request.params.stop_token_ids
            assert request.finish == ("stop" if stopped else "length")
            if request.prompt_logprobs:
                assert request.prompt_logprobs.logprobs == scores_of(
                    request.tokens[: request.num_prompt_tokens]
                )
                seen["scored"] += 1
        seen["cache hits"] += request.num_cached_tokens > 0
    seen["preemptions"] += scheduler.preemptions
    seen["adapters evicted"] += scheduler.adapters.evictions


# DP ranks, stages and seeds, each with the model that `make test` runs it with.
LAYOUTS = {
    (1, 1, 80): "full attention",
    (3, 1, 20): "recurrent",
    (1, 4, 20): "windows",
    (2, 2, 20): "windows",
}


@pytest.mark.parametrize(
    ("dp_size", "pp_size", "seeds", "model"),
    [
        pytest.param(*layout, model, marks=[] if model == quick else pytest.mark.slow)
        for layout, quick in LAYOUTS.items()
        for model in ("full attention", "windows", "recurrent")
    ],
)
def test_pages_and_states_have_one_owner_and_outputs_are_undisturbed_whatever_the_order_of_events(
    dp_size, pp_size, seeds, model, monkeypatch
):
    monkeypatch.setattr(adapter_queue, "DRAIN_STEPS", 8)  # so that these answers count as long
    monkeypatch.setattr(adapter_queue, "TURN_TOKENS", 4)
    wanted = (
        RequestStatus.WAITING,
        RequestStatus.PARKED,
        RequestStatus.RUNNING,
        RequestStatus.PREEMPTED,
        ("in flight", max(2, pp_size)),
        *(("busy DP ranks", count + 1) for count in range(dp_size)),
        "cache hits",
        "preemptions",
        "adapters evicted",
        "made room",
        "refused the newcomer",
        "refused another",
        "scored",
        *["verified"] * (pp_size == 1),
    )
    seen, seed = Counter(), 0
    while seed < seeds or not all(seen[case] for case in wanted):  # the rarest states may take more
        assert seed < 5 * seeds, seen
        print("seed", seed)
        play(seed, seen, dp_size, pp_size, model)
        seed += 1


def accepted_of_a_burst(scheduler, length=10):
    count = 0
    while not scheduler.is_full:
        scheduler.add(Request.for_generation([count % VOCAB] * length, [], SamplingParams(5), CONTEXT))
        count += 1
    return count


@pytest.mark.parametrize(("running", "queued"), [(4, 2), (4, 0), (1, 5), (2, 2)])
def test_a_burst_fills_the_batch_and_then_the_queue(running, queued):
    scheduler = Scheduler(EngineLimits(VOCAB, CONTEXT, 100, 16, running, queued, 512))
    assert accepted_of_a_burst(scheduler) == running + queued
    scheduler.schedule()
    assert scheduler.is_full


def test_requests_that_have_a_row_but_no_pages_count_as_queued():
    scheduler = Scheduler(EngineLimits(VOCAB, CONTEXT, 14, 16, 8, 2, 512))
    assert accepted_of_a_burst(scheduler, length=6 * 16) == 2 + 2


def test_an_ended_requests_place_is_free_while_a_step_still_pins_it():
    scheduler = Scheduler(EngineLimits(VOCAB, CONTEXT, 100, 16, 2, 1, 512))
    accepted_of_a_burst(scheduler)
    scheduler.schedule()
    scheduler.end(next(scheduler.active()))
    assert accepted_of_a_burst(scheduler) == 1


def test_a_prefix_is_shared_only_under_the_same_salt_to_its_last_bit():
    scheduler = Scheduler(EngineLimits(VOCAB, CONTEXT, 100, 16, 2, 1, 512))
    device, salts, requests = Device(scheduler), [b"", b"\x01" + bytes(31), b"\x01" + bytes(30) + b"\x01"], []
    for salt in salts * 2:
        requests.append(Request.for_generation([1] * 70, [], SamplingParams(1, cache_salt=salt), CONTEXT))
        scheduler.add(requests[-1])
        while scheduled := scheduler.schedule():
            steps = scheduled.batches
            scheduler.commit(device.run(steps))
    assert [request.num_cached_tokens for request in requests] == [0, 0, 0, 64, 64, 64]
    assert sorted(scheduler.kv_events.cached()) == sorted(
        prefix_hashes(with_salt([1] * 70, salt), 64)[0] for salt in salts
    )


def windowed_scheduler(kinds, pages, dp_size=1):
    """With its device, and a function that adds a request."""
    scheduler = Scheduler(EngineLimits(VOCAB, CONTEXT, pages, 4, 32, 4, 40, cache_kinds=kinds), dp_size)

    def add(prompt, max_tokens):
        scheduler.add(request := Request.for_generation(prompt, [], SamplingParams(max_tokens), CONTEXT))
        return request

    return scheduler, Device(scheduler), add


def run_to_the_end(scheduler, device):
    """Returns the pages in use after each step."""
    in_use = []
    while scheduled := scheduler.schedule():
        scheduler.commit(device.run(scheduled.batches))
        in_use.append(scheduler.pages_in_use)
    return in_use


def test_a_dp_rank_admits_a_window_only_with_its_first_chunk():
    """Or the pages that it has yet to take would make room for the whole queue."""
    scheduler, device, add = windowed_scheduler((SlidingWindow(64),), pages=17, dp_size=2)
    add([0] * 60, 50)
    for _ in range(2):
        scheduler.commit(device.run(scheduler.schedule().batches))
    for token in range(1, 20):
        add([token] * 41, 1)
    assert len(scheduler.schedule().admitted) == 1


def test_a_prompt_that_is_computed_again_for_its_window_does_not_hold_its_full_pages_twice():
    scheduler, device, add = windowed_scheduler((FullAttention(), SlidingWindow(8)), pages=400)
    add([1] * 161, 3)
    first = run_to_the_end(scheduler, device)
    assert first[-2] == 41 + 3  # the window was freed with the last chunk
    cache = scheduler.dp_ranks[0].cache
    cache.pool.hold(full := list(cache.groups[0].index.values()))
    cache.pool.release(cache.pool.allocate(cache.pool.available))  # which evicts the windows
    cache.pool.release(full)
    add([1] * 161, 3)
    assert run_to_the_end(scheduler, device) == first
    device.assert_idle()


def test_a_chunk_boundary_is_no_cache_hit_by_itself():
    scheduler, device, add = windowed_scheduler((ChunkedAttention(24),), pages=50)
    hits = []
    for _ in range(2):
        request = add([1] * 49, 1)
        run_to_the_end(scheduler, device)
        hits.append(request.num_cached_tokens)
    assert hits == [0, 48]
