"""A speculating scheduler whose depths a test chooses, and a look at a draft model's KV."""

from collections import Counter
from itertools import cycle

import torch

from baton_runtime.scheduler.draft_length import DraftChoice, DraftLengthPolicy
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.speculation import SpeculationPlanner

CHANGING = (4, 4, 4, 0, 0, 1, 2, 4, 0, 2)


class FixedDepths(DraftLengthPolicy):
    def __init__(self, depths):
        super().__init__(max(depths))
        self._cycle = cycle(depths)
        self._depth, self.runs, self.depths = next(self._cycle), [], Counter()

    def choose(self, shape, sequences):
        return DraftChoice(self._depth, shape, sequences)

    def launched(self, choice):
        self.depths[choice.depth] += 1
        self._depth = next(self._cycle)

    def record(self, choice, start, seconds, tokens, runs):
        self.runs += runs

    @property
    def first_accepted(self):
        """The share of verifications whose first draft token was accepted."""
        return sum(accepted > 0 for _, accepted in self.runs) / sum(drafts > 0 for drafts, _ in self.runs)


def with_depths(limits, *depths, dp_size=1):
    return Scheduler(limits, dp_size, speculation=SpeculationPlanner(limits, FixedDepths(depths or CHANGING)))


def drafting_for_itself(algorithm, model):
    """Engine options. With STANDALONE, the model is its own draft model."""
    path = model if algorithm == "STANDALONE" else None
    return {"speculative_algorithm": algorithm, "speculative_draft_model_path": path}


def spoil_draft_kv(runner):
    for layers in runner.drafter.cache.values():
        for layer in layers:
            layer.fill_(torch.nan)


def assert_cached_draft_kv_is_the_models(runner, dp_rank):
    """For a model that drafts for itself. Only the pages that are known to lack it may differ."""
    pages = sorted(set(dp_rank.cache.groups[0].index.values()) - dp_rank.draft_kv_gaps.pages)
    assert pages
    for name, layers in runner.drafter.cache.items():
        for own, models in zip(layers, runner.pool.layers[0, name], strict=True):
            torch.testing.assert_close(own[pages], models[pages], atol=1e-4, rtol=0)
