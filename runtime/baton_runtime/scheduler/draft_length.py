"""How many drafts the next step verifies: as many as give most tokens a second, by what steps have taken."""

from bisect import bisect_left
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

# Steps are timed, and padded to graphs, by these numbers of sequences in a lane.
BATCHES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
MAX_VERIFIED_TOKENS = 512  # a step this large is bound by arithmetic, so a draft costs as much as a token

TRIAL_SHARE = 0.01  # of the time may be lost to trying depths that do not seem best
RESTED_TRIAL_SHARE = 0.02  # a drafter that rests must catch up for each trial, and costs nothing between them
TRIAL_STEPS = 4
LEAST_TRIAL_LOSS = 0.1  # what a trial's steps are charged even if they lose nothing, to keep trials apart
MEMORY = 0.95  # what remains of earlier acceptance after a step
TIMING_WEIGHT = 0.25
BREAK_WEIGHT = 0.02
HOPELESS = 0.1  # while fewer first drafts hold, only the cheapest trial is made


def depths_for(most: int, batch: int) -> list[int]:
    """The numbers of drafts that a step of up to `batch` sequences may have."""
    depths = [*(1 << power for power in range((most - 1).bit_length())), most]
    return [depth for depth in depths if batch * (depth + 1) <= MAX_VERIFIED_TOKENS]


def batch_for(sequences: int) -> int | None:
    return BATCHES[bisect_left(BATCHES, sequences)] if sequences <= BATCHES[-1] else None


class BatchShape(NamedTuple):
    """What decides how long a step takes, beside its depth."""

    batch: int
    shaped: bool  # some request is, so the host has a part in the step


class DraftChoice(NamedTuple):
    depth: int  # 0 is a plain step
    load: BatchShape
    sequences: int
    best_rate: float = 0  # in a trial: the tokens a second that it forgoes


class StepStart(Enum):
    """How a step began, which decides what its time says."""

    STEADY = auto()  # after its like
    STALLED = auto()  # a plain step that had to wait for a verifying one
    CATCHING_UP = auto()  # with KV that the drafter had left out
    OTHER = auto()


class DraftLengthPolicy:
    """While it is `resting`, only a trial brings drafts back, so trials' share bounds what changes cost."""

    def __init__(self, most: int, drafter_can_skip: bool = False) -> None:
        self.resting = False
        self._share = RESTED_TRIAL_SHARE if drafter_can_skip else TRIAL_SHARE
        self._depths = {batch: [0, *depths_for(most, batch)] for batch in BATCHES}
        self._seconds: dict[tuple[BatchShape, int], float] = {}  # by load and depth
        self._timed_at: dict[tuple[BatchShape, int], int] = {}
        self._stalls: dict[BatchShape, float] = {}  # seconds
        self._breaks = 0.0  # the share of steps that an ordinary one must follow, as for a prompt
        self._steps = 0
        # For each place in a chain: how often all before it were accepted, and how often it was too.
        self._reached, self._accepted = [0.0] * most, [0.0] * most
        self._debt = 0.0  # seconds, which hold up the next trial
        self._outlay = 0.0  # seconds of catching up that drafts have yet to win back
        self._trial: list[int] = []  # the depths of its remaining steps

    def choose(self, load: BatchShape, sequences: int) -> DraftChoice:
        """What seems best now. A trial goes on only once `launched` has heard of its step."""
        depths = self._depths[load.batch]
        if (load, 0) not in self._seconds:
            return DraftChoice(0, load, sequences)
        rates = self._rates(load, sequences)
        best = max(rates, key=rates.__getitem__)
        usual = 0 if self.resting else best
        if not self._trial and not self._debt and len(depths) > 1:
            tried = best if best != usual else self._least_known(load, best)
            self._trial = [-1] + [tried] * TRIAL_STEPS  # the way back is part of its cost
        if not self._trial:
            return DraftChoice(usual, load, sequences)
        return DraftChoice(
            self._trial[-1] if self._trial[-1] in depths else best, load, sequences, rates[usual]
        )

    def launched(self, choice: DraftChoice) -> None:
        self.resting = not choice.depth and (self.resting or not choice.best_rate)
        self._breaks *= 1 - BREAK_WEIGHT
        if choice.best_rate:
            self._trial.pop()

    def interrupted(self, choice: DraftChoice) -> None:
        """The step after this one could not have drafts."""
        self._breaks += BREAK_WEIGHT
        if choice.depth and choice.best_rate:
            self._debt += self._stall(choice.load)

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
        key = choice.load, choice.depth
        known = self._seconds.get(key, seconds)
        if start is StepStart.STEADY:
            # A hiccup must not count against a depth for long, or for it by making the plain step look slow.
            self._seconds[key] = known + TIMING_WEIGHT * (min(seconds, 1.5 * known) - known)
            if seconds < known / 2:
                self._seconds[key] = seconds
            self._timed_at[key] = self._steps
        elif start is StepStart.STALLED and key in self._seconds:
            stall = min(max(0.0, seconds - known), known)
            earlier = self._stalls.get(choice.load, stall)
            self._stalls[choice.load] = earlier + TIMING_WEIGHT * (stall - earlier)
        self._account(choice, start, seconds, tokens)
        for place in range(choice.depth):
            if reached := sum(accepted >= place < drafts for drafts, accepted in runs):
                self._reached[place] = MEMORY * self._reached[place] + reached
                self._accepted[place] = MEMORY * self._accepted[place] + sum(n > place for _, n in runs)

    def _account(self, choice: DraftChoice, start: StepStart, seconds: float, tokens: int) -> None:
        if choice.best_rate:
            self._debt += max(seconds - tokens / choice.best_rate, LEAST_TRIAL_LOSS * seconds)
        elif not choice.depth:
            self._debt, self._outlay = self._debt + self._outlay, 0
        elif self._outlay or start is StepStart.CATCHING_UP:
            plainly = tokens / choice.sequences * self._seconds[choice.load, 0]
            self._outlay = max(0.0, self._outlay + seconds - plainly)
        self._debt = max(0.0, self._debt - self._share * seconds)

    def _rates(self, load: BatchShape, sequences: int) -> dict[int, float]:
        """Tokens a second, by the depths that have been timed."""
        rates, tokens, chance = {0: sequences / self._seconds[load, 0]}, 1.0, 1.0
        waits = self._breaks * self._stall(load)
        for place in range(self._depths[load.batch][-1]):
            chance *= self._accepted[place] / self._reached[place] if self._reached[place] else 0
            tokens += chance
            if seconds := self._seconds.get((load, place + 1)):
                rates[place + 1] = sequences * tokens / (seconds + waits)
        return rates

    def _stall(self, load: BatchShape) -> float:
        """A prompt's own cannot be told from its time. Until a plain step has had one, assume the worst."""
        return self._stalls.get(load, self._seconds[load, 0])

    def _least_known(self, load: BatchShape, best: int) -> int:
        if not best and self._accepted[0] < HOPELESS * self._reached[0]:
            return 1
        others = (depth for depth in reversed(self._depths[load.batch]) if depth != best)
        return min(others, key=lambda depth: self._timed_at.get((load, depth), 0))
