"""A speculating scheduler whose depths a test chooses."""

from collections import Counter
from itertools import cycle

from baton_runtime.scheduler.pace import Choice, Pace
from baton_runtime.scheduler.speculation import SpeculativeScheduler

CHANGING = (4, 4, 4, 0, 0, 1, 2, 4, 0, 2)


class FixedPace(Pace):
    def __init__(self, depths):
        super().__init__(max(depths))
        self._cycle = cycle(depths)
        self._depth, self.runs, self.depths = next(self._cycle), [], Counter()

    def choose(self, load, sequences):
        return Choice(self._depth, load, sequences)

    def launched(self, choice):
        self.depths[choice.depth] += 1
        self._depth = next(self._cycle)

    def record(self, choice, start, seconds, tokens, runs):
        self.runs += runs

    @property
    def first_accepted(self):
        """The share of chains whose first draft held."""
        return sum(accepted > 0 for _, accepted in self.runs) / sum(drafts > 0 for drafts, _ in self.runs)


def paced(limits, *depths, lanes=1):
    scheduler = SpeculativeScheduler(limits, lanes)
    scheduler.pace = FixedPace(depths or CHANGING)
    return scheduler
