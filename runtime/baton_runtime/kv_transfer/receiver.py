"""The KV receiver, the reading half of a handoff: ask, read, confirm the lease, unpack."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

from baton_runtime.kv_transfer.connector import KVLoad
from baton_runtime.kv_transfer.peers import SLOTS, Connected, SourcePeer
from baton_runtime.kv_transfer.plan import TransferPlan
from baton_runtime.kv_transfer.replica_staging import HandoffPlan, ReplicaStaging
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


class Timeout(NamedTuple):
    seconds: float
    name: str  # for the error, such as the option that sets it


class Source(NamedTuple):
    """Where a load comes from, and how it is asked for."""

    name: str
    end: int  # of the positions to load
    connect: Callable[[Connected], None]
    ask: Callable[[KVOrder], Message]
    # Gets the last chunk once all has arrived, while the peer still knows the handoff.
    on_whole: Callable[[SourcePeer, KVChunk], None] | None = None


@dataclass(slots=True, eq=False)
class IncomingHandoff:
    id: int
    load: KVLoad
    dp_rank: int  # a read may outlive the request's stay there
    source: Source
    progressed_at: float
    # These two and `early` count as in `KVChunk.extent`.
    announced: int  # where the next chunk must start
    arrived: int  # all before this has been unpacked
    state: Literal["bootstrapping", "waiting", "transferring", "done", "failed"] = "bootstrapping"
    peer: SourcePeer | None = None
    plan: HandoffPlan = field(default_factory=lambda: HandoffPlan({}, [], 0))  # once it has its peer
    unconfirmed: dict[int, tuple[int, "IncomingChunk"]] = field(
        default_factory=dict
    )  # by lease, with its slot
    latest: KVChunk | None = None  # of those announced
    unpacking: int = 0
    early: dict[int, int] = field(default_factory=dict)  # start: end of chunks that overtook another

    @property
    def over(self) -> bool:
        return self.state in ("done", "failed")

    @property
    def end(self) -> int:
        return self.source.end

    def expects(self, chunk: KVChunk, slot_tokens: int) -> bool:
        """Whether a chunk is the next one, and fits in a slot."""
        segment_end = min((at for at in self.plan.segments if at > chunk.start), default=self.end)
        if chunk.extent.start != self.announced or chunk.end > min(chunk.start + slot_tokens, segment_end):
            return False
        if chunk.piece is None:
            return chunk.start < chunk.end
        most = 0 if chunk.piece else self.plan.tokens_beside_state
        return (
            chunk.piece < len(self.plan.pieces) and chunk.start <= chunk.end == self.end <= chunk.start + most
        )


class IncomingChunk(NamedTuple):
    handoff: IncomingHandoff
    peer: SourcePeer
    chunk: KVChunk
    plan: TransferPlan


class KVReceiver:
    """Only an unpack writes to pages: from a slot that every rank has filled, under a lease that held.

    Positions count as loaded, and reach the prefix cache, only if their checksums were right on every rank.
    The last position counts only with the whole state. A load is done only after its last unpack.
    """

    def __init__(
        self,
        staging: ReplicaStaging,
        connecting: Timeout,
        waiting: Timeout,
        clock: Callable[[], float],
        slots: int = SLOTS,
    ) -> None:
        self.bytes_received = 0
        self.free_slots = [list(range(slots)) for _ in staging.members]  # of each DP rank
        self._staging, self._connecting, self._waiting, self._clock = staging, connecting, waiting, clock
        self._handoffs: dict[int, IncomingHandoff] = {}
        self._by_load: dict[KVLoad, IncomingHandoff] = {}
        self._unread: list[deque[IncomingChunk]] = [deque() for _ in staging.members]
        self._slots = slots
        self._reading: list[dict[int, float]] = [{} for _ in staging.members]  # since when, by slot
        self._updated: dict[KVLoad, None] = {}
        self._ids = count()

    def start(self, request: Request, source: Source | Failure) -> KVLoad:
        load = KVLoad(request, start := request.num_computed_tokens)
        if isinstance(source, Failure):
            load.done, load.failure, self._updated[load] = True, source, None
            return load
        handoff = IncomingHandoff(next(self._ids), load, request.dp_rank, source, self._clock(), start, start)
        self._handoffs[handoff.id] = self._by_load[load] = handoff
        source.connect(partial(self._connected, handoff))
        return load

    def cancel(self, load: KVLoad, reason: str = "the request ended") -> None:
        if handoff := self._by_load.get(load):
            self._fail(handoff, Failure("handoff", reason))

    def request_of(self, peer: object, number: int) -> Request | None:
        """Whose handoff that is, if it is under way with this peer."""
        handoff = self._handoffs.get(number)
        return handoff.load.request if handoff and handoff.peer is peer else None

    def is_stuck(self, seconds: float) -> bool:
        """Whether all slots of some DP rank have been in their reads for so long."""
        since = self._clock() - seconds
        return any(len(reads) == self._slots and max(reads.values()) < since for reads in self._reading)

    def poll(self) -> list[KVLoad]:
        updated, self._updated = self._updated, {}
        return list(updated)

    def receive(self, peer: SourcePeer, message: Message) -> None:
        if not isinstance(message, KVChunk | LeaseHeld | HandoffRefused):
            return
        handoff = self._handoffs.get(message.handoff)
        if not handoff or handoff.peer is not peer:
            return
        if isinstance(message, HandoffRefused):
            self._fail(handoff, message.failure)
        elif isinstance(message, KVChunk):
            self._announced(handoff, peer, message)
        elif message.lease in handoff.unconfirmed:
            slot, incoming = handoff.unconfirmed.pop(message.lease)
            handoff.unpacking += 1
            done, kv = partial(self._unpacked, incoming, slot), handoff.load.request.kv
            self._staging.unpack(incoming.plan, incoming.chunk, handoff.dp_rank, slot, kv, done)

    def lost(self, peer: SourcePeer, reason: str) -> None:
        self._fail_all(peer, Failure("prefill_lost", reason))

    def tick(self) -> None:
        """Renew the leases, and apply the timeouts."""
        renewals: dict[SourcePeer, list[int]] = {}
        for handoff in list(self._handoffs.values()):
            limit = self._waiting if handoff.peer else self._connecting
            if self._clock() - handoff.progressed_at > limit.seconds:
                self._fail(handoff, Failure("handoff", f"no progress for {limit.seconds:g} s ({limit.name})"))
            elif handoff.peer:
                renewals.setdefault(handoff.peer, []).append(handoff.id)
        for peer, ids in renewals.items():
            peer.send(RenewLeases(ids))

    def _connected(self, handoff: IncomingHandoff, peer: SourcePeer | Failure) -> None:
        if isinstance(peer, Failure):
            self._fail(handoff, peer)
            return
        if handoff.over:
            return
        handoff.peer, handoff.state, handoff.progressed_at = peer, "waiting", self._clock()
        request, size = handoff.load.request, self._staging.page_size
        group_starts = [table.cached * size for table in request.kv.tables]
        handoff.plan = plan = peer.remote.plan_handoff(range(handoff.announced, handoff.end), group_starts)
        segments = tuple(KVSegment(at, each.packs, each.token_bytes) for at, each in plan.segments.items())
        pieces = tuple(StatePiece(piece.packs, piece.token_bytes) for piece in plan.pieces)
        order = KVOrder(handoff.id, segments, pieces, self._staging.slot_tokens, plan.tokens_beside_state)
        peer.send(handoff.source.ask(order))

    def _announced(self, handoff: IncomingHandoff, peer: SourcePeer, chunk: KVChunk) -> None:
        if chunk.extent.start < handoff.announced:  # a duplicate
            return
        if not handoff.expects(chunk, self._staging.slot_tokens):
            fault = f"expected KV from position {min(handoff.announced, handoff.end)}, got {_describe(chunk)}"
            self._fail(handoff, Failure("handoff", fault))
            return
        incoming = IncomingChunk(handoff, peer, chunk, handoff.plan.of_chunk(chunk))
        if flaw := _check(incoming):
            self._fail(handoff, Failure("handoff", flaw))
            return
        load, handoff.state, handoff.announced = handoff.load, "transferring", chunk.extent.stop
        handoff.latest, load.cached_tokens = chunk, chunk.cached_tokens
        load.host_tokens, load.store_tokens = chunk.host_tokens, chunk.store_tokens
        load.queue_seconds, load.prefill_seconds = chunk.queue_seconds, chunk.prefill_seconds
        if logprobs := load.request.prompt_logprobs:
            logprobs.record(chunk.start, chunk.logprobs)
        if incoming.plan.token_bytes:
            self._unread[handoff.dp_rank].append(incoming)
            self._read_more(handoff.dp_rank)
        else:
            self._accept(incoming)

    def _read_more(self, dp_rank: int) -> None:
        while self._unread[dp_rank] and self.free_slots[dp_rank]:
            handoff, peer, chunk, plan = incoming = self._unread[dp_rank].popleft()
            if not handoff.over:
                slot = self.free_slots[dp_rank].pop()
                self._reading[dp_rank][slot] = self._clock()
                done = partial(self._was_read, incoming, slot)
                self._staging.read(peer.remote, plan, chunk, dp_rank, slot, done)

    def _was_read(self, incoming: IncomingChunk, slot: int, error: str | None) -> None:
        handoff, peer, chunk, _ = incoming
        del self._reading[handoff.dp_rank][slot]
        if error:
            self._disconnect(peer, error)
        if handoff.over:
            self._free(handoff.dp_rank, slot)
        else:
            handoff.unconfirmed[chunk.lease] = slot, incoming
            peer.send(ConfirmLease(handoff.id, chunk.lease))

    def _disconnect(self, peer: SourcePeer, error: str) -> None:
        """Each failed read costs a slot's memory, so read no more until a new connection has been made.

        Otherwise one worker with a broken fabric would use up the quarantine of all that read from it. Wrong
        bytes cost no slot, but the connection that brought them may be out of step.
        """
        self._unread = [deque(each for each in unread if each.peer is not peer) for unread in self._unread]
        self._fail_all(peer, Failure("handoff", error))
        peer.close(error)

    def _unpacked(self, incoming: IncomingChunk, slot: int, error: str | None) -> None:
        handoff, peer, chunk, _ = incoming
        if error:
            self._disconnect(peer, f"in {_describe(chunk)}, {error}")
        else:
            self._accept(incoming)
        handoff.unpacking -= 1
        self._free(handoff.dp_rank, slot)
        self._finish_if_idle(handoff)

    def _accept(self, incoming: IncomingChunk) -> None:
        handoff, peer, chunk, plan = incoming
        load = handoff.load
        if not load.request.is_probe:
            self.bytes_received += plan.token_bytes
        load.bytes += plan.token_bytes
        handoff.progressed_at, handoff.early[chunk.extent.start] = self._clock(), chunk.extent.stop
        while handoff.arrived in handoff.early:
            handoff.arrived = handoff.early.pop(handoff.arrived)
        is_whole = handoff.arrived == handoff.end + len(handoff.plan.pieces)
        load.num_loaded_tokens = handoff.end if is_whole else min(handoff.arrived, handoff.end - 1)
        self._updated[load] = None
        if is_whole and not handoff.over:
            if handoff.source.on_whole and handoff.latest:
                handoff.source.on_whole(peer, handoff.latest)
            self._end(handoff, "done")

    def _free(self, dp_rank: int, slot: int) -> None:
        self.free_slots[dp_rank].append(slot)
        self._read_more(dp_rank)

    def _fail_all(self, peer: SourcePeer, failure: Failure) -> None:
        for handoff in [each for each in self._handoffs.values() if each.peer is peer]:
            self._fail(handoff, failure)

    def _fail(self, handoff: IncomingHandoff, failure: Failure) -> None:
        if not handoff.over:
            # "draining" would tell the router that this decode worker is leaving.
            code, load = "handoff" if failure.code == "draining" else failure.code, handoff.load
            where = f"the handoff from {handoff.source.name} failed while {handoff.state}"
            load.failure = Failure(code, f"{where}: {failure.message}")
            self._end(handoff, "failed")

    def _end(self, handoff: IncomingHandoff, state: Literal["done", "failed"]) -> None:
        handoff.state = state
        del self._handoffs[handoff.id], self._by_load[handoff.load]
        if handoff.peer:
            handoff.peer.send(ReleaseHandoff(handoff.id))
        while handoff.unconfirmed:
            self._free(handoff.dp_rank, handoff.unconfirmed.popitem()[1][0])
        self._finish_if_idle(handoff)

    def _finish_if_idle(self, handoff: IncomingHandoff) -> None:
        if handoff.over and not handoff.unpacking:
            handoff.load.done, self._updated[handoff.load] = True, None


def _check(incoming: IncomingChunk) -> str | None:
    """What is wrong with the announcement of a chunk that was expected, if anything."""
    handoff, peer, chunk, plan = incoming
    if not peer.remote.contains(chunk):
        return "a chunk lies outside its staging memory"
    if plan.token_bytes and list(map(len, chunk.checksums)) != list(map(len, plan.packs)):
        return "a chunk came without its checksums"
    if handoff.load.request.prompt_logprobs and len(chunk.logprobs) != chunk.end - chunk.start:
        return "a chunk came without its log-probabilities"
    return None


def _describe(chunk: KVChunk) -> str:
    positions = f"positions {chunk.start} to {chunk.end}"
    if chunk.piece is None:
        return positions
    piece = f"piece {chunk.piece} of the state"
    return piece if chunk.start == chunk.end else f"{positions} and {piece}"
