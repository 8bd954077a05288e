"""The retry budget: whether a request goes on after a failed attempt, and its error if not. No I/O, no clock.

A failure's code chooses the client's message. A worker's own text may name addresses, pods and libraries, so
a client hears it only if it is about the request.
"""

import math
from typing import NamedTuple

from baton_runtime.api.errors import ApiError, unavailable
from baton_runtime.load import Role

# A request is a suspect after that many deaths within that many tokens of its output.
SUSPICIOUS = ((2, 0), (3, 16), (4, math.inf))
CLEARING_TOKENS = 8  # more than a first token, since what kills a worker may be in the decode steps
MAX_DEATHS = 5
MAX_FAILED_HANDOFFS = 2

DEATHS: dict[str, Role] = {"decode_lost": "decode", "prefill_lost": "prefill"}
_EXPLANATIONS = {
    "overloaded": "a worker's queue was full",
    "draining": "a worker shut down",
    "decode_lost": "a decode worker died",
    "prefill_lost": "a prefill worker died",
    "handoff": "the prompt's KV did not arrive",
    "adapter": "a worker lacked its version of the adapter",
}
# OpenAI's clients repeat a request after a 5xx unless they are told not to.
_FINAL = {"x-should-retry": "false"}


class _WorkerDeath(NamedTuple):
    role: Role
    generated: int  # the length of the output
    was_only_request: bool  # the worker had no other request


class RetryBudget:
    """The failed attempts of one choice. A cause is a `Failure`'s code, or `decode_lost`."""

    def __init__(self, grammar_field: str | None = None) -> None:
        self.grammar_field = grammar_field  # the `param` of the error for a grammar that fails on a worker
        self._deaths: list[_WorkerDeath] = []
        self._suspicious: list[_WorkerDeath] = []
        self._handoffs: list[int] = []
        self._last = "none has been tried"

    def suspected_roles(self, generated: int) -> set[Role]:
        """The roles whose workers this request is suspected of killing, at that length of its output."""
        if self._suspicious and generated < self._suspicious[-1].generated + CLEARING_TOKENS:
            return {death.role for death in self._suspicious}
        return set()

    def add(
        self, cause: str, message: str, *, generated: int, was_delivered: bool, was_only_request: bool
    ) -> None:
        """Raise the client's error if this is the end. `was_delivered`: the worker may have seen it."""
        if cause == "invalid":
            raise ApiError(400, "rejected_by_worker", message)
        if cause == "grammar":
            raise ApiError(400, "invalid_schema", message, param=self.grammar_field)
        if cause == "non_finite":
            fact = "the model's logits for this request were NaN or infinite"
            advice = "its weights may be damaged, or its activations overflow its dtype"
            raise ApiError(500, "non_finite_logits", f"{fact}; {advice}", headers=_FINAL)
        if cause == "mismatch":
            fact = "a decode and a prefill worker differ in their model, transport, secret or version"
            raise ApiError(502, "worker_mismatch", f"{fact}; see the router's log", headers=_FINAL)
        self._last = _EXPLANATIONS[cause]
        if cause == "handoff":
            self._handoffs.append(generated)
            if (tries := self._handoffs.count(generated)) > MAX_FAILED_HANDOFFS:
                raise ApiError(502, "handoff_failed", f"{self._last} in {tries} tries; see the router's log")
        if cause in DEATHS and was_delivered:
            self._add_death(_WorkerDeath(DEATHS[cause], generated, was_only_request))

    def why_unrouted(self, seconds: float, generated: int) -> ApiError:
        """The client's error when no worker was found in that time."""
        if self.suspected_roles(generated):
            return self._workers_died(f"no spare one came up within {seconds:g} s to try it on")
        return unavailable(f"no worker took this request within {seconds:g} s; {self._last}")

    def _add_death(self, death: _WorkerDeath) -> None:
        in_quarantine = death.role in self.suspected_roles(death.generated)
        self._deaths.append(death)
        self._suspicious = []
        for count, tokens in SUSPICIOUS:
            if (
                len(latest := self._deaths[-count:]) == count
                and death.generated - latest[0].generated <= tokens
            ):
                self._suspicious = latest
        only_suspect = self._suspicious and all(death.was_only_request for death in self._suspicious)
        if in_quarantine or only_suspect or len(self._deaths) == MAX_DEATHS:
            raise self._workers_died("it is not tried again")

    def _workers_died(self, outcome: str) -> ApiError:
        message = f"{len(self._deaths)} workers died while they had this request, and {outcome}"
        return ApiError(500, "workers_died", message, headers=_FINAL)
