"""One of a request's answers: what a worker is asked for, and how its tokens are read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import RequestOutput, SamplingParams


@dataclass(slots=True)
class Delta:
    """What is new of one choice, or, once `add` has joined them, all of it."""

    index: int
    events: list[Any]
    logprobs: list[Any] | None = None  # None unless asked for
    finish: str | None = None

    def add(self, later: "Delta") -> None:
        self.events += later.events
        if self.logprobs is not None:
            self.logprobs += later.logprobs or []
        self.finish = later.finish


class Choice(ABC):
    """Choices with the same prompt are neighbours, and the first of them `opens_prompt`."""

    images: tuple[Image, ...] = ()

    def __init__(self, index: int, prompt: list[int], params: SamplingParams, opens_prompt: bool) -> None:
        self.index, self.prompt, self.params, self.opens_prompt = index, prompt, params, opens_prompt
        self.tokens = 0  # generated, up to the one that ended it
        self.thinking_tokens = 0

    @abstractmethod
    def read(self, output: RequestOutput) -> Delta:
        """The last `Delta` has `finish`. That may be before the worker's last output, at a stop string."""
