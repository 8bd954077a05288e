"""Whose adapter gets the pool when it is too small for all."""

from itertools import count

import pytest

from baton_runtime.protocol.messages import FairShare, SamplingParams
from baton_runtime.protocol.variants import ADAPTER
from baton_runtime.scheduler.adapter_queue import DRAIN_STEPS, MAX_STEP_BYTES
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.fakes.adapter_device import AdapterDevice

NIGHT = FairShare("night", is_batch=True)


class Worker:
    """An adapter takes one byte, unless `sizes` says otherwise."""

    def __init__(self, capacity, running=16, queued=1000, **sizes):
        limits = EngineLimits(50, 2000, 10_000, 16, running, queued, 512, adapter_bytes=capacity)
        self.scheduler = Scheduler(limits)
        self.pool, self._device = self.scheduler.adapters, AdapterDevice(self.scheduler)
        self.pool.sizes |= sizes

    def request(self, adapter, tokens=4, share=FairShare()):  # noqa: B008
        self.pool.sizes.setdefault(adapter, 1)
        request = Request.for_generation([1, 2, 3], [], SamplingParams(tokens, adapter_id=adapter), 2000)
        request.share, request.is_refusable = share, True
        return request

    def add(self, *given):
        self.scheduler.add(request := self.request(*given))
        return request

    def step(self, steps=1):
        for _ in range(steps):
            (batch,) = batches = self.scheduler.schedule().batches
            self._device.run(batches)
            self.scheduler.commit([ModelRunnerOutput([7] * len(batch.rows))])
            self._device.audit()

    def steps_until(self, request, before_each=lambda: None):
        for steps in range(1, 400):
            before_each()
            self.step()
            if request.finish:
                return steps
        raise AssertionError("it is starved")


def test_the_adapter_that_was_used_longest_ago_is_evicted_and_only_as_many_as_must_be():
    worker = Worker(4, large=2)
    for name in "abcdba":
        worker.steps_until(worker.add(name))
    worker.steps_until(worker.add("large"))
    assert set(worker.pool.pooled) == {"a", "b", "large"}
    assert (worker.pool.loads, worker.pool.evictions, worker.pool.bytes_in_use) == (5, 2, 0)


def test_more_adapters_than_there_are_slots_take_turns_even_if_their_bytes_fit():
    worker = Worker(1000, running=200)
    requests = [worker.add(str(number)) for number in range(ADAPTER + 10)]
    worker.step()
    assert worker.scheduler.num_active == ADAPTER
    worker.steps_until(requests[-1])
    assert all(request.finish for request in requests)


def test_a_request_that_waits_for_the_pool_holds_up_neither_the_base_model_nor_a_pooled_adapter():
    worker = Worker(2)
    worker.add("a", 100), worker.add("b", 100), worker.add("b", 100)
    parked, *others = [worker.add(name) for name in ("c", "", "b")]
    worker.step(5)
    assert parked.status is RequestStatus.PARKED and all(request.finish for request in others)


def test_adapters_that_are_never_idle_do_not_starve_one_that_needs_the_whole_pool():
    worker = Worker(2, large=2)

    def more():
        return worker.add("a"), worker.add("b")

    more()
    worker.step()
    assert worker.steps_until(worker.add("large"), more) < 12
    assert worker.steps_until(worker.add("a")) < 12


@pytest.mark.parametrize("size", [1, 2])
def test_long_answers_keep_the_pool_from_another_adapter_for_a_turn_and_then_go_on(size):
    worker = Worker(2, other=size)
    long = [worker.add(name, 700) for name in "ab"]
    worker.step(200)
    assert DRAIN_STEPS <= worker.steps_until(worker.add("other", 4, FairShare("light"))) < DRAIN_STEPS + 10
    assert worker.scheduler.preemptions == size
    worker.steps_until(long[0])
    assert all(len(request.tokens) == 703 for request in long)


def test_long_answers_that_share_one_place_take_turns_and_all_finish():
    worker = Worker(1)
    requests = [worker.add(name, 600) for name in "abc"]
    worker.step(3 * DRAIN_STEPS)
    assert all(100 < len(request.tokens) < 300 for request in requests)
    worker.step(1800 - 3 * DRAIN_STEPS)
    assert all(request.finish for request in requests) and worker.scheduler.preemptions <= 6


def test_a_long_answer_is_not_preempted_for_a_batch_requests_adapter():
    worker = Worker(1)
    long, batch = worker.add("a", DRAIN_STEPS + 50), worker.add("b", 4, NIGHT)
    worker.steps_until(batch)
    assert long.finish and not worker.scheduler.preemptions


def test_a_tenant_with_many_adapters_makes_another_wait_for_one_turn_only():
    worker = Worker(1)
    for number in range(50):
        worker.add(str(number), 4, FairShare("heavy"))
    worker.step()
    assert worker.steps_until(worker.add("own", 4, FairShare("light"))) <= 3 * 4


def test_batch_requests_give_their_adapters_room_up_at_once_and_finish_later():
    worker = Worker(1)
    batch = worker.add("a", 100, NIGHT)
    worker.step(3)
    assert worker.steps_until(worker.add("b")) <= 5
    worker.steps_until(batch)


def test_a_batch_request_gets_a_turn_among_interactive_ones_that_never_end():
    worker, names = Worker(1), count()
    worker.add("a"), worker.add("b"), worker.add("c")

    def more():
        while len(worker.scheduler.parked.requests) + len(worker.scheduler.waiting) < 4:
            worker.add(str(next(names)))

    assert 20 < worker.steps_until(worker.add("own", 4, NIGHT), more) < 100


def test_when_too_many_wait_for_the_pool_the_heaviest_user_is_refused():
    worker, heavy = Worker(1, running=2, queued=2), FairShare("heavy")
    worker.add("a", 100)
    parked = [worker.add(name, 4, heavy) for name in "bcde"]
    worker.step()
    for share, expected in ((heavy, None), (FairShare("light"), parked[-1])):
        refused = worker.scheduler.offer(newcomer := worker.request("f", 4, share))
        assert refused is (expected or newcomer)
        worker.scheduler.end(refused)


def test_while_steps_run_each_copies_a_bounded_part_of_the_pool():
    worker = Worker(4 * MAX_STEP_BYTES, **dict.fromkeys("abc", MAX_STEP_BYTES))
    worker.add("", 100)
    worker.scheduler.schedule()
    for name in "abc":
        worker.add(name)
    assert worker.scheduler.schedule().batches[0].new_adapters == [(1, "a")]


def test_a_forgotten_adapter_leaves_the_device_with_the_next_step():
    worker = Worker(2)
    worker.steps_until(worker.add("a"))
    worker.pool.forget("a")
    worker.add("")
    assert worker.scheduler.schedule().batches[0].new_adapters == [(1, "")]
