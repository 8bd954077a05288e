"""A request as one worker sees it."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from baton_runtime.protocol import SamplingParams


class State(Enum):
    WAITING = auto()  # holds no pages
    RECEIVING = auto()  # holds pages that a handoff fills
    RUNNING = auto()
    PREEMPTED = auto()  # waits again once nothing pins it
    ENDED = auto()  # gives up its pages once nothing pins it


@dataclass(slots=True, eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    params: SamplingParams | None  # None on a prefill worker, which only computes KV
    limit: int  # the number of positions that will ever need KV

    state: State = State.WAITING
    finish: Literal["stop", "length"] | None = None
    row: int = -1  # its place in the engine's per-request tables
    pages: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)  # the prefix cache's nodes that it holds
    pages_sent: int = 0  # how many of `pages` the engine knows
    cached: int = 0  # positions that the prefix cache supplied
    scheduled: int = 0  # positions whose KV is there, or will be after the steps in flight
    committed: int = 0  # positions whose KV is there
    pins: int = 0  # steps and copies in flight that touch its pages

    @classmethod
    def to_generate(
        cls, prompt: list[int], output: list[int], params: SamplingParams, context_length: int
    ) -> "Request":
        length = min(len(prompt) + params.max_tokens, context_length)
        return cls(prompt + output, len(prompt), params, limit=length - 1)

    @classmethod
    def to_prefill(cls, tokens: list[int]) -> "Request":
        return cls(tokens, len(tokens), None, limit=len(tokens))


def find_fault(tokens: list[int], most: int, vocab_size: int) -> str | None:
    """Why a worker that takes `most` tokens cannot compute these, or None."""
    if not tokens:
        return "the prompt is empty"
    if len(tokens) > most:
        return f"the prompt has {len(tokens)} tokens, and this worker takes at most {most}"
    if (largest := max(tokens)) >= vocab_size:
        return f"token id {largest} is outside the vocabulary of {vocab_size}"
    return None
