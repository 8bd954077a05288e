"""The prefill worker's half of the handoff: compute, pack, announce, confirm."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from baton_runtime.kv_transfer.peers import LEASE_SECONDS, SLOTS, SLOTS_PER_PEER, Peer
from baton_runtime.kv_transfer.plan import Checksums, KVLayout, can_pack
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.protocol.images import find_misfit
from baton_runtime.protocol.messages import (
    ConfirmLease,
    Failure,
    HandoffRefused,
    KVChunk,
    LeaseHeld,
    Message,
    PrefillRequest,
    ReleaseHandoff,
    RenewLeases,
)
from baton_runtime.protocol.variants import ADAPTER, LONG
from baton_runtime.scheduler.request import PromptLogprobs, Request, RequestStatus, find_fault
from baton_runtime.scheduler.scheduler import Scheduler

LEASE_ENDED = Failure("handoff", f"its lease ended after {LEASE_SECONDS:g} s without renewal")


@dataclass(slots=True, eq=False)
class OutgoingHandoff:
    peer: Peer
    id: int
    request: Request
    packed: int  # positions before this one need no more packing
    max_chunk_tokens: int
    parts: KVLayout
    token_bytes: int
    arrived_at: float
    renewed_at: float
    admitted_at: float = 0
    computed: int = 0  # positions that were committed at `computed_at`
    computed_at: float = 0
    leases: dict[int, KVChunk] = field(default_factory=dict)  # of the announced chunks


class KVSender:
    """A slot is rewritten only after its lease has ended, and lease numbers are never reused.

    So `LeaseHeld` proves to a decode worker that the bytes it read before it asked were the announced ones.
    """

    def __init__(self, scheduler: Scheduler, staging: ReplicaStaging, clock: Callable[[], float]) -> None:
        self.draining = False
        self.bytes_sent = 0
        self.free_slots = [list(range(SLOTS)) for _ in staging.members]  # of each lane
        self._scheduler, self._staging, self._clock = scheduler, staging, clock
        self._exports: dict[tuple[Peer, int], OutgoingHandoff] = {}
        self._by_request: dict[Request, OutgoingHandoff] = {}
        self._slots_of: Counter[tuple[Peer, int]] = Counter()  # by peer and lane
        self._leases = count()
        scheduler.on_admit = self._admitted

    @property
    def busy(self) -> bool:
        return bool(self._exports)

    def receive(self, peer: Peer, message: Message) -> None:
        match message:
            case PrefillRequest():
                self._begin(peer, message)
            case ConfirmLease(handoff, lease):
                export = self._exports.get((peer, handoff))
                if export and lease in export.leases:
                    peer.send(LeaseHeld(handoff, lease))
                    self._free(peer, export.leases.pop(lease))
                    export.renewed_at = self._clock()
                elif not export:
                    peer.send(HandoffRefused(handoff, LEASE_ENDED))
            case RenewLeases(handoffs):
                for handoff in handoffs:
                    if export := self._exports.get((peer, handoff)):
                        export.renewed_at = self._clock()
                    else:
                        peer.send(HandoffRefused(handoff, LEASE_ENDED))
            case ReleaseHandoff(handoff):
                if export := self._exports.get((peer, handoff)):
                    self._drop(export)

    def lost(self, peer: Peer, reason: str) -> None:
        for export in [e for e in self._exports.values() if e.peer is peer]:
            self._drop(export)

    def tick(self) -> None:
        expiry = self._clock() - LEASE_SECONDS
        for export in [e for e in self._exports.values() if e.renewed_at < expiry]:
            self._drop(export, LEASE_ENDED)

    def hand_over(self) -> None:
        for export in list(self._exports.values()):
            self._drop(export, Failure("draining", "it is shutting down"))

    def progress(self, grown: list[Request]) -> None:
        """Pack whatever is committed and has a slot, oldest request first."""
        for request in grown:
            if request.extra and request.extra.failure:
                self._drop(self._by_request[request], request.extra.failure)
        for request in list(self._scheduler.active):
            if request.state is not RequestStatus.RUNNING:
                continue
            export = self._by_request[request]
            if export.computed < request.num_computed_tokens:
                export.computed, export.computed_at = request.num_computed_tokens, self._clock()
            while (
                export.packed < request.num_computed_tokens
                and self.free_slots[request.dp_rank]
                and self._slots_of[export.peer, request.dp_rank] < SLOTS_PER_PEER
            ):
                self._pack(export)
            if export.packed == len(request.tokens):
                self._scheduler.end(request)

    def _begin(self, peer: Peer, message: PrefillRequest) -> None:
        if (peer, message.handoff) in self._exports:
            return
        if failure := self._refusal(message):
            peer.send(HandoffRefused(message.handoff, failure))
            return
        request, now = Request.to_prefill(message.tokens), self._clock()
        request.counted, request.images = not message.probe, message.images
        request.variant, request.cache_salt = message.variant, message.cache_salt
        if message.scoring:
            request.scoring = PromptLogprobs(message.scoring[0], [*message.tokens[1:], message.scoring[1]])
        chunk_tokens = min(message.max_chunk_tokens, self._staging.slot_tokens)
        export = OutgoingHandoff(
            peer,
            message.handoff,
            request,
            message.start,
            chunk_tokens,
            message.parts,
            message.token_bytes,
            now,
            now,
        )
        self._exports[peer, export.id] = self._by_request[request] = export
        self._scheduler.add(request)

    def _refusal(self, message: PrefillRequest) -> Failure | None:
        limits = self._scheduler.limits
        if fault := find_fault(message.tokens, limits.context_length, limits.vocab_size):
            return Failure("invalid", fault)
        if fault := find_misfit(message.images, limits.images, len(message.tokens)):
            return Failure("invalid", fault)
        if message.scoring and message.scoring[1] >= limits.vocab_size:
            return Failure("invalid", "the prompt's last token is outside the vocabulary")
        if message.variant & ADAPTER > len(limits.adapters) or (
            message.variant & LONG and not limits.rope_switch
        ):
            return Failure("invalid", "it lacks that adapter, or its context ends before LongRoPE's switch")
        if message.start >= len(message.tokens):
            return Failure("invalid", f"position {message.start} is past the prompt's end")
        if not any(message.parts) or not can_pack(self._staging.layout, message.parts):
            return Failure("mismatch", "its ranks do not hold the KV that was asked of them")
        if self.draining:
            return Failure("draining", "it is shutting down")
        if not message.required and self._scheduler.is_full:
            return Failure("overloaded", f"{len(self._scheduler.waiting)} prompts are already waiting")
        return None

    def _admitted(self, request: Request) -> None:
        self._by_request[request].admitted_at = self._clock()

    def _pack(self, export: OutgoingHandoff) -> None:
        request, start = export.request, export.packed
        export.packed = end = min(request.num_computed_tokens, start + export.max_chunk_tokens)
        self._slots_of[export.peer, request.dp_rank] += 1
        self._scheduler.pin(request)
        chunk = KVChunk(
            export.id,
            next(self._leases),
            start,
            end,
            request.dp_rank,
            slot=self.free_slots[request.dp_rank].pop(),
            cached_tokens=request.cached,
            queue_seconds=export.admitted_at - export.arrived_at,
            prefill_seconds=export.computed_at - export.admitted_at,
            scores=request.scoring.scores[start:end] if request.scoring else [],
        )
        done = partial(self._announce, export, chunk)
        self._staging.pack(chunk.dp_rank, chunk.slot, export.parts, request.pages, range(start, end), done)

    def _announce(self, export: OutgoingHandoff, chunk: KVChunk, checksums: Checksums) -> None:
        chunk.checksums = checksums
        self._scheduler.unpin(export.request)
        if export.request not in self._by_request:
            self._free(export.peer, chunk)
            return
        export.leases[chunk.lease] = chunk
        if export.request.counted:
            self.bytes_sent += (chunk.end - chunk.start) * export.token_bytes
        export.peer.send(chunk)

    def _free(self, peer: Peer, chunk: KVChunk) -> None:
        self.free_slots[chunk.dp_rank].append(chunk.slot)
        self._slots_of[peer, chunk.dp_rank] -= 1
        if not self._slots_of[peer, chunk.dp_rank]:
            del self._slots_of[peer, chunk.dp_rank]

    def _drop(self, export: OutgoingHandoff, failure: Failure | None = None) -> None:
        del self._exports[export.peer, export.id], self._by_request[export.request]
        self._scheduler.end(export.request)
        for chunk in export.leases.values():
            self._free(export.peer, chunk)
        if failure:
            export.peer.send(HandoffRefused(export.id, failure))
