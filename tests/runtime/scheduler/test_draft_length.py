"""The choice of draft length, through a real scheduler, on a simulated device and clock."""

import random
from collections import deque
from dataclasses import dataclass, replace
from statistics import mean

import pytest

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import NO_TOKEN, ModelRunnerOutput
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.speculation import SpeculationPlanner

LIMITS = EngineLimits(9, 1 << 20, 4096, 1024, 256, 0, 1 << 16, drafts=4)
STEPS = 600


@dataclass
class Device:
    """Times are in steps without drafts."""

    draft: float  # for each draft position
    processed_draft: float = 0  # more, if a request has logits processors
    launch: float = 0.3  # what an idle device waits for the next step
    model: bool = (
        False  # the drafter is one, which takes `draft` in an ordinary step too unless it is skipped
    )

    def time(self, step):
        if not (verification := step.verification):
            return 1 + self.draft * (self.model and not step.skips_drafter)
        backfill = 2 + len(verification.backfill.tokens) / 1000 if verification.backfill else 0
        return (
            1
            + (self.draft + self.processed_draft * bool(verification.processed)) * verification.depth
            + backfill
        )


def rates(device, sequences, chances, drafts=True, visit_every=0, visitor=2, **settings):
    """Tokens for a sequence in one such time, for each of the `chances` in turn that a draft is accepted.

    A request for `visitor` tokens arrives each `visit_every` steps.
    """
    rng, now, free_at, in_flight, found = random.Random(0), 0.0, 0.0, deque(), []
    limits = replace(LIMITS, drafter_can_skip=device.model)
    scheduler = Scheduler(
        limits, speculation=SpeculationPlanner(limits, clock=lambda: now) if drafts else None
    )

    def add(count):
        params = SamplingParams(count, **settings)
        scheduler.add(request := Request.for_generation([1], [], params, LIMITS.context_length))
        return request

    streams = [add(1 << 19) for _ in range(sequences)]
    for chance in chances:
        began, tokens = now, sum(len(request.tokens) for request in streams)
        for number in range(STEPS):
            if visit_every and not number % visit_every:
                add(visitor)
            while scheduled := scheduler.schedule():
                (step,) = scheduled.batches
                depth = step.verification.depth if step.verification else 0
                free_at = max(free_at, now + device.launch) + device.time(step) * rng.uniform(0.95, 1.05)
                held = [next(n for n in range(5) if n == depth or rng.random() >= chance) for _ in step.rows]
                result = ModelRunnerOutput(
                    [1 if position <= n else NO_TOKEN for position in range(depth + 1) for n in held]
                )
                in_flight.append((free_at, result))
            now, result = in_flight.popleft()
            scheduler.commit([result])
        found.append((sum(len(request.tokens) for request in streams) - tokens) / sequences / (now - began))
    return found


@pytest.mark.parametrize("model", [False, True])
@pytest.mark.parametrize("sequences", [1, 20])
@pytest.mark.parametrize("cost", [0.04, 0.3, 1.0])
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.9])
def test_it_loses_under_5_percent_and_comes_near_the_best_depth(model, sequences, cost, chance):
    best = max(sum(chance**n for n in range(depth + 1)) / (1 + cost * depth) for depth in (0, 1, 2, 4))
    (gain,) = rates(Device(cost, model=model), sequences, [chance])
    assert gain > max(0.95, 0.88 * best)


@pytest.mark.parametrize("model", [False, True])
def test_it_follows_acceptance_as_that_changes(model):
    high, none, again = rates(Device(0.1, model=model), 1, [0.9, 0, 0.9])
    assert high > 2.5 and none > 0.95 and again > 2.3


def test_a_large_batch_does_not_pay_for_all_that_its_drafter_left_out_to_try_it():
    *useless, _, again = rates(Device(0.1, model=True), 64, [0, 0, 0.9, 0.9])
    assert min(useless) > 0.96 and again > 2.5


@pytest.mark.parametrize("model", [False, True])
def test_a_batch_too_large_for_drafts_runs_as_it_would_without(model):
    assert rates(Device(0.5, model=model), 129, [1]) == [pytest.approx(1, abs=0.01)]


@pytest.mark.parametrize("every", [3, 4])
def test_it_counts_the_wait_of_each_prompt_that_follows_a_verification(every):
    """Back to back, these drafts would gain 15%."""
    device, traffic = Device(0.04, launch=0.9), {"visit_every": every, "visitor": 1}
    (ours,), (plain,) = (rates(device, 6, [0.2], drafts, **traffic) for drafts in (True, False))
    assert ours > 0.96 * plain


def test_a_batch_that_keeps_growing_too_large_does_not_keep_backfilling():
    assert mean(rates(Device(0.25, model=True), 128, [0.35, 0.35], visit_every=12, visitor=4)) > 0.95


def test_requests_with_logits_processors_get_drafts_only_where_those_pay_for_the_hosts_part():
    device = Device(0.04, processed_draft=0.8)
    assert rates(device, 4, [0.5])[0] > 1.5 and rates(device, 4, [0.5], min_p=0.1)[0] > 0.95
    assert rates(Device(0.04, processed_draft=0.1), 4, [0.9], min_p=0.1)[0] > 2.2
