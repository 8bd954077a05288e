"""The wire messages between routers and workers, and between the ranks of a replica.

Messages evolve by adding fields with defaults, at the end. `VERSION` changes only when that cannot work.
"""

import struct
from collections.abc import Iterator
from typing import Annotated, Literal

from msgspec import Meta, Raw, Struct, field

from baton_runtime.live_config import DEFAULT_TENANT, DEFAULT_TPOT_SECONDS, DeclaredAdapter
from baton_runtime.load import WorkerLoad
from baton_runtime.protocol.images import Image

VERSION = 1

LocalReason = Literal["cheaper", "no_prefill", "swamped", "handoff_failed"]
# The request fields that not every release's workers honour.
WorkerFeature = Literal["cache_salt", "bad_words", "prompt_logprobs"]
Count = Annotated[int, Meta(ge=0, lt=2**31)]
MAX_TOP_LOGPROBS = 20
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]

# Parts of messages


class SamplingParams(Struct, frozen=True):
    max_tokens: Annotated[int, Meta(ge=0)]  # of the whole output, over all attempts; 0 only reads the prompt
    temperature: Annotated[float, Meta(ge=0, le=1e6)] = 0.0  # 0 is greedy
    top_k: Count = 0  # 0 keeps every token
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] = 0
    stop_token_ids: tuple[Count, ...] = ()  # the output ends with, and includes, the first of these
    min_tokens: Count = 0  # no stop token is sampled before the output has this many
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # on the output's tokens
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0  # likewise
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0  # on the prompt's too
    logit_bias: tuple[tuple[Count, Annotated[float, Meta(ge=-100, le=100)]], ...] = ()
    # In llguidance's Lark syntax. Where the output may end, the model's end-of-sequence tokens are allowed.
    grammar: str | None = None
    top_logprobs: TopCount | None = None  # report a `Logprob` for each token, with this many alternatives
    prompt_logprobs: TopCount | None = None  # the same for the prompt, whose first token has none
    embed: bool = False  # report the normed hidden state of the prompt's last token
    adapter: Count = 0  # in `WorkerInfo.adapters`, from 1. Other workers take `adapter_id`.
    cache_salt: bytes = b""  # a SHA-256 digest; only requests with the same one share cached KV
    bad_words: tuple[Annotated[tuple[Count, ...], Meta(min_length=1)], ...] = ()  # never in the output
    adapter_id: str = ""  # the hash of a LoRA adapter's content; empty for the base model


class FairShare(Struct, frozen=True):
    """Whose turn a request takes. Tenants share a worker by weight, and a tenant's clients share equally."""

    tenant: str = DEFAULT_TENANT
    weight: Annotated[int, Meta(ge=1)] = 1
    is_batch: bool = False  # it uses what interactive requests leave
    client: int = 0  # a hash of whatever tells the tenant's clients apart
    priority: int = 0  # within the tenant, lower goes first
    group: int = 0  # the same for all choices of one API request; 0 is a group of its own


ALTERNATIVE = struct.Struct("<id")  # a token and its logprob


class Logprob(Struct, frozen=True, array_like=True, gc=False):
    """Of the model's own distribution: before temperature, penalties, biases and grammar. All are finite."""

    logprob: float
    packed: bytes = b""  # a long prompt has a million alternatives, too many objects for an event loop
    rank: int = 0  # of a prompt's token, from 1 for the likeliest

    def with_top(self, alternatives: int) -> "Logprob":
        return Logprob(self.logprob, self.packed[: alternatives * ALTERNATIVE.size], self.rank)

    @property
    def top(self) -> Iterator[tuple[int, float]]:
        """The alternatives, likeliest first."""
        return ALTERNATIVE.iter_unpack(self.packed)


class Failure(Struct, frozen=True):
    """Why a request ended early.

    invalid       no worker of this kind can take it; the client must change it
    grammar       its grammar failed, which only the real vocabulary could show
    overloaded    this worker's queue is full
    draining      this worker is leaving; another can go on
    prefill_lost  the prefill worker died or froze while it had the request
    handoff       the KV did not arrive for another reason; another prefill worker may do better
    mismatch      the two workers cannot pair, however often they try
    non_finite    the model gave NaN or infinity for this request
    adapter       this worker does not have that version of the adapter
    """

    code: Literal[
        "invalid", "grammar", "overloaded", "draining", "prefill_lost", "handoff", "mismatch", "non_finite",
        "adapter",
    ]  # fmt: skip
    message: str


class AdapterVersion(Struct, frozen=True):
    """What a source held when a worker read it."""

    id: str  # the hash of its content
    source: str


class AdapterState(Struct, frozen=True, omit_defaults=True):
    """One adapter on one worker. It is loading if it has no `code`, and `serving` is not of `source`."""

    name: str
    source: str
    serving: AdapterVersion | None = None  # for new requests. It is an earlier one until `source` has loaded.
    code: str = ""  # why `source` failed to load, as in `ConfigurationError`
    cause: str = ""
    may_pass: bool = False  # the failure is of a kind that often ends by itself
    is_fixed: bool = False  # it comes from the worker's flags


