"""A worker's capacity, once the options' defaults are resolved against the model and the device."""

from dataclasses import dataclass

from baton_runtime.protocol.images import ImageRules


@dataclass(frozen=True)
class EngineLimits:
    vocab_size: int
    context_length: int  # never more than the pages hold, so a request alone always fits
    pages: int
    page_size: int
    max_running: int
    max_queued: int
    chunk_tokens: int
    generates: bool = True  # False for a model without a head, which only embeds
    images: ImageRules | None = None
    drafts: int = 0  # the most that a step verifies for one request
    drafter_can_skip: bool = (
        False  # plain steps may leave it out, since it can catch up from the tokens alone
    )
    adapters: tuple[str, ...] = ()
    rope_switch: int = 0  # a sequence of more tokens is of the LONG variant; 0 is never
