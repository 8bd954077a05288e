"""The KV sender, a prefill worker's half of a handoff: pack, announce, confirm the lease."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from baton_runtime.kv_transfer.peers import LEASE_SECONDS, SLOTS, SLOTS_PER_PEER, Peer
from baton_runtime.kv_transfer.plan import Checksums
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.protocol.messages import Failure, HandoffRefused, KVChunk, KVSegment, LeaseHeld
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler

LEASE_ENDED = Failure("handoff", f"its lease ended after {LEASE_SECONDS:g} s without renewal")


@dataclass(slots=True, eq=False)
class OutgoingHandoff:
    peer: Peer
    id: int
    request: Request
    segments: tuple[KVSegment, ...]
    max_chunk_tokens: int
    packed: int  # positions before this one need no more packing
    arrived_at: float
    renewed_at: float
    admitted_at: float = 0
    computed: int = 0  # positions that had been computed at `computed_at`
    computed_at: float = 0
    leases: dict[int, KVChunk] = field(default_factory=dict)  # of the announced chunks
    closed: bool = False


class KVSender:
    """A slot is rewritten only after its lease has ended, and lease numbers are never reused.

    So `LeaseHeld` proves to a decode worker that the bytes it read before it asked were the announced ones.
    """

    def __init__(self, scheduler: Scheduler, staging: ReplicaStaging, clock: Callable[[], float]) -> None:
        self.bytes_sent = 0
        self.free_slots = [list(range(SLOTS)) for _ in staging.members]  # of each DP rank
        self._scheduler, self._staging, self._clock = scheduler, staging, clock
        self._slots_of: Counter[tuple[Peer, int]] = Counter()  # by peer and DP rank
        self._leases = count()

    def send_computed(self, handoff: OutgoingHandoff) -> None:
        """Pack what a running request has computed, as far as there are slots."""
        request, dp_rank = handoff.request, handoff.request.dp_rank
        if handoff.computed < request.num_computed_tokens:
            handoff.computed, handoff.computed_at = request.num_computed_tokens, self._clock()
        while handoff.packed < request.num_computed_tokens:
            segment = [each for each in handoff.segments if each.start <= handoff.packed][-1]
            if not segment.token_bytes:
                handoff.peer.send(self._next_chunk(handoff, slot=0))
            elif self.free_slots[dp_rank] and self._slots_of[handoff.peer, dp_rank] < SLOTS_PER_PEER:
                self._pack(handoff, segment)
            else:
                return

    def confirm(self, handoff: OutgoingHandoff, lease: int) -> None:
        """The peer has read a chunk. Tell it that the lease held, if it did, and free the slot."""
        if chunk := handoff.leases.pop(lease, None):
            handoff.peer.send(LeaseHeld(handoff.id, lease))
            self._free(handoff.peer, chunk)
            handoff.renewed_at = self._clock()

    def close(self, handoff: OutgoingHandoff, failure: Failure | None) -> None:
        """End all of a handoff's leases."""
        handoff.closed = True
        for chunk in handoff.leases.values():
            self._free(handoff.peer, chunk)
        if failure:
            handoff.peer.send(HandoffRefused(handoff.id, failure))

    def _next_chunk(self, handoff: OutgoingHandoff, slot: int) -> KVChunk:
        request, start = handoff.request, handoff.packed
        later = (segment.start for segment in handoff.segments if segment.start > start)
        handoff.packed = end = min(request.num_computed_tokens, start + handoff.max_chunk_tokens, *later)
        return KVChunk(
            handoff.id,
            next(self._leases),
            start,
            end,
            request.dp_rank,
            slot,
            cached_tokens=request.num_cached_tokens,
            queue_seconds=handoff.admitted_at - handoff.arrived_at,
            prefill_seconds=handoff.computed_at - handoff.admitted_at,
            logprobs=request.prompt_logprobs.logprobs[start:end] if request.prompt_logprobs else [],
        )

    def _pack(self, handoff: OutgoingHandoff, segment: KVSegment) -> None:
        request = handoff.request
        chunk = self._next_chunk(handoff, self.free_slots[request.dp_rank].pop())
        self._slots_of[handoff.peer, chunk.dp_rank] += 1
        self._scheduler.pin(request)
        self._staging.pack(segment.parts, chunk, request.kv, partial(self._announce, handoff, segment, chunk))

    def _announce(
        self, handoff: OutgoingHandoff, segment: KVSegment, chunk: KVChunk, checksums: Checksums
    ) -> None:
        chunk.checksums = checksums
        self._scheduler.unpin(handoff.request)
        if handoff.closed:
            self._free(handoff.peer, chunk)
            return
        handoff.leases[chunk.lease] = chunk
        if not handoff.request.is_probe:
            self.bytes_sent += (chunk.end - chunk.start) * segment.token_bytes
        handoff.peer.send(chunk)

    def _free(self, peer: Peer, chunk: KVChunk) -> None:
        self.free_slots[chunk.dp_rank].append(chunk.slot)
        self._slots_of[peer, chunk.dp_rank] -= 1
        if not self._slots_of[peer, chunk.dp_rank]:
            del self._slots_of[peer, chunk.dp_rank]
