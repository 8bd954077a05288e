"""The search for each baseline's best settings, on the same trace that it is compared on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from baton_operator.api.spec import Spec
from baton_operator.autoscaler.decision import Counts
from baton_operator.cli.simulate.policies import HpaPolicy, HpaTargets, Metric, static
from baton_operator.cli.simulate.replay import ReplayOutcome, Scenario, replay

S = TypeVar("S")

_TARGET_STEP = 2 ** (1 / 6)
_PREFILL_TARGETS: dict[Metric, tuple[float, float]] = {"requests": (0.05, 16), "busy": (0.06, 1)}
_DECODE_TARGETS = 2, 512


class TuningRun(NamedTuple, Generic[S]):
    setting: S
    outcome: ReplayOutcome


def rank(outcome: ReplayOutcome, allowed: float) -> tuple[float, ...]:
    """Lower is better: first miss no more than is allowed, then be cheap."""
    missed = len(outcome.missed_at)
    return max(0, missed - allowed), outcome.gpu_seconds, missed


def largest_layout(scenario: Scenario) -> TuningRun[Counts]:
    """All that the spec allows. Where `maxGpus` is the limit, it is their best split between the roles."""
    prefills, decodes = _ranges(scenario.spec)
    budget = scenario.spec.autoscaling.max_gpus
    splits = [(prefills[0], decodes[0])]
    if budget is not None and sum(splits[0]) > budget:
        splits = [(prefill, budget - prefill) for prefill in prefills if budget - prefill in decodes]
    trials: list[TuningRun[Counts]] = []
    for split in splits:
        give_up = min((len(trial.outcome.missed_at) for trial in trials), default=math.inf)
        trials.append(_run_static(scenario, *split, give_up))
    return min(trials, key=lambda trial: len(trial.outcome.missed_at))


def tune_static(scenario: Scenario, allowed: float, largest: Counts) -> list[TuningRun[Counts]]:
    """The runs that went to their end, the best first."""
    prefills, decodes = _ranges(scenario.spec)
    axes = prefills[prefills.index(largest["prefill"]) :], decodes[decodes.index(largest["decode"]) :]
    return _search(partial(_run_static, scenario), *axes, allowed)


def _ranges(spec: Spec) -> tuple[range, ...]:
    """Each role's static counts, falling. Like an HPA, a static layout keeps a worker of each role."""
    return tuple(
        range(w.upper_bound, min(w.upper_bound, max(1, w.lower_bound)) - 1, -1)
        for w in (spec.prefill, spec.decode)
    )


def _run_static(scenario: Scenario, prefill: int, decode: int, give_up: float) -> TuningRun[Counts]:
    counts: Counts = {"prefill": prefill, "decode": decode}
    return TuningRun(counts, replay(scenario, static, counts, give_up))


def tune_hpa(
    scenario: Scenario, allowed: float, initial: Counts, metric: Metric
) -> list[TuningRun[HpaTargets]]:
    """The runs that went to their end, the best first."""

    def run(prefill: float, decode: float, give_up: float) -> TuningRun[HpaTargets]:
        targets = HpaTargets(metric, prefill, decode)
        return TuningRun(targets, replay(scenario, HpaPolicy(scenario.spec, targets), initial, give_up))

    def grid(low: float, high: float, ranged: bool) -> list[float]:
        count = int(math.log(high / low, _TARGET_STEP)) if ranged else 0
        return [float(f"{high / _TARGET_STEP**index:.3g}") for index in range(count, -1, -1)]

    prefill, decode = (len(counts) > 1 for counts in _ranges(scenario.spec))
    return _search(run, grid(*_PREFILL_TARGETS[metric], prefill), grid(*_DECODE_TARGETS, decode), allowed)


def _search(
    run: Callable[..., TuningRun[S]], prefills: Sequence[float], decodes: Sequence[float], allowed: float
) -> list[TuningRun[S]]:
    """Both axes go from generous to lean. It bisects each, then walks to ever better neighbours."""
    first = run(prefills[0], decodes[0], math.inf)
    fewest = len(first.outcome.missed_at)
    give_up = max(allowed, fewest)
    trials: dict[tuple[int, int], TuningRun[S] | None] = {(0, 0): first}

    def score(point: tuple[int, int]) -> tuple[float, ...]:
        if point not in trials:
            trial = run(prefills[point[0]], decodes[point[1]], give_up)
            trials[point] = trial if len(trial.outcome.missed_at) <= give_up else None
        return rank(ended.outcome, allowed) if (ended := trials[point]) else (math.inf,)

    def leanest(count: int, point: Callable[[int], tuple[int, int]], misses: float) -> int:
        low, high = 0, count
        while high - low > 1:
            score(point(middle := (low + high) // 2))
            ended = trials[point(middle)]
            low, high = (middle, high) if ended and len(ended.outcome.missed_at) <= misses else (low, middle)
        return low

    decode = leanest(len(decodes), lambda index: (0, index), (fewest + give_up) / 2)
    leanest(len(prefills), lambda index: (index, decode), give_up)
    best = None
    while best != (best := min(trials, key=score)):
        # One role gets leaner, and the other stays or makes up for it.
        for lean, other in (1, 0), (1, -1), (2, -1):
            for prefill, decode in ((best[0] + lean, best[1] + other), (best[0] + other, best[1] + lean)):
                if 0 <= prefill < len(prefills) and 0 <= decode < len(decodes):
                    score((prefill, decode))
    return sorted(filter(None, trials.values()), key=lambda trial: rank(trial.outcome, allowed))
