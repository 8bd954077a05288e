"""Failures to apply a spec, and the back-off before the next attempt.

No watch event says that somebody else's object has gone, or that an admission policy has changed. So the
operator has to try again by itself.
"""

from baton_operator.api.spec import SpecError
from baton_operator.controller.kube import KubeError
from baton_operator.controller.writer import NameTaken
from baton_operator.observe.failures import FailureReason

FIRST_BACKOFF_SECONDS = 2
MAX_BACKOFF_SECONDS = {"InvalidSpec": 60, "NameTaken": 5, "ApplyFailed": 60}


def failure_of(error: SpecError | NameTaken | KubeError) -> FailureReason:
    reason = {SpecError: "InvalidSpec", NameTaken: "NameTaken"}.get(type(error), "ApplyFailed")
    return FailureReason(reason, str(error))


def is_race(error: Exception) -> bool:
    """Whether the write met a concurrent change or a rate limit, which a plain retry gets past."""
    return isinstance(error, KubeError) and error.status in (404, 409, 429)


class ApplyBackoff:
    """For one generation of a spec."""

    def __init__(self) -> None:
        self._failure: FailureReason | None = None
        self._retry_at: float | None = None
        self._seconds: float = FIRST_BACKOFF_SECONDS

    def record(self, failure: FailureReason) -> None:
        self._failure, self._retry_at = failure, None

    def failure(self, now: float) -> FailureReason | None:
        """The recorded failure, until it is time to try again.

        The back-off starts at the first call, so the failure reaches the status however long the queue is.
        """
        if not self._failure:
            return None
        if self._retry_at is None:
            self._retry_at = now + self._seconds
            self._seconds = min(2 * self._seconds, MAX_BACKOFF_SECONDS[self._failure.reason])
        elif now >= self._retry_at:
            self._failure = self._retry_at = None
        return self._failure

    def seconds_left(self, now: float) -> float:
        return float("inf") if self._retry_at is None else self._retry_at - now
