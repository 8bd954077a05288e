"""A request as one worker sees it."""

from collections.abc import Collection
from dataclasses import InitVar, dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from baton_runtime.kv_cache.manager import RequestKV
from baton_runtime.kv_cache.prefix_hashes import PrefixHashes
from baton_runtime.live_config import DEFAULT_TPOT_SECONDS
from baton_runtime.protocol.block_hash import salt_with_adapter
from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import FairShare, Logprob, SamplingParams
from baton_runtime.protocol.token_ids import first_unknown
from baton_runtime.protocol.variants import variant_of

if TYPE_CHECKING:
    from baton_runtime.scheduler.accounts import Flow


class RequestStatus(Enum):
    WAITING = auto()  # holds no pages
    PARKED = auto()  # likewise, and is out of the queue until its LoRA adapter is in the pool
    LOADING = auto()  # holds pages that a KV connector fills
    RUNNING = auto()
    PREEMPTED = auto()  # waits again once nothing pins it
    ENDED = auto()  # gives up its pages once nothing pins it


class PrefillHint(NamedTuple):
    """The prefill worker that the router suggests for a request."""

    address: str | None = None
    avoid: bool = (
        False  # it is overloaded, or has failed this request, so go there only if there is no choice
    )
    lacks_adapter: bool = False  # it has said so, which leaves no choice but to compute the prompt here
    is_one_of_several: bool = False  # a later request may go to another


NO_PREFILL = PrefillHint()
DEFAULT_SHARE = FairShare()


@dataclass(slots=True)
class PromptLogprobs:
    """The logprobs of a prompt so far. Position i gives that of `targets[i]`, the token after it."""

    top: int
    targets: list[int]
    logprobs: list[Logprob] = field(default_factory=list)

    def record(self, start: int, logprobs: list[Logprob]) -> None:
        self.logprobs[start : start + len(logprobs)] = logprobs


class _StepSlots:
    """What every step touches of a request. A base's slots lie together, in two of the CPU's cache lines."""

    __slots__ = (
        "decodes_until",
        "num_computed_tokens",
        "num_scheduled_tokens",
        "pins",
        "row",
        "stop_token_ids",
        "tokens",
    )


