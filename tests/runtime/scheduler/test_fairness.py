"""Who gets a worker's tokens, slots, pages and places in the queue, on a simulated clock."""

import random

import pytest

from baton_runtime.protocol.sharing import STARTS_PER_PASSED_TURN
from baton_runtime.scheduler.batch_turns import SECONDS_BETWEEN_TURNS, STARVED_SECONDS
from baton_runtime.scheduler.headroom import PAUSE_SHARE
from baton_runtime.scheduler.request import RequestStatus
from baton_runtime.scheduler.victims import TURN_TOKENS
from tests.support.fakes.timed_device import LLAMA_8B, TimedWorker

A_FEW_STEPS = 0.03  # seconds


def waiting(worker):
    return [worker.calls[request] for request in worker.scheduler.waiting]


@pytest.mark.parametrize(
    ("heavy", "light", "slots"),
    [
        ((50, 20), (50, 20), 1),
        ((50, 50), (50, 50), 8),
        ((600, 2), (20, 200), 8),
        ((20, 200), (600, 2), 8),
        ((3000, 1), (100, 1), 8),
    ],
)
def test_tenants_share_tokens_by_weight_whatever_their_requests_look_like(heavy, light, slots):
    worker = TimedWorker(running=slots, chunk=1024)
    worker.flood(2 * slots + 2, *heavy, tenant="a", weight=3)
    worker.flood(6 * slots, *light, tenant="b")
    worker.run(until=lambda: len(worker.batches) > 200 and len(worker.calls) > 8 * slots + 120)
    assert worker.served(tenant="a") / worker.served(tenant="b") == pytest.approx(3, rel=0.2)


def test_a_tenants_clients_share_equally_and_more_clients_get_it_no_more():
    worker = TimedWorker(running=4)
    worker.flood(40, 30, 40, tenant="a", client=1)
    worker.flood(8, 30, 40, tenant="a", client=2)
    worker.flood(8, 30, 40, tenant="b", client=3)
    worker.run(5)
    served = [worker.served(client=client) for client in (1, 2, 3)]
    assert [tokens / sum(served) for tokens in served] == pytest.approx([0.25, 0.25, 0.5], abs=0.03)


def test_a_tenant_banks_no_credit_while_it_asks_for_little():
    worker = TimedWorker(running=4)
    worker.send(10, 5000, tenant="quiet")
    worker.flood(12, 300, 4, tenant="busy")
    worker.run(2)
    before = worker.served(tenant="busy"), worker.served(tenant="quiet")
    worker.flood(12, 300, 4, tenant="quiet")
    worker.run(1)
    busy, quiet = worker.served(tenant="busy") - before[0], worker.served(tenant="quiet") - before[1]
    assert busy / quiet == pytest.approx(1, rel=0.15)


def test_clients_that_are_always_new_do_not_starve_one_with_a_backlog():
    worker = TimedWorker(running=2)

    def send_as_a_stranger():
        worker.send(30, 4, send_as_a_stranger, client=1 + len(worker.calls))

    worker.flood(4, 30, 4, client=0)
    for _ in range(4):
        send_as_a_stranger()
    worker.run(2)
    assert worker.served(client=0) > worker.served() / 10


def test_priority_orders_a_tenants_requests_and_no_other_tenants():
    worker = TimedWorker(running=1)
    late, early, first = (worker.send(30, 4, tenant="a", client=n, priority=-n) for n in range(3))
    other = worker.send(30, 4, tenant="b", priority=99)
    worker.run()
    assert sorted(worker.calls.values(), key=lambda call: call.ttft) == [first, other, early, late]


@pytest.mark.parametrize("priorities", ["the same", "ever lower", "the lowest"])
def test_without_tenants_an_urgent_flood_goes_first_and_starves_no_other_client(priorities):
    worker = TimedWorker(running=2, queued=8)

    def send():
        priority = {"the same": -1, "ever lower": -1 - len(worker.calls), "the lowest": -(2**63)}[priorities]
        worker.send(30, 4, client=1, priority=priority)
        worker.after(0.004, send)

    send()
    worker.run(0.2)
    assert worker.refused
    others = [worker.send(30, 4, client=client) for client in (2, 2, 3)]
    worker.run(0.6)
    assert all(call.request.finish for call in others)
    starts = sorted((c for c in worker.calls.values() if c.token_times), key=lambda c: c.token_times[0])
    first, second, third = sorted(others, key=starts.index)
    assert [call.request.share.client for call in (first, second, third)] == [2, 3, 2]
    assert STARTS_PER_PASSED_TURN / 2 < starts.index(third) - starts.index(second) <= STARTS_PER_PASSED_TURN