class AdapterReport(Struct, frozen=True):
    serial: int = 0  # of the `SetAdapters` in force
    states: tuple[AdapterState, ...] = ()
    retained: tuple[str, ...] = ()  # the ids of other versions, which it has for requests under way
    lost: tuple[str, ...] = ()  # those of an `AdapterDemand` that their source no longer has


class CacheChanges(Struct, frozen=True, omit_defaults=True):
    """The block hashes that have entered and left one cache tier. A block may be in several tiers."""

    cached: list[int] = field(default_factory=list)
    evicted: list[int] = field(default_factory=list)


class FirstTokenStats(Struct, frozen=True):
    """How an attempt came to its first token."""

    cached_tokens: int  # found in a prefix cache, on either worker
    queue_seconds: float  # on both workers
    prefill_seconds: float
    transfer_seconds: float  # not hidden behind the prefill
    kv_bytes: int
    # Why the decode worker computed the prompt itself; None if it did not.
    local_reason: LocalReason | None
    # The parts of `cached_tokens` that were loaded from host memory and from the store, on either worker.
    host_tokens: int = 0
    store_tokens: int = 0


class RequestOutput(Struct, array_like=True, omit_defaults=True):
    """What one request got in a step. `finish` or `failure` makes it the last."""

    id: int
    tokens: list[int]
    finish: Literal["stop", "length"] | None = None
    start: FirstTokenStats | None = None  # with the attempt's first token
    failure: Failure | None = None
    logprobs: list[Logprob] | None = None  # one for each of `tokens`
    # These two come with `start`, if the attempt began with no output.
    prompt_logprobs: list[Logprob] | None = None
    embedding: bytes | None = None  # little-endian float32, not scaled to length 1


# Messages


class Tagged(Struct, tag_field="type"):
    """A message. Its `tag` and its fields' names travel, and pods of other releases know it by them."""


class Hello(Tagged, tag="Hello"):
    """Opens a connection. The other side answers with a `Heartbeat`."""


class Heartbeat(Tagged, tag="Heartbeat"):
    pass


class Goodbye(Tagged, tag="Goodbye"):
    """Closes a connection."""

    reason: str


class Subscribe(Tagged, tag="Subscribe"):
    """Router to worker: send `LoadReport`s from now on. The first lists the whole prefix cache."""


class LoadReport(Tagged, tag="Report"):
    """Worker to router, several times a second. Block hashes are those of `protocol/block_hash.py`."""

    load: WorkerLoad
    cached: list[int] = field(default_factory=list)  # on the device, as is `evicted`
    evicted: list[int] = field(default_factory=list)
    adapters: AdapterReport | None = None  # in the first one, and whenever it has changed
    pooled_adapters: tuple[str, ...] = ()  # the ids of those on the device
    host: CacheChanges | None = None
    # What it has written to the store or found there, and what it has since found missing.
    store: CacheChanges | None = None


class SetAdapters(Tagged, tag="SetAdapters"):
    """Router to worker: the adapters of its live config. A worker never goes back to a lower serial."""

    serial: int
    adapters: tuple[DeclaredAdapter, ...]


class AdapterDemand(Tagged, tag="AdapterDemand"):
    """Router to worker: what its requests need, beyond the versions that the worker serves to new ones.

    It holds for some seconds, so a router repeats it.
    """

    awaited: tuple[str, ...] = ()  # names, to be loaded first
    in_use: tuple[AdapterVersion, ...] = ()  # to be kept or loaded, because a request may resume there


class GenerateRequest(Tagged, tag="Generate"):
    """Router to decode worker. `id` is unique on its connection, so each attempt has its own."""

    id: int
    prompt: list[Count]
    params: SamplingParams
    output: list[Count] = field(default_factory=list)  # what earlier attempts generated
    attempt: Count = 0  # above 0: the service has already accepted it, so a full queue takes it too
    prefill: str | None = None  # host:port of the suggested prefill worker's bootstrap server
    # Under `disaggregate: auto`, better not to go there.
    prefill_overloaded: bool = field(default=False, name="prefill_swamped")
    images: tuple[Image, ...] = ()  # in the prompt's order
    share: FairShare = FairShare()
    tpot_seconds: float = DEFAULT_TPOT_SECONDS  # the longest that other prompts should pause its stream
    several_prefills: bool = False  # the router had a choice of prefill workers


class Abort(Tagged, tag="Abort"):
    """Router to decode worker. It has no answer, and an unknown `id` is ignored."""

    id: int


class OutputBatch(Tagged, tag="Outputs"):
    """Decode worker to router, once a step."""

    items: list[RequestOutput]


class Probe(Tagged, tag="Probe"):
    """Router to decode worker: check with a small real handoff that KV comes from this prefill worker.

    It shares its ids with `GenerateRequest` and `Abort`, and has one `RequestOutput`: `finish` or `failure`.
    It does not show in either worker's counters.
    """

    id: int
    prefill: str


class Join(Tagged, tag="Join"):
    """A rank to its leader. `settings` are the flags on which a replica's ranks must agree."""

    rank: int
    leader: str  # the address that it was given
    settings: dict[str, str]


class RpcCall(Tagged, tag="Ask"):
    """Leader to rank: a request, as `worker/rpc.py` encodes it."""

    id: int
    kind: str
    body: Raw


class RpcReply(Tagged, tag="Reply"):
    id: int
    body: Raw