@dataclass(slots=True, eq=False)
class Request(_StepSlots):
    tokens: list[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    params: SamplingParams | None  # None on a prefill worker, which only computes KV
    max_kv_tokens: int  # the number of positions that will ever need KV
    images: tuple[Image, ...] = ()
    variant: int = 0  # its RoPE factors; see protocol/variants.py
    cache_salt: bytes = b""
    prompt_logprobs: PromptLogprobs | None = None
    is_probe: bool = False  # a health check, which leaves no trace in counters or in the prefix cache
    prefill: PrefillHint = NO_PREFILL
    keep_from: InitVar[dict[int, int] | None] = None  # as in `RequestKV`
    share: FairShare = DEFAULT_SHARE
    tpot_seconds: float = DEFAULT_TPOT_SECONDS
    is_refusable: bool = False  # a full queue may refuse it, until it is first admitted
    adapter_id: str = ""  # as in `SamplingParams`
    needs_logits_processing: bool = field(init=False)
    stop_token_ids: Collection[int] = field(init=False)  # those of `params`, which each step reads

    # Only the scheduler writes the rest.
    kv: RequestKV = field(init=False)
    status: RequestStatus = RequestStatus.WAITING
    finish: Literal["stop", "length"] | None = None
    dp_rank: int = 0  # whose row and pages it has, for as long as it has any
    row: int = -1  # its slot in the model runner's per-request tables
    adapter_slot: int = 0  # its adapter's in the pool, while it pins that
    is_new: bool = True  # the model runner has not been told of it since it got that row
    num_cached_tokens: int = 0  # positions that the prefix cache supplied, from any tier
    num_host_tokens: int = 0  # those of them that it loaded from host memory
    num_store_tokens: int = 0  # and from the store
    num_scheduled_tokens: int = 0  # positions whose KV is there, or will be after the steps in flight
    num_computed_tokens: int = 0  # positions whose KV is there
    draft_kv_gap: int | None = None  # from this position on, the drafter's KV is missing or wrong
    # Below this position, a decode needs no new page and cannot end by length: the scheduler's fast path.
    decodes_until: int = 0
    pins: int = 0  # steps, copies and loads in flight that touch its pages
    flow: "Flow" = field(init=False, repr=False)  # its accounts, from when it is added
    num_charged_tokens: int = 0  # of `tokens`, those that its accounts have paid for or got from the cache
    admitted_with: int = 0  # the length of `tokens` at its latest admission
    yields: bool = False  # it is a batch request, and it is not its turn
    keeps_pages: bool = False  # it is a batch request that was starved, and this is its turn
    may_preempt: bool = True
    passed_by: float = 0  # the weighted tokens of the short prompts that went first while it was the head

    def __post_init__(self, keep_from: dict[int, int] | None) -> None:
        self.stop_token_ids = self.params.stop_token_ids if self.params else ()
        self.needs_logits_processing = self.params is not None and _needs_logits_processing(self.params)
        salt = salt_with_adapter(self.cache_salt, self.adapter_id)
        hashes = PrefixHashes(self.tokens, self.images, self.variant, salt)
        self.kv = RequestKV(None if self.is_probe else hashes, keep_from or {})

    @classmethod
    def for_generation(
        cls,
        prompt: list[int],
        output: list[int],
        params: SamplingParams,
        context_length: int,
        rope_switch: int = 0,
        images: tuple[Image, ...] = (),
        is_probe: bool = False,
        prefill: PrefillHint = NO_PREFILL,
    ) -> Self:
        tokens, length = prompt + output, min(len(prompt) + params.max_tokens, context_length)
        max_kv_tokens = length - 1 if params.max_tokens else length
        # Past the switch, it must be computed again with LongRoPE's long factors.
        if len(tokens) <= rope_switch < max_kv_tokens:
            max_kv_tokens = rope_switch
        logprobs = None
        if params.prompt_logprobs is not None and not output:
            logprobs = PromptLogprobs(params.prompt_logprobs, prompt[1:])
        variant = variant_of(0, len(tokens), rope_switch)
        return cls(
            tokens,
            len(prompt),
            params,
            max_kv_tokens,
            images,
            variant,
            params.cache_salt,
            logprobs,
            is_probe,
            prefill,
            adapter_id=params.adapter_id,
        )

    @property
    def num_reusable_tokens(self) -> int:
        """How many positions may come from the prefix cache. One whose logits are needed may not."""
        if (wanted := self.prompt_logprobs) and len(wanted.logprobs) < len(wanted.targets):
            return len(wanted.logprobs)
        return len(self.tokens) - 1 if self.params else len(self.tokens)


def _needs_logits_processing(params: SamplingParams) -> bool:
    """Whether it asks for more than the sampling kernel does."""
    penalized = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
    narrowed = params.min_tokens or params.min_p or params.logit_bias or params.grammar is not None
    return bool(penalized or narrowed or params.bad_words or params.embed or params.top_logprobs is not None)


def check_prompt(tokens: list[int], most: int, vocab_size: int) -> str | None:
    """Why a worker that takes `most` tokens cannot compute these, or None."""
    if not tokens:
        return "the prompt is empty"
    if len(tokens) > most:
        return f"the prompt has {len(tokens)} tokens, and this worker takes at most {most}"
    return check_token_ids(tokens, vocab_size)


def check_token_ids(tokens: Collection[int], vocab_size: int) -> str | None:
    if (unknown := first_unknown(tokens, vocab_size)) is not None:
        return f"token id {unknown} is outside the vocabulary of {vocab_size}"
    return None
