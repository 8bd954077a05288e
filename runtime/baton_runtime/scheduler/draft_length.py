"""Adaptive draft length: how many draft tokens the next step verifies.

The policy times steps and counts accepted drafts, and picks the depth that gives most tokens a second. Now
and then it runs a trial, a few steps at another depth, to keep its estimates fresh.
"""

from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# Steps are timed, and padded to graphs, by these numbers of sequences on a DP rank.
BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
MAX_VERIFIED_TOKENS = 512  # a step this large is bound by arithmetic, so a draft costs as much as a token

TRIAL_SHARE = 0.01  # of the time may be lost to trying depths that do not seem best
SKIPPED_TRIAL_SHARE = 0.02  # a skipped drafter is backfilled for each trial, and is free between them
TRIAL_STEPS = 4
LEAST_TRIAL_LOSS = 0.1  # what a trial's steps are charged even if they lose nothing, to keep trials apart
ACCEPTANCE_DECAY = 0.95  # what remains of earlier acceptance after a step
TIMING_WEIGHT = 0.25
INTERRUPTION_WEIGHT = 0.02
LOW_ACCEPTANCE = 0.1  # while fewer first drafts are accepted, only the cheapest trial is made


def depths_for(most: int, batch: int) -> list[int]:
    """The numbers of drafts that a step of up to `batch` sequences may have."""
    depths = [*(1 << power for power in range((most - 1).bit_length())), most]
    return [depth for depth in depths if batch * (depth + 1) <= MAX_VERIFIED_TOKENS]


def batch_for(sequences: int) -> int | None:
    return BATCHES[bisect_left(BATCHES, sequences)] if sequences <= BATCHES[-1] else None


class BatchShape(NamedTuple):
    """What decides how long a step takes, beside its depth."""

    batch: int
    processed: bool  # some request has logits processors, so the host has a part in the step


class DraftChoice(NamedTuple):
    depth: int  # 0 is a step without drafts
    shape: BatchShape
    sequences: int
    best_rate: float = 0  # in a trial: the tokens a second that it forgoes


class StepStart(Enum):
    """How a step began, which decides what its time says."""

    STEADY = auto()  # after one of the same depth and shape
    STALLED = auto()  # a step without drafts that had to wait for one that verified
    BACKFILLING = auto()  # with a backfill of the drafter's KV
    OTHER = auto()


