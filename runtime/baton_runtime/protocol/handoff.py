"""The wire messages of a handoff, between a decode and a prefill worker."""

from typing import Annotated

from msgspec import Meta, Struct, field

from baton_runtime.live_config import DEFAULT_TPOT_SECONDS
from baton_runtime.protocol.images import Image
from baton_runtime.protocol.messages import Count, Failure, FairShare, Logprob, Tagged, TopCount
from baton_runtime.protocol.variants import Variant
from baton_runtime.protocol.worker_info import KVRegion, RankInfo


class KVSegment(Struct, frozen=True):
    """What a handoff moves for each position from `start` to the next segment.

    A window needs only a prompt's end, so its cache group is in the last segments alone. If all layers have a
    window, the first segment is empty. So it is if the pages are cached there, and only the state is not.
    """

    start: Count
    parts: tuple[tuple[KVRegion, ...], ...]  # what each rank of the DP rank that computes it is to pack
    token_bytes: Count  # what the decode worker's ranks then read for each token, together


class StatePiece(Struct, frozen=True):
    """As many layers of a recurrent state as fit in a staging slot. The fields are as in `KVSegment`."""

    parts: tuple[tuple[KVRegion, ...], ...]
    bytes: Count


class KVOrder(Struct, frozen=True):
    """What the reader of a handoff, in either direction, asks for. The fields are as in `PrefillRequest`."""

    handoff: int
    segments: Annotated[tuple[KVSegment, ...], Meta(min_length=1)]
    state_pieces: tuple[StatePiece, ...]
    max_chunk_tokens: Annotated[int, Meta(ge=1)]
    max_tokens_beside_state: Count


class PrefixOffer(Struct, frozen=True):
    """The start of a prompt that a decode worker has cached, and could send in a reverse handoff."""

    tokens: Count  # it has all that is needed to go on from this position
    known_tokens: Count  # the text that it has seen before ends here at the latest


class PrefillRequest(Tagged, tag="Prefill"):
    """Decode to prefill: compute the KV of `tokens` and offer it from position `start` on."""

    handoff: int
    tokens: list[Count]
    start: Count
    max_chunk_tokens: Annotated[int, Meta(ge=1)]
    parts: tuple[tuple[KVRegion, ...], ...]  # this, `start` and `token_bytes` are its first segment
    token_bytes: Count
    # The sender cannot compute it itself, so a full queue takes it too. Its own admission bounds these.
    required: bool = False
    probe: bool = False
    # For prompt logprobs: the number of alternatives, and the token that follows `tokens`.
    prompt_logprobs: tuple[TopCount, Count] | None = field(default=None, name="scoring")
    images: tuple[Image, ...] = ()
    variant: Variant = 0
    cache_salt: bytes = b""
    later_segments: tuple[KVSegment, ...] = ()
    state_pieces: tuple[StatePiece, ...] = ()  # of the state after `tokens`, to be offered after their KV
    max_tokens_beside_state: Count = 0  # the last chunk takes the first piece along if it has at most so many
    share: FairShare = FairShare()
    tpot_seconds: float = DEFAULT_TPOT_SECONDS  # as in `GenerateRequest`
    adapter_id: str = ""  # as in `SamplingParams`
    offer: PrefixOffer | None = None
    shared_tokens: Count = 0  # other prompts start with as many of its tokens, so a snapshot there is of use

    @property
    def order(self) -> KVOrder:
        segments = KVSegment(self.start, self.parts, self.token_bytes), *self.later_segments
        sizes = self.max_chunk_tokens, self.max_tokens_beside_state
        return KVOrder(self.handoff, segments, self.state_pieces, *sizes)


class AnnounceRanks(Tagged, tag="Ranks"):
    """Decode to prefill, once for each connection: where a reverse handoff can be read."""

    ranks: Annotated[tuple[RankInfo, ...], Meta(min_length=1)]


class PrefixRequest(Tagged, tag="Prefix"):
    """Send what is cached of the positions before `end`, of the prompt of the handoff `offered_by`.

    From prefill to decode, it starts a reverse handoff, in which the messages below travel the other way and
    have their own numbers. From decode to prefill, it asks for `KVChunk.snapshot_at`.
    """

    offered_by: int
    end: Count
    order: KVOrder


class KVChunk(Tagged, tag="Chunk"):
    """Prefill to decode: the KV of positions [start, end) lies packed in `slot` on the ranks of `dp_rank`.

    A piece of the state may lie behind it, or there alone if `start` is `end`. A chunk with neither KV nor a
    piece has no slot and no lease, and is not confirmed.
    """

    handoff: int
    lease: int
    start: Count
    end: Count
    dp_rank: Count = field(name="lane")
    slot: Count
    cached_tokens: int
    queue_seconds: float
    prefill_seconds: float
    # If asked for: of the token after each position.
    logprobs: list[Logprob] = field(default_factory=list, name="scores")
    checksums: tuple[tuple[int, ...], ...] = ()  # of each of `PrefillRequest.parts`, as it was packed
    piece: Count | None = None  # in `PrefillRequest.state_pieces`
    # The position of a snapshot near the prompt's end, which a `PrefixRequest` can get.
    snapshot_at: Count = 0
    host_tokens: int = 0  # these two are parts of `cached_tokens`, as in `FirstTokenStats`
    store_tokens: int = 0

    @property
    def extent(self) -> range:
        """Its place in the handoff, where each piece of the state counts as one more position."""
        if self.piece is None:
            return range(self.start, self.end)
        return range(self.start + self.piece, self.end + self.piece + 1)


class ConfirmLease(Tagged, tag="Confirm"):
    """Decode to prefill: I have read this chunk. Did its lease hold?"""

    handoff: int
    lease: int


class LeaseHeld(Tagged, tag="Held"):
    """Prefill to decode: the chunk was untouched from its announcement to your `ConfirmLease`."""

    handoff: int
    lease: int


class RenewLeases(Tagged, tag="Renew"):
    """Decode to prefill: I still want these."""

    handoffs: list[int]


class ReleaseHandoff(Tagged, tag="Release"):
    """Decode to prefill: this handoff is over, complete or not."""

    handoff: int


class HandoffRefused(Tagged, tag="Refused"):
    """Prefill to decode: this handoff is over, and no unconfirmed chunk of it may be used."""

    handoff: int
    failure: Failure
