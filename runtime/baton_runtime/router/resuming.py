"""Whether a request goes on after an attempt has failed. No I/O and no clock."""

from baton_runtime.api.errors import ApiError

MAX_DEATHS = 2
MAX_FAILED_HANDOFFS = 2

# OpenAI's clients repeat a request after a 5xx unless they are told not to.
_FINAL = {"x-should-retry": "false"}


class Setbacks:
    """What has gone wrong for one request. A cause is a `Failure`'s code, or `decode_lost`."""

    def __init__(self) -> None:
        self._deaths: list[int] = []  # the length of the output at each
        self._handoffs: list[int] = []

    def add(self, cause: str, message: str, *, generated: int, reached: bool) -> None:
        """Raise the client's error if this is the end. `reached`: the worker may have seen the request."""
        if cause == "invalid":
            raise ApiError(400, "rejected_by_worker", message)
        if cause == "grammar":
            raise ApiError(400, "invalid_schema", message)
        if cause == "mismatch":
            raise ApiError(502, "worker_mismatch", message, headers=_FINAL)
        if cause == "handoff":
            self._handoffs.append(generated)
            if self._handoffs.count(generated) > MAX_FAILED_HANDOFFS:
                raise ApiError(502, "handoff_failed", message)
        if cause in ("decode_lost", "prefill_lost") and reached:
            self._deaths.append(generated)
            if len(self._deaths) > MAX_DEATHS or self._deaths.count(generated) > 1:
                fact = (
                    f"{len(self._deaths)} workers died while they had this request, so it is not tried again"
                )
                raise ApiError(500, "workers_died", f"{fact}; the last: {message}", headers=_FINAL)
