"""What a route is to the router: a type of body, and a function from one to a `Plan`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from baton_runtime.api.bodies import Body
from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import Model
from baton_runtime.api.openai.choices import Choice, Delta


class Usage(NamedTuple):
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


class Reply(ABC):
    @abstractmethod
    def whole(self, answers: list[Delta], usage: Usage) -> bytes:
        """The JSON body, from each choice's joined deltas."""


class StreamingReply(Reply):
    """Can also be server-sent events: `opening`, any number of `update`s, and `closing` or `failure`."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def update(self, delta: Delta) -> bytes: ...

    @abstractmethod
    def closing(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, error: ApiError) -> bytes: ...


class Served(NamedTuple):
    name: str
    model: Model
    context_lengths: Collection[int]  # of the workers, which differ while a change of it rolls out
    fetched: Mapping[str, bytes] = {}  # the request's remote images, by URL


class Plan(NamedTuple):
    choices: list[Choice]  # none, if the router answers alone
    reply: Reply


class Endpoint(NamedTuple):
    summary: str
    body: type[Body]
    # Takes an instance of `body`. It may run in a thread, and raises nothing but `ApiError`.
    plan: Callable[[Any, Served], Plan]
