"""How many drafts the next step verifies: as many as give most tokens a second, by what steps have taken."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

# Steps are timed, and padded to graphs, by these numbers of sequences in a lane.
BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
MAX_VERIFIED_TOKENS = 512  # a step this large is bound by arithmetic, so a draft costs as much as a token

TRIAL_SHARE = 0.02  # of the time may be lost to trying depths that do not seem best
TRIAL_STEPS = 4
LEAST_TRIAL_LOSS = 0.1  # what a trial's steps are charged even if they lose nothing, to keep trials apart
MEMORY = 0.95  # what remains of earlier acceptance after a step
TIMING_WEIGHT = 0.25


def depths_for(most: int, batch: int) -> list[int]:
    """The numbers of drafts that a step of up to `batch` sequences may have."""
    depths = [*(1 << power for power in range((most - 1).bit_length())), most]
    return [depth for depth in depths if batch * (depth + 1) <= MAX_VERIFIED_TOKENS]


def batch_for(sequences: int) -> int | None:
    return BATCHES[bisect_left(BATCHES, sequences)] if sequences <= BATCHES[-1] else None


class Load(NamedTuple):
    """What decides how long a step takes, beside its depth."""

    batch: int
    shaped: bool  # some request is, so the host has a part in the step


class Choice(NamedTuple):
    depth: int  # 0 is a plain step
    load: Load
    sequences: int
    best_rate: float = 0  # in a trial: the tokens a second that it forgoes


class Pace:
    def __init__(self, most: int) -> None:
        self._depths = {batch: [0, *depths_for(most, batch)] for batch in BATCHES}
        self._seconds: dict[tuple[Load, int], float] = {}  # by load and depth
        self._timed_at: dict[tuple[Load, int], int] = {}
        self._steps = 0
        # For each place in a chain: how often all before it were accepted, and how often it was too.
        self._reached, self._accepted = [0.0] * most, [0.0] * most
        self._debt = 0.0  # seconds
        self._trial: list[int] = []  # the depths of its remaining steps

    def choose(self, load: Load, sequences: int) -> Choice:
        """What seems best now. A trial goes on only once `launched` has heard of its step."""
        depths = self._depths[load.batch]
        if (load, 0) not in self._seconds:
            return Choice(0, load, sequences)
        rates, gain, chance = {}, 0.0, 1.0
        for depth in range(depths[-1] + 1):
            if seconds := self._seconds.get((load, depth)):
                rates[depth] = sequences * (1 + gain) / seconds
            if depth < depths[-1]:
                chance *= self._accepted[depth] / self._reached[depth] if self._reached[depth] else 0
                gain += chance
        best = max(rates, key=rates.__getitem__)
        if not self._trial and not self._debt and len(depths) > 1:
            others = (depth for depth in reversed(depths) if depth != best)
            stalest = min(others, key=lambda depth: self._timed_at.get((load, depth), 0))
            self._trial = [-1] + [stalest] * TRIAL_STEPS  # the way back is part of its cost
        if not self._trial:
            return Choice(best, load, sequences)
        depth = self._trial[-1] if self._trial[-1] in depths else best
        return Choice(depth, load, sequences, rates[best])

    def launched(self, choice: Choice) -> None:
        if choice.best_rate:
            self._trial.pop()

    def record(self, choice: Choice, seconds: float, steady: bool, runs: Sequence[tuple[int, int]]) -> None:
        """A step is `steady` if it followed its like. A run is a sequence's drafts, and those accepted."""
        self._steps += 1
        if steady:
            key = choice.load, choice.depth
            known = self._seconds.get(key, seconds)
            # One stall must not count against a depth for long, or for it by making the plain step look slow.
            self._seconds[key] = known + TIMING_WEIGHT * (min(seconds, 1.5 * known) - known)
            if seconds < known / 2:
                self._seconds[key] = seconds
            self._timed_at[key] = self._steps
        for place in range(choice.depth):
            if reached := sum(accepted >= place < drafts for drafts, accepted in runs):
                self._reached[place] = MEMORY * self._reached[place] + reached
                self._accepted[place] = MEMORY * self._accepted[place] + sum(n > place for _, n in runs)
        if choice.best_rate:
            tokens = choice.sequences + sum(accepted for _, accepted in runs)
            self._debt += max(seconds - tokens / choice.best_rate, LEAST_TRIAL_LOSS * seconds)
        self._debt = max(0.0, self._debt - TRIAL_SHARE * seconds)