@pytest.mark.parametrize(("tenant", "clients"), [("a", 5), ("default", 1)])
def test_priority_is_strict_within_a_declared_tenant_and_within_a_client(tenant, clients):
    worker = TimedWorker(running=1)
    calls = [worker.send(30, 2, tenant=tenant, client=n % clients, priority=-n) for n in range(30)]
    worker.run()
    assert sorted(calls, key=lambda call: -call.ttft) == calls


@pytest.mark.parametrize(
    ("heavy", "newcomer"),
    [
        ({"tenant": "a", "weight": 100}, {"tenant": "b"}),
        ({"client": 1}, {"client": 2}),
        ({"group": 7}, {}),
        ({"is_batch": True}, {}),
    ],
)
@pytest.mark.parametrize("backlog", [0, 8])
def test_a_newcomer_gets_a_slot_at_once_for_one_preemption(heavy, newcomer, backlog):
    worker = TimedWorker(running=8)
    calls = [worker.send(20, 100, **heavy) for _ in range(8 + backlog)]
    worker.run(0.1)
    assert worker.scheduler.num_active == 8
    call = worker.send(20, 50, **newcomer)
    worker.run()
    assert call.ttft < A_FEW_STEPS
    assert worker.scheduler.preemptions == 1
    assert all(len(each.token_times) == 100 for each in calls)


def test_a_user_who_is_alone_gets_every_slot_in_order_and_preempts_nothing():
    worker = TimedWorker(running=32)
    calls = [worker.send(20, 100 - number) for number in range(64)]
    worker.run(0.1)
    assert worker.scheduler.num_active == 32
    worker.run()
    assert sorted(calls, key=lambda call: call.ttft) == calls
    assert not worker.scheduler.preemptions


def test_no_request_preempts_a_more_urgent_one_of_its_tenant():
    for priority, preemptions in (1, 0), (-1, 1):
        worker = TimedWorker(running=4)
        for _ in range(4):
            worker.send(20, 100)
        worker.run(0.1)
        worker.send(20, 4, priority=priority)
        worker.run()
        assert worker.scheduler.preemptions == preemptions


def test_users_that_both_hold_pages_wait_for_more_rather_than_compute_prompts_again():
    worker = TimedWorker(tokens=8000)
    worker.flood(12, 1000, 50, client=1)
    worker.run(0.2)
    worker.flood(3, 1000, 50, client=2)
    worker.run(3)
    assert worker.scheduler.preemptions == 1


def test_two_users_with_long_answers_settle_on_their_shares_of_the_slots():
    worker = TimedWorker(running=8)
    worker.flood(20, 20, 5000, tenant="a")
    worker.run(0.1)
    worker.flood(20, 20, 5000, tenant="b", weight=3)
    worker.run(3)
    assert sorted(request.share.tenant for request in worker.scheduler.active()) == [*"aabbbbbb"]
    assert worker.scheduler.preemptions == 6


@pytest.mark.parametrize("heavy", [{"tenant": "a"}, {"is_batch": True}])
def test_a_newcomer_gets_pages_at_once(heavy):
    worker = TimedWorker(tokens=4800)
    for _ in range(6):
        worker.send(1000, 150, **heavy)
    worker.run(0.2)
    call = worker.send(900, 4)
    worker.finish(call)
    assert call.ttft < 2 * A_FEW_STEPS
    assert worker.scheduler.preemptions == 1


