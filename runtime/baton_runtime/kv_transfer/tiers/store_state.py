"""What a replica's leader knows of the store: whether it answers, how fast it is, and what it has."""

import logging
from collections.abc import Callable, Iterable
from math import inf

from baton_runtime.protocol.messages import CacheChanges
from baton_runtime.scheduler.step_cost import StepCost

log = logging.getLogger(__name__)

RATE_DECAY = 0.8  # of a load's weight, with each later one
TIMED_BYTES = 16 << 20  # the time of less says little about the link
TIMING_SECONDS = 60.0  # then a slow store gets another try
# Loading leaves the device free, so it may take so many times as long as computing, and so many seconds more.
SLOWER_RATIO, SLOWER_SECONDS = 2, 0.25
UNKNOWN_TOKEN_SECONDS = 0.001  # what computing is taken to cost before any step has shown it


class LoadRate:
    """The tokens a second of a tier's recent loads."""

    def __init__(self) -> None:
        self.bytes = self._tokens = self._seconds = 0.0

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0

    def record(self, tokens: int, size: int, seconds: float) -> None:
        self.bytes = RATE_DECAY * self.bytes + size
        self._tokens, self._seconds = RATE_DECAY * self._tokens + tokens, RATE_DECAY * self._seconds + seconds


class StoreState:
    def __init__(self, cost: StepCost, clock: Callable[[], float]) -> None:
        self.is_up, self.failures = True, 0
        self.rate, self._timed_at = LoadRate(), -inf
        self._cost, self._clock = cost, clock
        self._changes: dict[int, bool] = {}  # block hash: whether the store has it

    def check(self, answers: list[bytes | None]) -> list[bytes]:
        """The ranks' answers to a command, or none if any rank could not reach the store."""
        given = [answer for answer in answers if answer is not None]
        was_up, self.is_up = self.is_up, len(given) == len(answers)
        if was_up and not self.is_up:
            self.failures += 1
            log.warning("the KV store does not answer, so what only it has is computed again")
        elif self.is_up and not was_up:
            log.info("the KV store answers")
        return given if self.is_up else []

    def record_load(self, tokens: int, size: int, seconds: float) -> None:
        if self._clock() - self._timed_at >= TIMING_SECONDS:
            self.rate = LoadRate()
        self.rate.record(tokens, size, seconds)
        self._timed_at = self._clock()

    def seconds_allowed(self, start: int, end: int) -> float:
        """For loading these positions, if that is to be better than computing them."""
        computing = self._cost.prompt_seconds(start, end) or (end - start) * UNKNOWN_TOKEN_SECONDS
        return SLOWER_RATIO * computing + SLOWER_SECONDS

    def is_too_slow(self, start: int, end: int) -> bool:
        if self.rate.bytes < TIMED_BYTES or self._clock() - self._timed_at >= TIMING_SECONDS:
            return False
        return end - start > self.rate.tokens_per_second * self.seconds_allowed(start, end)

    def note(self, blocks: Iterable[tuple[int, bool]]) -> None:
        """Block hashes, each with whether the store has it."""
        self._changes.update(blocks)

    def take_changes(self) -> CacheChanges:
        changes, self._changes = self._changes.items(), {}
        return CacheChanges([h for h, has in changes if has], [h for h, has in changes if not has])
