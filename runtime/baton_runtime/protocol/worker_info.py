"""What a worker's bootstrap server says of it. These evolve like messages, by adding fields with defaults."""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, field

from baton_runtime.determinism import OF_EARLIER_RELEASE
from baton_runtime.load import Role
from baton_runtime.protocol.images import ImageRules
from baton_runtime.protocol.messages import Count, WorkerFeature


class KVRegion(Struct, frozen=True):
    """One named part of the KV cache: `width` values for each token, layer and head.

    Layers and heads are half-open ranges in the whole model, whichever rank holds them. Only the layers of
    its cache group count.
    """

    name: str
    layers: tuple[int, int]
    heads: tuple[int, int]
    width: int
    dtype: str  # torch's name for it
    group: Count = 0
    is_state: bool = False  # a request has it once, as if it were a single token in a page of its own

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.layers[1] - self.layers[0], self.heads[1] - self.heads[0], self.width

    @property
    def token_bytes(self) -> int:
        layers, heads, width = self.shape
        return layers * heads * width * int(re.findall(r"\d+", self.dtype)[0]) // 8

    def bytes_for(self, tokens: int) -> int:
        return self.token_bytes * (1 if self.is_state else tokens)


class StagingEndpoint(Struct, frozen=True):
    """Where a rank's staging memory is. Only the named transport can interpret the rest."""

    transport: str
    address: str
    base: int
    size: int
    rdma_address: str = ""  # Mooncake's, whose `address` is for TCP. Either may be empty.
    gate_port: int = 0  # where a peer on another host takes its pass


class RankInfo(Struct, frozen=True):
    regions: tuple[KVRegion, ...]
    staging: StagingEndpoint | None  # None if nobody can read from it
    slot_tokens: Annotated[int, Meta(ge=1)]  # a staging slot has room for the KV of this many
    dp_rank: Count = field(name="lane")
    slot_state_bytes: Count = 0  # or for this much of a state

    @property
    def slot_bytes(self) -> int:
        token_bytes = sum(region.token_bytes for region in self.regions if not region.is_state)
        return max(self.slot_tokens * token_bytes, self.slot_state_bytes)


class WorkerInfo(Struct, frozen=True):
    """What stays the same for as long as a worker process lives."""

    version: int
    incarnation: str
    role: Role
    fingerprint: str  # weights, KV format and `TokenizerFiles`
    message_port: int
    pod: str
    pid: int
    device: str
    attention_backend: str
    transport: str
    needs_prefill: bool  # a decode worker with `disaggregate: always`
    context_length: int  # prompt and output together; never more than the KV pool can run
    vocab_size: int
    page_size: int
    pages_total: int  # here, a page has its tokens in every layer
    block_tokens: int  # the block size of this worker's `prefix_hashes`
    max_running: int
    max_queued: int
    ranks: tuple[RankInfo, ...]
    adapters: tuple[str, ...] = ()  # of a release without `loads_adapters`, which has no others
    rope_switch: int = 0  # as in `variant_of`
    salts_cache: bool = False  # it honours `SamplingParams.cache_salt`, which 0.1.0 would ignore
    caches_windows: bool = False  # all its layers have a window, so it may hold a prefix's end alone
    bans_words: bool = False  # it honours `SamplingParams.bad_words`
    ranks_logprobs: bool = False  # it reports `Logprob.rank`
    states_total: int = 0  # state slots; 0 for a model without recurrent layers
    shares_fairly: bool = False  # it honours `FairShare`, so its full queue may take a lighter user's request
    loads_adapters: bool = False  # it takes `SetAdapters` and `AdapterDemand`
    adapter_bytes: int = 0  # of its pool, on each rank
    reads_prefixes: bool = False  # a prefill worker that knows `AnnounceRanks`
    model_commit: str = ""  # of a model from the Hub, or its digest in a store
    weights: str = ""  # the hash of the checkpoint's tensors, whatever they are converted to
    model_impl: str = "baton"  # or `transformers`, for the fallback
    quantized: bool = False  # its weights, or the tokens that it sends to experts
    store_id: str = ""  # workers with the same one can load what each other wrote to the store; empty if none
    numerics: str = ""  # this and the next are as in `WorkerNumerics`
    nondeterminism: str = OF_EARLIER_RELEASE

    def lacks(self, features: Iterable[WorkerFeature]) -> list[WorkerFeature]:
        """Those that its release would ignore. A prefill worker samples nothing."""
        has = {
            "cache_salt": self.salts_cache,
            "bad_words": self.bans_words or self.role == "prefill",
            "prompt_logprobs": self.ranks_logprobs,
        }
        return [feature for feature in features if not has[feature]]


class TokenizerFiles(Struct, frozen=True):
    """What a router needs of a checkpoint. 0.1.0 sends the first two as the checkpoint has them."""

    tokenizer: str  # as transformers built it, in the form of tokenizer.json
    tokenizer_config: str  # JSON, with the special tokens by name
    generation_config: str  # generation_config.json, or `{}`
    chat_template: str | None  # from the option or the checkpoint, whose named ones are merged
    eos_token_ids: tuple[int, ...]  # from generation_config.json, config.json and tokenizer_config.json
    model_type: str = ""  # from config.json
    tool_call_parser: str = "auto"  # the option
    reasoning_parser: str = "auto"  # the option
    pooling: str = "lasttoken"  # the mode in sentence-transformers' 1_Pooling/config.json
    images: ImageRules | None = None  # None for a model that takes only text
