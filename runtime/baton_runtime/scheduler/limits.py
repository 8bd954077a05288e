"""A worker's limits, once the options' defaults are resolved against the model and the device."""

from dataclasses import dataclass

from baton_runtime.kv_cache.spec import CacheKind, FullAttention, SlidingWindow
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.images import ImageRules


@dataclass(frozen=True)
class EngineLimits:
    vocab_size: int
    context_length: int  # never more than the pages can run, so a request alone always fits
    pages: int  # each holds `page_size` tokens of one cache group
    page_size: int
    max_running: int
    max_queued: int
    chunk_tokens: int
    generates: bool = True  # False for a model without a language-model head, which only embeds
    images: ImageRules | None = None
    drafts: int = 0  # the most draft tokens that a step verifies for one request
    drafter_can_skip: bool = False  # its KV can be backfilled from the tokens alone
    adapter_bytes: int = 0  # of the pool of LoRA adapters on each rank
    rope_switch: int = 0  # a sequence of more tokens is of the LONG variant; 0 is never
    cache_kinds: tuple[CacheKind, ...] = (FullAttention(),)  # which positions each cache group keeps
    states: int = 0  # state slots, for requests and snapshots; 0 for a model without recurrent layers

    def __post_init__(self) -> None:
        # A prompt that others have passed is owed half of a step, which must hold an image.
        if self.chunk_tokens < 2 * self.whole_image_tokens:
            raise ConfigurationError(
                f"--chunked-prefill-size {self.chunk_tokens} is less than twice an image's "
                f"{self.whole_image_tokens} tokens, which this model computes in one step"
            )

    @property
    def whole_image_tokens(self) -> int:
        """Of an image that no chunk may end inside, or 0 if chunks may end anywhere."""
        return self.images.largest if self.images and self.images.bidirectional else 0

    @property
    def held_kinds(self) -> tuple[CacheKind, ...]:
        """What a request must be able to hold at once: each window, and beside it a whole image."""
        more = self.whole_image_tokens
        return tuple(
            SlidingWindow(k.size + more) if isinstance(k, SlidingWindow) else k for k in self.cache_kinds
        )

    @property
    def has_only_windows(self) -> bool:
        """Whether no layer keeps all positions, so that a prefix's end may be all there is of it."""
        return FullAttention() not in self.cache_kinds
