"""The decode worker's half of the handoff: ask, read, confirm, unpack."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Literal

from baton_runtime.kv_transfer.peers import SLOTS, PrefillPeer
from baton_runtime.kv_transfer.plan import TransferPlan
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.options import EngineOptions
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
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.scheduler import Scheduler

Connect = Callable[[str, Callable[[PrefillPeer | Failure], None]], None]


@dataclass(slots=True, eq=False)
class IncomingHandoff:
    id: int
    request: Request
    dp_rank: int  # a read may outlive the request's stay in it
    address: str
    on_settled: Callable[["IncomingHandoff"], None]
    progressed_at: float
    announced: int  # where the next chunk must start
    received: int  # every position before this one is in the request's pages
    state: Literal["bootstrapping", "waiting", "transferring", "done", "failed"] = "bootstrapping"
    failure: Failure | None = None
    source: PrefillPeer | None = None
    plan: TransferPlan = field(init=False)  # set with `source`
    last_chunk: KVChunk | None = None
    bytes: int = 0
    unconfirmed: dict[int, tuple[int, KVChunk]] = field(default_factory=dict)  # lease: slot and chunk
    unpacking: int = 0
    landed: dict[int, int] = field(default_factory=dict)  # start: end of chunks that overtook another

    @property
    def over(self) -> bool:
        return self.state in ("done", "failed")


class KVReceiver:
    """Only `unpack` writes to pages: from a slot that every rank has filled, under a lease that held.
    Positions count as received, and reach the prefix cache, only if their checksums were right on every rank.

    A handoff pins its request until its last unpack is over, and only then calls `on_settled`.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        staging: ReplicaStaging,
        connect: Connect,
        options: EngineOptions,
        clock: Callable[[], float],
    ) -> None:
        self.bytes_received = 0
        self.free_slots = [list(range(SLOTS)) for _ in staging.members]  # of each lane
        self._scheduler, self._staging, self._connect = scheduler, staging, connect
        self._options, self._clock = options, clock
        self._handoffs: dict[int, IncomingHandoff] = {}
        self._unread: list[deque[tuple[IncomingHandoff, PrefillPeer, KVChunk]]] = [
            deque() for _ in staging.members
        ]
        self._ids = count()

    def start(
        self, request: Request, address: str, on_settled: Callable[[IncomingHandoff], None]
    ) -> IncomingHandoff:
        """Fetch the KV that a request just admitted lacks, for all but its last token."""
        held = request.num_computed_tokens
        handoff = IncomingHandoff(
            next(self._ids), request, request.dp_rank, address, on_settled, self._clock(), held, held
        )
        self._handoffs[handoff.id] = handoff
        self._scheduler.suspend(request)
        self._scheduler.pin(request)
        self._connect(address, partial(self._connected, handoff))
        return handoff

    def cancel(self, handoff: IncomingHandoff) -> None:
        self._fail(handoff, Failure("handoff", "the request ended"))

    def receive(self, source: PrefillPeer, message: Message) -> None:
        if not isinstance(message, KVChunk | LeaseHeld | HandoffRefused):
            return
        handoff = self._handoffs.get(message.handoff)
        if not handoff or handoff.source is not source:
            return
        if isinstance(message, HandoffRefused):
            self._fail(handoff, message.failure)
        elif isinstance(message, KVChunk):
            self._queue(handoff, source, message)
        elif message.lease in handoff.unconfirmed:
            slot, chunk = handoff.unconfirmed.pop(message.lease)
            handoff.unpacking += 1
            done = partial(self._unpacked, handoff, source, slot, chunk)
            self._staging.unpack(handoff.plan, chunk, handoff.dp_rank, slot, handoff.request.pages, done)

    def lost(self, source: PrefillPeer, reason: str) -> None:
        for handoff in [h for h in self._handoffs.values() if h.source is source]:
            self._fail(handoff, Failure("prefill_lost", reason))

    def tick(self) -> None:
        """Renew the leases, and apply the timeouts."""
        renewals: dict[PrefillPeer, list[int]] = {}
        for handoff in list(self._handoffs.values()):
            if handoff.source:
                name, limit = "waiting", self._options.disaggregation_waiting_timeout
            else:
                name, limit = "bootstrap", self._options.disaggregation_bootstrap_timeout
            if self._clock() - handoff.progressed_at > limit:
                reason = f"no progress for {limit:g} s (--disaggregation-{name}-timeout)"
                self._fail(handoff, Failure("handoff", reason))
            elif handoff.source:
                renewals.setdefault(handoff.source, []).append(handoff.id)
        for source, ids in renewals.items():
            source.send(RenewLeases(ids))

    def _connected(self, handoff: IncomingHandoff, source: PrefillPeer | Failure) -> None:
        if isinstance(source, Failure):
            self._fail(handoff, source)
        elif not handoff.over:
            handoff.source, handoff.state, handoff.progressed_at = source, "waiting", self._clock()
            handoff.plan = plan = source.feed.next_plan()
            request, most = handoff.request, self._staging.slot_tokens
            order = PrefillRequest(
                handoff.id, request.tokens[:-1], handoff.announced, most, plan.packs, plan.token_bytes
            )
            order.probe, order.images = not request.counted, request.images
            order.variant, order.cache_salt = request.variant, request.cache_salt
            order.required = order.probe or self._options.disaggregate == "always"
            if request.scoring:
                order.scoring = request.scoring.top, request.tokens[-1]
            source.send(order)

    def _queue(self, handoff: IncomingHandoff, source: PrefillPeer, chunk: KVChunk) -> None:
        if chunk.start < handoff.announced:  # a duplicate
            return
        most = min(chunk.start + self._staging.slot_tokens, len(handoff.request.tokens) - 1)
        if chunk.start > handoff.announced or not chunk.start < chunk.end <= most:
            reason = f"expected KV from position {handoff.announced}, got {chunk.start} to {chunk.end}"
            self._fail(handoff, Failure("handoff", reason))
            return
        if not source.feed.contains(chunk):
            self._fail(handoff, Failure("handoff", "a chunk lies outside its staging memory"))
            return
        if list(map(len, chunk.checksums)) != list(map(len, handoff.plan.packs)):
            self._fail(handoff, Failure("handoff", "a chunk came without its checksums"))
            return
        if scoring := handoff.request.scoring:
            if len(chunk.scores) != chunk.end - chunk.start:
                self._fail(handoff, Failure("handoff", "a chunk came without its log-probabilities"))
                return
            scoring.record(chunk.start, chunk.scores)
        handoff.state, handoff.announced, handoff.last_chunk = "transferring", chunk.end, chunk
        self._unread[handoff.dp_rank].append((handoff, source, chunk))
        self._read_more(handoff.dp_rank)

    def _read_more(self, dp_rank: int) -> None:
        while self._unread[dp_rank] and self.free_slots[dp_rank]:
            handoff, source, chunk = self._unread[dp_rank].popleft()
            if not handoff.over:
                slot = self.free_slots[dp_rank].pop()
                done = partial(self._was_read, handoff, source, slot, chunk)
                self._staging.read(source.feed, handoff.plan, chunk, dp_rank, slot, done)

    def _was_read(
        self, handoff: IncomingHandoff, source: PrefillPeer, slot: int, chunk: KVChunk, error: str | None
    ) -> None:
        if error:
            self._give_up(source, error)
        if handoff.over:
            self._free(handoff.dp_rank, slot)
        else:
            handoff.unconfirmed[chunk.lease] = slot, chunk
            source.send(ConfirmLease(handoff.id, chunk.lease))

    def _give_up(self, source: PrefillPeer, error: str) -> None:
        """Each failed read costs a slot's memory, so read no more until a new connection has proved the way.

        Otherwise one prefill worker with a broken fabric would wear out every decode worker. Wrong bytes
        cost no slot, but the connection that brought them may be out of step.
        """
        self._unread = [
            deque(entry for entry in dp_rank if entry[1] is not source) for dp_rank in self._unread
        ]
        for handoff in [h for h in self._handoffs.values() if h.source is source]:
            self._fail(handoff, Failure("handoff", error))
        source.close(error)

    def _unpacked(
        self, handoff: IncomingHandoff, source: PrefillPeer, slot: int, chunk: KVChunk, error: str | None
    ) -> None:
        if error:
            self._give_up(source, f"in positions {chunk.start} to {chunk.end}, {error}")
        else:
            self._accept(handoff, chunk)
        handoff.unpacking -= 1
        self._free(handoff.dp_rank, slot)
        if handoff.over:
            self._settle(handoff)
        elif handoff.received == len(handoff.request.tokens) - 1:
            self._end(handoff, "done")

    def _accept(self, handoff: IncomingHandoff, chunk: KVChunk) -> None:
        size = (chunk.end - chunk.start) * handoff.plan.token_bytes
        if handoff.request.counted:
            self.bytes_received += size
        handoff.bytes += size
        handoff.progressed_at = self._clock()
        handoff.landed[chunk.start] = chunk.end
        while handoff.received in handoff.landed:
            handoff.received = handoff.landed.pop(handoff.received)
        if (
            handoff.request.state is RequestStatus.RECEIVING
        ):  # now, so that little is left to cache after the last
            self._scheduler.fill(handoff.request, handoff.received)

    def _free(self, dp_rank: int, slot: int) -> None:
        self.free_slots[dp_rank].append(slot)
        self._read_more(dp_rank)

    def _fail(self, handoff: IncomingHandoff, failure: Failure) -> None:
        if not handoff.over:
            # "draining" would tell the router that this decode worker is leaving.
            code = "handoff" if failure.code == "draining" else failure.code
            where = f"the handoff from prefill worker {handoff.address} failed while {handoff.state}"
            handoff.failure = Failure(code, f"{where}: {failure.message}")
            self._end(handoff, "failed")

    def _end(self, handoff: IncomingHandoff, state: Literal["done", "failed"]) -> None:
        handoff.state = state
        del self._handoffs[handoff.id]
        if handoff.source:
            handoff.source.send(ReleaseHandoff(handoff.id))
        while handoff.unconfirmed:
            self._free(handoff.dp_rank, handoff.unconfirmed.popitem()[1][0])
        self._settle(handoff)

    def _settle(self, handoff: IncomingHandoff) -> None:
        if handoff.unpacking:
            return
        request = handoff.request
        if request.state is RequestStatus.RECEIVING:
            self._scheduler.resume(request)
            handoff.on_settled(handoff)
        self._scheduler.unpin(request)
