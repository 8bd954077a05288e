"""The interface of an API route: a body type, and a function from a body to a `RequestPlan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from msgspec.json import encode

from baton_runtime.api.bodies import RequestBody
from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.openai.choices import ChoiceDelta, RequestChoice


class TokenUsage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0

    def as_json(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


class ApiReply(ABC):
    id: str | None = None  # as the client sees it, on the routes that have one

    def set_system_fingerprint(self, value: str) -> None:  # noqa: B027
        """For all that it writes from now on, if its route has that field."""

    @abstractmethod
    def whole(self, answers: list[ChoiceDelta], usage: TokenUsage) -> bytes:
        """The JSON body, from each choice's joined deltas."""


class PrecomputedReply(ApiReply):
    def __init__(self, value: object) -> None:
        self._body = encode(value)

    def whole(self, answers: list[ChoiceDelta], usage: TokenUsage) -> bytes:
        return self._body


class StreamingReply(ApiReply):
    """Can also be server-sent events: `opening`, any number of `update`s, and `closing` or `failure`."""

    # An event that clients ignore, even before `opening`. If there is one, it keeps a silent stream open.
    ping = b""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def update(self, delta: ChoiceDelta) -> bytes: ...

    @abstractmethod
    def closing(self, usage: TokenUsage) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


class ServedModel(NamedTuple):
    name: str
    model: ModelFrontend
    context_lengths: Collection[int]  # of the workers, which differ while a change of it rolls out
    fetched: Mapping[str, bytes] = {}  # the request's remote images, by URL
    scope: bytes | None = None  # of the token cache: the request's tenant and salt


class RequestPlan(NamedTuple):
    choices: list[RequestChoice]  # none, if the router answers alone
    reply: ApiReply

    def usage(self) -> TokenUsage:
        """So far. Each prompt counts once, however many choices it has."""
        return TokenUsage(
            prompt_tokens=sum(len(choice.prompt) for choice in self.choices if choice.opens_prompt),
            completion_tokens=sum(choice.tokens for choice in self.choices),
            cached_tokens=sum(choice.cached_tokens for choice in self.choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in self.choices),
        )


class ApiEndpoint(NamedTuple):
    summary: str
    body: type[RequestBody]
    # Takes an instance of `body`. It may run in a thread, and raises nothing but `ApiError`.
    plan: Callable[[Any, ServedModel], RequestPlan]
