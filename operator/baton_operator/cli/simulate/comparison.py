"""The comparison of Baton's autoscaler with a static layout and an HPA-style policy, on one trace."""

import math
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from baton_operator.api.names import WORKER_ROLES
from baton_operator.api.spec import WorkerSpec
from baton_operator.autoscaler.decision import Counts
from baton_operator.cli.simulate.costs import pairs
from baton_operator.cli.simulate.policies import BatonPolicy, HpaTargets, Metric
from baton_operator.cli.simulate.replay import ReplayOutcome, Scenario, replay
from baton_operator.cli.simulate.tuning import TuningRun, largest_layout, rank, tune_hpa, tune_static

OPENING_SECONDS = 300
SEARCH_FACTOR = 3  # a search leaves out counts above this many times what is known to be about right


class PolicyRun(NamedTuple):
    initial: Counts
    policy: BatonPolicy
    outcome: ReplayOutcome


class Baselines(NamedTuple):
    largest: TuningRun[Counts]
    goal: float  # the attainment that the two were tuned for
    static: TuningRun[Counts]
    hpa: list[TuningRun[HpaTargets]]  # the best first


def run_baton(scenario: Scenario, share: float) -> PolicyRun:
    """Whatever scales starts from the smallest static layout that serves the first minutes."""
    end, costs = scenario.requests[0].at + OPENING_SECONDS, scenario.costs
    opening = scenario._replace(requests=[request for request in scenario.requests if request.at <= end])
    work = sum(
        costs.step(prompt + output, prompt * output, pairs(0, prompt))
        for _, prompt, output, _ in opening.requests
    )
    opening = _bounded(opening, dict.fromkeys(WORKER_ROLES, math.ceil(work / max(opening.seconds, 10))))
    largest = largest_layout(opening)
    initial = tune_static(opening, _allowed(largest.outcome, share), largest.setting)[0].setting
    policy = BatonPolicy(scenario.spec)
    return PolicyRun(initial, policy, replay(scenario, policy, initial))


def run_baselines(scenario: Scenario, share: float, baton: PolicyRun) -> Baselines:
    """Each is the cheapest that serves in time that `share` of what the largest layout does.

    That is the share of all requests, unless some are too long for the targets on any number of workers.
    """
    _, prefills, decodes = zip(*baton.outcome.pods, strict=True)
    scenario = _bounded(scenario, {"prefill": max(prefills), "decode": max(decodes)})
    largest, prefill = largest_layout(scenario), scenario.spec.prefill
    allowed = _allowed(largest.outcome, share)
    metrics: list[Metric] = (
        ["requests", "busy"] if prefill.upper_bound > max(1, prefill.lower_bound) else ["requests"]
    )
    with ProcessPoolExecutor(len(metrics)) as pool:
        tunings = [pool.submit(tune_hpa, scenario, allowed, baton.initial, metric) for metric in metrics]
        static = tune_static(scenario, allowed, largest.setting)[0]
        trials = [trial for tuning in tunings for trial in tuning.result()]
    trials.sort(key=lambda trial: rank(trial.outcome, allowed))
    return Baselines(largest, 1 - allowed / len(scenario.requests), static, trials)


def _allowed(largest: ReplayOutcome, share: float) -> float:
    """How many requests may miss a target."""
    return largest.requests * (1 - share * largest.attainment)


def _bounded(scenario: Scenario, about: Counts) -> Scenario:
    spec = scenario.spec
    update: dict[str, WorkerSpec] = {}
    for role in WORKER_ROLES:
        workers = spec.workers(role)
        most = min(workers.upper_bound, max(workers.lower_bound, SEARCH_FACTOR * about[role] + 1))
        update[role] = workers.model_copy(update={"max_replicas": most})
    return scenario._replace(spec=spec.model_copy(update=update))
