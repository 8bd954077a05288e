"""The base class of a request's choices: a prompt, its sampling parameters and a reader of its tokens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from baton_runtime.api.chat.outline import ChatOutline
from baton_runtime.api.chat.thinking_budget import ThinkingBudget
from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import RequestOutput, SamplingParams


@dataclass(slots=True)
class ChoiceDelta:
    """What is new of one choice, or, once `add` has joined them, all of it."""

    index: int
    events: list[Any]
    logprobs: list[Any] | None = None  # None unless asked for
    finish: str | None = None
    token_ids: list[int] | None = None  # likewise
    prompt_logprobs: Raw | None = None  # in the first delta of a choice that opens its prompt

    def add(self, later: "ChoiceDelta") -> None:
        self.events += later.events
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        if self.token_ids is not None:
            self.token_ids += later.token_ids or []
        self.finish = later.finish


class RequestChoice(ABC):
    """Choices with the same prompt are neighbours, and the first of them `opens_prompt`."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        params: SamplingParams,
        opens_prompt: bool,
        images: tuple[Image, ...] = (),
    ) -> None:
        self.index, self.prompt, self.params, self.opens_prompt = index, prompt, params, opens_prompt
        self.images = images
        self.outline: ChatOutline | None = None  # of a chat's first choice
        self.tokens = 0  # generated, up to the one that ended it
        self.reasoning_tokens = 0
        self.thinking_budget: ThinkingBudget | None = None
        self.stop_string: str | None = None  # the one that ended a chat's choice
        self.cached_tokens = 0  # of the prompt, for the choice that opens it; known at the first token

    @property
    def alternatives(self) -> int:
        """The most that one of its logprobs has."""
        return max(self.params.top_logprobs or 0, self.params.prompt_logprobs or 0)

    @abstractmethod
    def read(self, output: RequestOutput) -> ChoiceDelta:
        """The last delta has `finish`. At a stop string, that comes before the worker's last output."""