class DraftLengthPolicy:
    """While speculation is `paused`, only a trial resumes it, so the trials' share bounds what that costs."""

    def __init__(self, most: int, drafter_can_skip: bool = False) -> None:
        self.paused = False
        self._share = SKIPPED_TRIAL_SHARE if drafter_can_skip else TRIAL_SHARE
        self._depths = {batch: [0, *depths_for(most, batch)] for batch in BATCHES}
        self._seconds: dict[tuple[BatchShape, int], float] = {}  # by shape and depth
        self._timed_at: dict[tuple[BatchShape, int], int] = {}
        self._stalls: dict[BatchShape, float] = {}  # seconds
        self._interruptions = 0.0  # the share of steps that an ordinary one must follow, as for a prompt
        self._steps = 0
        # For each draft position: how often all before it were accepted, and how often it was too.
        self._reached, self._accepted = [0.0] * most, [0.0] * most
        self._trial_debt = 0.0  # seconds that trials have lost, which put off the next
        self._backfill_seconds = 0.0  # what drafts have yet to win back
        self._trial: list[int] = []  # the depths of its remaining steps

    def choose(self, shape: BatchShape, sequences: int) -> DraftChoice:
        """What seems best now. A trial goes on only once `launched` has heard of its step."""
        depths = self._depths[shape.batch]
        if (shape, 0) not in self._seconds:
            return DraftChoice(0, shape, sequences)
        rates = self._rates(shape, sequences)
        best = max(rates, key=rates.__getitem__)
        usual = 0 if self.paused else best
        if not self._trial and not self._trial_debt and len(depths) > 1:
            tried = best if best != usual else self._least_known(shape, best)
            self._trial = [-1] + [tried] * TRIAL_STEPS  # the way back is part of its cost
        if not self._trial:
            return DraftChoice(usual, shape, sequences)
        return DraftChoice(
            self._trial[-1] if self._trial[-1] in depths else best, shape, sequences, rates[usual]
        )

    def launched(self, choice: DraftChoice) -> None:
        self.paused = not choice.depth and (self.paused or not choice.best_rate)
        self._interruptions *= 1 - INTERRUPTION_WEIGHT
        if choice.best_rate:
            self._trial.pop()

    def interrupted(self, choice: DraftChoice) -> None:
        """The step after this one could not have drafts."""
        self._interruptions += INTERRUPTION_WEIGHT
        if choice.depth and choice.best_rate:
            self._trial_debt += self._stall(choice.shape)

    def record(
        self,
        choice: DraftChoice,
        start: StepStart,
        seconds: float,
        tokens: int,
        runs: Sequence[tuple[int, int]],
    ) -> None:
        """A run is a sequence's drafts, and those accepted."""
        self._steps += 1
        key = choice.shape, choice.depth
        known = self._seconds.get(key, seconds)
        if start is StepStart.STEADY:
            # A hiccup must not count against a depth for long, or for it by making depth 0 look slow.
            self._seconds[key] = known + TIMING_WEIGHT * (min(seconds, 1.5 * known) - known)
            if seconds < known / 2:
                self._seconds[key] = seconds
            self._timed_at[key] = self._steps
        elif start is StepStart.STALLED and key in self._seconds:
            stall = min(max(0.0, seconds - known), known)
            earlier = self._stalls.get(choice.shape, stall)
            self._stalls[choice.shape] = earlier + TIMING_WEIGHT * (stall - earlier)
        self._account(choice, start, seconds, tokens)
        for position in range(choice.depth):
            if reached := sum(accepted >= position < drafts for drafts, accepted in runs):
                self._reached[position] = ACCEPTANCE_DECAY * self._reached[position] + reached
                self._accepted[position] = ACCEPTANCE_DECAY * self._accepted[position] + sum(
                    n > position for _, n in runs
                )

    def _account(self, choice: DraftChoice, start: StepStart, seconds: float, tokens: int) -> None:
        if choice.best_rate:
            self._trial_debt += max(seconds - tokens / choice.best_rate, LEAST_TRIAL_LOSS * seconds)
        elif not choice.depth:
            self._trial_debt, self._backfill_seconds = self._trial_debt + self._backfill_seconds, 0
        elif self._backfill_seconds or start is StepStart.BACKFILLING:
            without_drafts = tokens / choice.sequences * self._seconds[choice.shape, 0]
            self._backfill_seconds = max(0.0, self._backfill_seconds + seconds - without_drafts)
        self._trial_debt = max(0.0, self._trial_debt - self._share * seconds)

    def _rates(self, shape: BatchShape, sequences: int) -> dict[int, float]:
        """Tokens a second, by the depths that have been timed."""
        rates, tokens, chance = {0: sequences / self._seconds[shape, 0]}, 1.0, 1.0
        waits = self._interruptions * self._stall(shape)
        for position in range(self._depths[shape.batch][-1]):
            chance *= self._accepted[position] / self._reached[position] if self._reached[position] else 0
            tokens += chance
            if seconds := self._seconds.get((shape, position + 1)):
                rates[position + 1] = sequences * tokens / (seconds + waits)
        return rates

    def _stall(self, shape: BatchShape) -> float:
        """How long an ordinary step waits for one that verifies. Until measured, assume a whole step."""
        return self._stalls.get(shape, self._seconds[shape, 0])

    def _least_known(self, shape: BatchShape, best: int) -> int:
        if not best and self._accepted[0] < LOW_ACCEPTANCE * self._reached[0]:
            return 1
        others = (depth for depth in reversed(self._depths[shape.batch]) if depth != best)
        return min(others, key=lambda depth: self._timed_at.get((shape, depth), 0))
