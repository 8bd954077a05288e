"""The KV sender, the half of a handoff that has the KV: pack, announce, confirm the lease."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count, pairwise
from typing import Protocol

from baton_runtime.kv_transfer.peers import LEASE_SECONDS, SLOTS, SLOTS_PER_PEER, Peer
from baton_runtime.kv_transfer.plan import Checksums, KVLayout, can_pack, concatenate
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.handoff import (
    ConfirmLease,
    HandoffRefused,
    KVChunk,
    KVOrder,
    KVSegment,
    LeaseHeld,
    ReleaseHandoff,
    RenewLeases,
    StatePiece,
)
from baton_runtime.protocol.messages import Failure
from baton_runtime.scheduler.request import Request

LEASE_ENDED = Failure("handoff", f"its lease ended after {LEASE_SECONDS:g} s without renewal")
MAX_SLOT_WAIT_SECONDS = 1.0  # then the oldest handoff gets the next slot, whoever it belongs to


class PageOwner(Protocol):
    """Whoever holds the pages of the requests that are sent. The methods are as in `Scheduler`."""

    def pin(self, request: Request) -> None: ...

    def unpin(self, request: Request) -> None: ...

    def end(self, request: Request) -> None: ...


@dataclass(slots=True, eq=False)
class OutgoingHandoff:
    peer: Peer
    id: int
    request: Request
    owner: PageOwner
    segments: tuple[KVSegment, ...]
    pieces: tuple[StatePiece, ...]
    max_chunk_tokens: int
    max_tokens_beside_state: int
    packed: int  # what precedes this needs no more packing, counted as in `KVChunk.extent`
    arrived_at: float
    renewed_at: float
    admitted_at: float
    computed: int = 0  # positions that had been computed at `computed_at`
    computed_at: float = 0
    packed_at: float = 0  # of its latest chunk
    # In order, with their bytes. One that has bytes and no checksums yet is being packed.
    unannounced: deque[tuple[KVChunk, int]] = field(default_factory=deque)
    leases: dict[int, KVChunk] = field(default_factory=dict)  # of the announced chunks
    closed: bool = False

    @property
    def end(self) -> int:
        return len(self.request.tokens) + len(self.pieces)

    @property
    def packable(self) -> int:
        """How far `packed` can go now. The state is there once all positions are computed."""
        computed = self.request.num_computed_tokens
        return computed if computed < len(self.request.tokens) else self.end

    @property
    def is_in_empty_segment(self) -> bool:
        """Whether the next chunk can do without a slot."""
        return self.packed < len(self.request.tokens) and not self._segment_at(self.packed).token_bytes

    def contents(self, chunk: KVChunk) -> tuple[KVLayout, int]:
        """What each rank packs for a chunk, and how many bytes the peer reads of that."""
        layouts, size = [], 0
        if tokens := chunk.end - chunk.start:
            segment = self._segment_at(chunk.start)
            layouts, size = [segment.parts], tokens * segment.token_bytes
        if chunk.piece is not None:
            layouts.append(self.pieces[chunk.piece].parts)
            size += self.pieces[chunk.piece].bytes
        return concatenate(layouts), size

    def _segment_at(self, position: int) -> KVSegment:
        return next(segment for segment in reversed(self.segments) if segment.start <= position)


class KVSender:
    """A slot is rewritten only after its lease has ended, and lease numbers are never reused.

    So `LeaseHeld` proves to a reader that the bytes it read before it asked were the announced ones.
    """

    def __init__(
        self,
        staging: ReplicaStaging,
        has_only_windows: bool,
        clock: Callable[[], float],
        slots: int = SLOTS,
        slots_per_peer: int = SLOTS_PER_PEER,
    ) -> None:
        self.bytes_sent = 0
        self.free_slots = [list(range(slots)) for _ in staging.members]  # of each DP rank
        self.handoffs: dict[tuple[Peer, int], OutgoingHandoff] = {}
        self.by_request: dict[Request, OutgoingHandoff] = {}
        self._staging, self._clock, self._slots_per_peer = staging, clock, slots_per_peer
        self._slots_of: Counter[tuple[Peer, int]] = Counter()  # by peer and DP rank
        self._leases, self._has_only_windows = count(), has_only_windows

    def check(self, order: KVOrder, end: int) -> Failure | None:
        """Why the positions before `end` cannot be sent as the order asks, if they cannot."""
        for start, stop in pairwise([*(segment.start for segment in order.segments), end]):
            if start >= stop:
                return Failure("invalid", f"position {start} is past the end of its part of the prompt")
        if not self._holds(order, may_be_empty=self._has_only_windows or bool(order.state_pieces)):
            return Failure("mismatch", "its ranks do not hold the KV that was asked of them")
        return None

    def open(self, peer: Peer, request: Request, owner: PageOwner, order: KVOrder) -> None:
        """Start a handoff whose order has been checked. It lasts until `drop`, which ends the request."""
        staging, pieces, now = self._staging, order.state_pieces, self._clock()
        most = min(order.max_chunk_tokens, staging.slot_tokens)
        beside = min(order.max_tokens_beside_state, staging.tokens_beside(pieces[0].parts) if pieces else 0)
        start = order.segments[0].start
        self.handoffs[peer, order.handoff] = self.by_request[request] = OutgoingHandoff(
            peer, order.handoff, request, owner, order.segments, pieces, most, beside, start, now, now, now
        )

    def request_of(self, peer: Peer, number: int) -> Request | None:
        """Whose handoff that is, if it is under way with this peer."""
        handoff = self.handoffs.get((peer, number))
        return handoff.request if handoff else None

    def drop(self, handoff: OutgoingHandoff, failure: Failure | None = None) -> None:
        """End a handoff, with all its leases."""
        del self.handoffs[handoff.peer, handoff.id], self.by_request[handoff.request]
        handoff.owner.end(handoff.request)
        handoff.closed = True
        for chunk in handoff.leases.values():
            self._free(handoff.peer, chunk)
        if failure:
            handoff.peer.send(HandoffRefused(handoff.id, failure))

    def receive(self, peer: Peer, message: Message) -> None:
        match message:
            case ConfirmLease(number, lease):
                if handoff := self._find(peer, number):
                    self._confirm(handoff, lease)
            case RenewLeases(numbers):
                for number in numbers:
                    if handoff := self._find(peer, number):
                        handoff.renewed_at = self._clock()
            case ReleaseHandoff(number):
                if handoff := self.handoffs.get((peer, number)):
                    self.drop(handoff)

    def lost(self, peer: Peer) -> None:
        for handoff in [each for each in self.handoffs.values() if each.peer is peer]:
            self.drop(handoff)

    def tick(self) -> None:
        expiry = self._clock() - LEASE_SECONDS
        for handoff in [each for each in self.handoffs.values() if each.renewed_at < expiry]:
            self.drop(handoff, LEASE_ENDED)

    def send_computed(self, handoffs: list[OutgoingHandoff]) -> None:
        """Pack what running requests have computed, as far as there are slots. They are given oldest first.

        Slots go first to the user with the fewest handoffs, and then to those that one chunk would finish.
        """
        now, ready = self._clock(), []
        for handoff in handoffs:
            if handoff.computed < handoff.request.num_computed_tokens:
                handoff.computed, handoff.computed_at = handoff.request.num_computed_tokens, now
            if handoff.packed < handoff.packable:
                ready.append(handoff)
        if not ready:
            return
        oldest = min(ready, key=lambda handoff: handoff.admitted_at)
        ready.sort(key=lambda h: (h.request.flow.load(), h.end - h.packed > h.max_chunk_tokens))
        if now - max(oldest.admitted_at, oldest.packed_at) > MAX_SLOT_WAIT_SECONDS:
            ready.insert(0, oldest)
        for handoff in ready:
            self._send(handoff)

    def _holds(self, order: KVOrder, may_be_empty: bool) -> bool:
        staging = self._staging
        for segment in order.segments:
            has_kv = any(segment.parts)
            asks_rightly = has_kv == bool(segment.token_bytes) and (has_kv or may_be_empty)
            if not (asks_rightly and can_pack(staging.layout, segment.parts)):
                return False
        return all(
            any(piece.parts)
            and piece.bytes
            and can_pack(staging.state_layout, piece.parts)
            and staging.tokens_beside(piece.parts) >= 0
            for piece in order.state_pieces
        )

    def _find(self, peer: Peer, number: int) -> OutgoingHandoff | None:
        """A peer that still counts on a handoff that is gone is told so."""
        if not (handoff := self.handoffs.get((peer, number))):
            peer.send(HandoffRefused(number, LEASE_ENDED))
        return handoff

    def _confirm(self, handoff: OutgoingHandoff, lease: int) -> None:
        """The peer has read a chunk. Tell it that the lease held, if it did, and free the slot."""
        if chunk := handoff.leases.pop(lease, None):
            handoff.peer.send(LeaseHeld(handoff.id, lease))
            self._free(handoff.peer, chunk)
            handoff.renewed_at = self._clock()

    def _send(self, handoff: OutgoingHandoff) -> None:
        dp_rank = handoff.request.dp_rank
        while handoff.packed < handoff.packable:
            taken = self._slots_of[handoff.peer, dp_rank]
            has_slot = self.free_slots[dp_rank] and taken < self._slots_per_peer
            if not has_slot and not handoff.is_in_empty_segment:
                return
            chunk = self._next_chunk(handoff, may_take_state=bool(has_slot))
            handoff.packed, (parts, size) = chunk.extent.stop, handoff.contents(chunk)
            handoff.packed_at = self._clock()
            handoff.unannounced.append((chunk, size))
            if size:
                self._pack(handoff, chunk, parts)
            else:
                self._announce(handoff)

    def _next_chunk(self, handoff: OutgoingHandoff, may_take_state: bool) -> KVChunk:
        """The state's first piece goes with the last positions if it fits, which saves a slot."""
        request, length = handoff.request, len(handoff.request.tokens)
        start, piece = min(handoff.packed, length), None
        later = (segment.start for segment in handoff.segments if segment.start > start)
        end = min(request.num_computed_tokens, start + handoff.max_chunk_tokens, *later)
        if handoff.pieces and may_take_state and end == length <= start + handoff.max_tokens_beside_state:
            piece = handoff.packed - start
        return KVChunk(
            handoff.id,
            next(self._leases),
            start,
            end,
            request.dp_rank,
            slot=0,
            piece=piece,
            snapshot_at=request.kv.state.prompt_snapshot_at if request.kv.state else 0,
            cached_tokens=request.num_cached_tokens,
            host_tokens=request.num_host_tokens,
            store_tokens=request.num_store_tokens,
            queue_seconds=handoff.admitted_at - handoff.arrived_at,
            prefill_seconds=handoff.computed_at - handoff.admitted_at,
            logprobs=request.prompt_logprobs.logprobs[start:end] if request.prompt_logprobs else [],
        )

    def _pack(self, handoff: OutgoingHandoff, chunk: KVChunk, parts: KVLayout) -> None:
        chunk.slot = self.free_slots[chunk.dp_rank].pop()
        self._slots_of[handoff.peer, chunk.dp_rank] += 1
        handoff.owner.pin(handoff.request)
        self._staging.pack(parts, chunk, handoff.request.kv, partial(self._was_packed, handoff, chunk))

    def _was_packed(self, handoff: OutgoingHandoff, chunk: KVChunk, checksums: Checksums) -> None:
        chunk.checksums = checksums
        handoff.owner.unpin(handoff.request)
        self._announce(handoff)

    def _announce(self, handoff: OutgoingHandoff) -> None:
        """In order, although a chunk can be packed before an earlier one that other ranks have."""
        while handoff.unannounced:
            chunk, size = handoff.unannounced[0]
            if size and not chunk.checksums:
                return
            handoff.unannounced.popleft()
            if handoff.closed:
                if size:
                    self._free(handoff.peer, chunk)
                continue
            if size:
                handoff.leases[chunk.lease] = chunk
            if not handoff.request.is_probe:
                self.bytes_sent += size
            handoff.peer.send(chunk)

    def _free(self, peer: Peer, chunk: KVChunk) -> None:
        self.free_slots[chunk.dp_rank].append(chunk.slot)
        self._slots_of[peer, chunk.dp_rank] -= 1
        if not self._slots_of[peer, chunk.dp_rank]:
            del self._slots_of[peer, chunk.dp_rank]


def first_positions(order: KVOrder) -> dict[int, int]:
    """By cache group: from where its KV is asked for, and so must be kept."""
    return {part.group: each.start for each in order.segments[::-1] for own in each.parts for part in own}
