"""What one request holds of its tenant's limits."""

from typing import Protocol

from baton_runtime.api.endpoint import RequestPlan


class Spending(Protocol):
    """What a request has used so far, as its `RequestStats` say."""

    completion_tokens: int
    last_token_at: float | None

    @property
    def served_prompt_tokens(self) -> int: ...


class Allowance:
    """This one is for tenants without limits. `enter` and `reserve` raise the 429."""

    async def enter(self, body_bytes: int) -> None:
        """Counts a new request against `concurrentRequests`."""

    def resume(self) -> None:
        """In place of `enter`, for a request that another router has admitted. It is never refused."""

    async def reserve(self, plan: RequestPlan, spending: Spending) -> None:
        """Counts the request against `tokensPerMinute`: by an estimate now, and by `spending` later."""

    def hand_on(self) -> "Allowance":
        """For a background response, which outlives its request. Closing this one then frees nothing."""
        return self

    def headers(self, *, anthropic: bool) -> list[tuple[bytes, bytes]]:
        return []

    def close(self) -> None:
        """It may be called again."""


UNLIMITED = Allowance()
