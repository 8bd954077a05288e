"""The choice of draft length, through a real scheduler, on a simulated device and clock."""

import random
from collections import deque

import pytest

from baton_runtime.protocol import SamplingParams
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.speculation import SpeculativeScheduler
from baton_runtime.scheduler.step import NO_TOKEN, Result

LIMITS = Limits(9, 1 << 20, 4096, 1024, 256, 0, 512, drafts=4)
STEPS = 600
LAUNCH = 0.3  # of a plain step: what an idle device waits for the next one


def speed_up(sequences, cost, chances):
    """Over plain steps, for each of the `chances` in turn that a draft holds. A plain step costs about 1."""
    rng, now, free_at, flying, gains = random.Random(0), 0.0, 0.0, deque(), []
    scheduler = SpeculativeScheduler(LIMITS, clock=lambda: now)
    for _ in range(sequences):
        scheduler.add(Request.to_generate([1], [], SamplingParams(1 << 19), LIMITS.context_length))
    for chance in chances:
        began, tokens = now, scheduler.generated_tokens
        for _ in range(STEPS):
            while steps := scheduler.schedule():
                depth = steps[0].chain.depth if steps[0].chain else 0
                free_at = max(free_at, now + LAUNCH) + (1 + cost * depth) * rng.uniform(0.95, 1.05)
                held = [
                    next(n for n in range(5) if n == depth or rng.random() >= chance) for _ in steps[0].rows
                ]
                result = Result([1 if place <= n else NO_TOKEN for place in range(depth + 1) for n in held])
                flying.append((free_at, result))
            now, result = flying.popleft()
            scheduler.commit([result])
        gains.append((scheduler.generated_tokens - tokens) / sequences / (now - began))
    return gains


@pytest.mark.parametrize("sequences", [1, 20])
@pytest.mark.parametrize("cost", [0.04, 0.3, 1.0])
@pytest.mark.parametrize("chance", [0, 0.2, 0.5, 0.9])
def test_it_loses_under_5_percent_and_comes_near_the_best_depth(sequences, cost, chance):
    best = max(sum(chance**n for n in range(depth + 1)) / (1 + cost * depth) for depth in (0, 1, 2, 4))
    (gain,) = speed_up(sequences, cost, [chance])
    assert gain > max(0.95, 0.88 * best)


def test_it_follows_acceptance_as_that_changes():
    high, none, again = speed_up(1, 0.1, [0.9, 0, 0.9])
    assert high > 2.5 and none > 0.95 and again > 2.3


def test_a_batch_too_large_for_drafts_runs_as_it_would_without():
    assert speed_up(129, 0, [1]) == [pytest.approx(1, abs=0.01)]
