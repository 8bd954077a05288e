"""A request as one worker sees it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from baton_runtime.protocol.block_hash import keyed, salted
from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import Logprob, SamplingParams
from baton_runtime.protocol.variants import marked, variant_of
from baton_runtime.scheduler.output import ExtraOutput


class RequestStatus(Enum):
    WAITING = auto()  # holds no pages
    RECEIVING = auto()  # holds pages that a handoff fills
    RUNNING = auto()
    PREEMPTED = auto()  # waits again once nothing pins it
    ENDED = auto()  # gives up its pages once nothing pins it


@dataclass(slots=True)
class PromptLogprobs:
    """The log-probabilities of a prompt. Position i gives that of `targets[i]`, the token after it."""

    top: int
    targets: list[int]
    scores: list[Logprob] = field(default_factory=list)

    def record(self, start: int, scores: list[Logprob]) -> None:
        self.scores[start : start + len(scores)] = scores


@dataclass(slots=True, eq=False)
class Request:
    tokens: list[int]  # the prompt, then the output so far
    prompt_length: int
    params: SamplingParams | None  # None on a prefill worker, which only computes KV
    limit: int  # the number of positions that will ever need KV
    shaped: bool = False  # it needs more of the engine than the sampling kernel
    scoring: PromptLogprobs | None = None
    counted: bool = True  # False for a probe, which leaves no trace in counters or in the prefix cache
    images: tuple[Image, ...] = ()
    variant: int = 0  # see variants.py
    cache_salt: bytes = b""

    state: RequestStatus = RequestStatus.WAITING
    finish: Literal["stop", "length"] | None = None
    extra: ExtraOutput | None = None  # what came with its latest tokens
    grown: int = 1  # how many tokens its latest step gave it
    dp_rank: int = 0  # whose row and pages it has, for as long as it has any
    row: int = -1  # its place in the engine's per-request tables
    pages: list[int] = field(default_factory=list)
    path: list[int] = field(default_factory=list)  # the prefix cache's nodes that it holds
    pages_sent: int = 0  # how many of `pages` the engine knows
    cached: int = 0  # positions that the prefix cache supplied
    num_scheduled_tokens: int = 0  # positions whose KV is there, or will be after the steps in flight
    num_computed_tokens: int = 0  # positions whose KV is there
    undrafted: int | None = None  # from this position on, the drafter's KV is missing or wrong
    plain_until: int = 0  # before this position it decodes, in pages that the engine knows
    pins: int = 0  # steps and copies in flight that touch its pages

    @classmethod
    def to_generate(
        cls,
        prompt: list[int],
        output: list[int],
        params: SamplingParams,
        context_length: int,
        rope_switch: int = 0,
    ) -> "Request":
        length = min(len(prompt) + params.max_tokens, context_length)
        limit = length - 1 if params.max_tokens else length
        request = cls(prompt + output, len(prompt), params, limit, _is_shaped(params))
        request.variant = variant_of(params.adapter, len(request.tokens), rope_switch)
        request.cache_salt = params.cache_salt
        if len(request.tokens) <= rope_switch < limit:  # it must then be computed again, as a long one
            request.limit = rope_switch
        if params.prompt_logprobs is not None and not output:
            request.scoring = PromptLogprobs(params.prompt_logprobs, prompt[1:])
        return request

    @classmethod
    def to_prefill(cls, tokens: list[int]) -> "Request":
        return cls(tokens, len(tokens), None, limit=len(tokens))

    @property
    def keys(self) -> list[int]:
        """What the prefix cache knows its tokens by."""
        return salted(marked(keyed(self.tokens, self.images), self.variant), self.cache_salt)

    @property
    def needs_encoder(self) -> bool:
        return bool(self.images) and self.images[-1].end > self.num_computed_tokens

    @property
    def reusable(self) -> int:
        """How many positions may come from the prefix cache. One whose logits are needed may not."""
        if not self.counted:
            return 0
        if self.scoring and len(self.scoring.scores) < len(self.scoring.targets):
            return len(self.scoring.scores)
        return len(self.tokens) - 1 if self.params else len(self.tokens)


def _is_shaped(params: SamplingParams) -> bool:
    penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    narrowed = params.min_tokens or params.min_p or params.logit_bias or params.grammar is not None
    return bool(penalized or narrowed or params.embed or params.top_logprobs is not None)


def find_fault(tokens: list[int], most: int, vocab_size: int) -> str | None:
    """Why a worker that takes `most` tokens cannot compute these, or None."""
    if not tokens:
        return "the prompt is empty"
    if len(tokens) > most:
        return f"the prompt has {len(tokens)} tokens, and this worker takes at most {most}"
    return find_unknown(tokens, vocab_size)


def find_unknown(tokens: Iterable[int], vocab_size: int) -> str | None:
    if (largest := max(tokens, default=0)) >= vocab_size:
        return f"token id {largest} is outside the vocabulary of {vocab_size}"
    return None