@pytest.mark.parametrize(("heavy", "count"), [({"tenant": "a"}, 3), ({"is_batch": True}, 1)])
def test_when_pages_run_out_the_heavy_user_is_preempted_and_not_the_youngest(heavy, count):
    worker = TimedWorker(tokens=1600)
    for _ in range(count):
        worker.send(1200 // count, 300, **heavy)
    worker.run(0.05)
    light = [worker.send(20, 200) for _ in range(2)]
    worker.run()
    assert worker.scheduler.preemptions
    assert all(call.request.admitted_with == 20 for call in light)


def test_a_batch_flood_hardly_delays_an_interactive_request_and_keeps_its_throughput():
    alone, shared = TimedWorker(running=32), TimedWorker(running=32)
    idle, flooded = shared.send(1024, 8), []
    shared.run()
    for number in range(1, 12):
        shared.after(0.31 * number, lambda: flooded.append(shared.send(1024, 8)))
    for worker in alone, shared:
        worker.flood(64, 1024, 32, tenant="night", is_batch=True)
        worker.run(4)
    assert max(call.ttft for call in flooded) < 3 * idle.ttft
    assert shared.served() > 0.9 * alone.served()


@pytest.mark.parametrize("tokens", [130_000, 12_000], ids=["short of slots", "short of pages"])
def test_beside_batch_work_a_prompt_finds_room_and_has_a_step_to_itself(tokens):
    worker, calls = TimedWorker(running=64, tokens=tokens), []
    worker.finish(idle := worker.send(200, 4))
    for number in range(128):
        worker.flood(1, 200, 40 + number, is_batch=True)
    for number in range(10):
        worker.after(1 + 0.2037 * number, lambda: calls.append(worker.send(200, 4)))
    worker.run(3)
    longest = max(map(worker.costs.seconds, worker.batches[-200:]))
    assert max(call.ttft for call in calls) < 1.3 * longest + idle.ttft
    assert sum(batch.counts == [200] for batch in worker.batches[1:]) == len(calls)


def test_beside_batch_streams_a_prompt_waits_for_one_step_and_not_for_two():
    worker, calls = TimedWorker(LLAMA_8B._replace(key=2)), []
    worker.finish(idle := worker.send(20, 1))
    for _ in range(16):
        worker.send(1000, 5000, is_batch=True)
    worker.run(3)
    for number in range(20):
        worker.after(0.2037 * number, lambda: calls.append(worker.send(20, 1)))
    worker.run(4.5)
    step = worker.costs.seconds(worker.batches[-1])
    assert step > 5 * idle.ttft
    assert max(call.ttft for call in calls) < 1.3 * step + idle.ttft


def test_batch_streams_sit_out_only_a_small_part_of_the_time():
    worker = TimedWorker(running=16)
    for _ in range(8):
        worker.send(20, 5000, is_batch=True)
    worker.flood(2, 20, 1)
    worker.run(3)
    paused = sum(worker.costs.seconds(batch) for batch in worker.batches[1:] if not batch.decodes)
    assert 0 < paused < 1.2 * PAUSE_SHARE * worker.now


def test_a_worker_with_one_class_is_scheduled_alike_whichever_it_is():
    workers = TimedWorker(running=32, tokens=4000), TimedWorker(running=32, tokens=4000)
    for worker, is_batch in zip(workers, (False, True), strict=True):
        worker.flood(40, 100, 30, is_batch=is_batch)
        while worker.now < 0.5:
            worker.run(0.003)
            assert not worker.scheduler.next_step_after
    assert workers[0].batches == workers[1].batches


@pytest.mark.parametrize("seed", range(6))
def test_batch_requests_finish_though_interactive_ones_always_want_their_pages(seed):
    rng = random.Random(seed)
    worker = TimedWorker(LLAMA_8B._replace(weights=150_000), running=8, tokens=2000, chunk=256)
    streams = rng.choice([1, 3, 12])  # a single one leaves the worker to batch requests between its answers
    for client in range(streams):
        worker.flood(1, rng.randrange(1400, 1800) // min(streams, 4), rng.randrange(5, 40), client=client)
    worker.run(2)
    calls = [worker.send(rng.randrange(1200, 1800), 60, tenant=name, is_batch=True) for name in "ab"]
    worker.run(4 * STARVED_SECONDS, until=lambda: all(call.request.finish for call in calls))
    assert all(call.request.finish for call in calls)
    assert worker.served(is_batch=True) < 0.2 * worker.served()


@pytest.mark.parametrize("length", [2500, 3800], ids=["fits at times", "never fits"])
def test_a_batch_requests_turn_takes_no_pages_from_interactive_ones(length):
    worker = TimedWorker(LLAMA_8B._replace(weights=20_000), running=8, tokens=4000, chunk=1024)
    for number in range(4):
        worker.after(0.2 * number, lambda: worker.flood(1, 300, 40))
    worker.run(1)
    worker.flood(2, length, 400, is_batch=True)
    worker.run(2.5 * SECONDS_BETWEEN_TURNS)
    interactive = [
        call for call in worker.calls.values() if call.token_times and not call.request.share.is_batch
    ]
    assert max(call.ttft for call in interactive) < 0.2
    assert all(call.request.admitted_with == 300 for call in interactive)


def test_batch_requests_only_get_their_turns_while_interactive_ones_want_everything():
    worker = TimedWorker(LLAMA_8B._replace(weights=20_000), running=2)
    worker.flood(4, 20, 40)
    worker.run(0.1)
    call = worker.send(20, TURN_TOKENS + 20, is_batch=True)
    worker.run(0.9 * SECONDS_BETWEEN_TURNS)
    assert not call.token_times
    worker.run(2 * SECONDS_BETWEEN_TURNS)
    assert call.request.finish
    assert call.longest_pause > 0.9 * SECONDS_BETWEEN_TURNS


def full_worker(**share):
    worker = TimedWorker(running=2, queued=4)
    calls = [worker.send(20, 100, **share) for _ in range(6)]
    worker.run(0.05)
    return worker, calls


@pytest.mark.parametrize(
    ("heavy", "light", "places"),
    [({"tenant": "a"}, {"tenant": "b"}, 3), ({"client": 1}, {"client": 2}, 3), ({"is_batch": True}, {}, 4)],
)
def test_a_full_queue_refuses_the_heaviest_users_newest_until_both_have_their_share(heavy, light, places):
    worker, calls = full_worker(**heavy)
    own = worker.send(20, 100, **heavy)
    newcomers = [worker.send(20, 100, **light) for _ in range(5)]
    assert worker.refused == [own, *calls[::-1][:places], *newcomers[places:]]
    assert len(waiting(worker)) == 4


def test_a_full_queue_keeps_what_the_service_has_accepted_and_grows_only_so_far():
    worker, _ = full_worker(tenant="a", is_refusable=False)
    newcomers = [worker.send(20, 100, tenant=name) for name in "bcd"]
    assert worker.refused == newcomers[2:]


def test_a_batch_tenants_only_request_has_a_place_in_a_full_queue():
    worker, _ = full_worker(tenant="a")
    only, second = (worker.send(20, 100, tenant="night", is_batch=True) for _ in range(2))
    worker.send(20, 100, tenant="b")
    assert second in worker.refused
    assert only.request.status is RequestStatus.WAITING


def test_a_slot_that_one_batch_tenant_takes_from_another_goes_to_an_interactive_newcomer():
    worker = TimedWorker(running=4)
    worker.flood(4, 20, 500, tenant="a", is_batch=True)
    worker.run(0.1)
    batch = worker.send(20, 500, tenant="b", is_batch=True)
    worker.run(until=lambda: worker.scheduler.preemptions)
    interactive = worker.send(20, 500)
    assert worker.scheduler.waiting.peek() is interactive.request
    worker.run(0.1)
    assert batch.token_times


def test_a_light_users_burst_does_not_wait_until_the_heavy_ones_answers_are_next_charged():
    worker = TimedWorker(running=32)
    worker.flood(40, 16, 500, tenant="a")
    worker.run(0.02)
    calls = [worker.send(20, 50, tenant="b") for _ in range(4)]
    worker.finish(*calls)
    assert max(call.ttft for call in calls) < 4 * A_FEW_STEPS


def test_a_full_queue_takes_a_tenants_first_request_whatever_the_others_weight():
    worker, calls = full_worker(tenant="a", weight=100)
    _, second = (worker.send(20, 100, tenant="b") for _ in range(2))
    assert worker.refused == [calls[-1], second]


def test_a_clients_requests_with_two_choices_neither_starve_nor_preempt_its_others():
    worker = TimedWorker(running=16)

    def send(choices):
        group = len(worker.calls) + 1 if choices > 1 else 0
        for number in range(choices):
            worker.send(20, 20, None if number else lambda: send(choices), group=group)

    for number in range(40):
        send(1 + number % 2)
    worker.run(2)
    singles = [call for call in worker.calls.values() if not call.request.share.group]
    waits = [call.ttft if call.token_times else worker.now - call.sent_at for call in singles]
    assert max(waits) < 0.5  # the 60 choices in the queue take a third of a second
    assert not worker.scheduler.preemptions
