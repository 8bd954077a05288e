"""Sending a prefix out of the cache: in a reverse handoff, or as the snapshot of a handed-off prompt."""

from collections.abc import Callable

from baton_runtime.kv_transfer.peers import REVERSE_SLOTS, Peer
from baton_runtime.kv_transfer.receiver import KVReceiver
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.sender import KVSender, first_positions
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.handoff import HandoffRefused, PrefixRequest
from baton_runtime.protocol.messages import Failure
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.request import Request, RequestStatus

NOT_OFFERED = Failure("handoff", "no handoff that is under way has offered that prefix")
EVICTED = Failure("handoff", "its prefix cache no longer has all of it")


class PrefixLender:
    """A peer names a handoff that is under way, never tokens, so it gets only a prefix of that prompt.

    Each prefix is sent as a request that the scheduler does not know. It holds cached pages and a snapshot,
    which no step writes, and needs neither a place in the queue nor a free page.
    """

    def __init__(
        self, caches: ReplicaCaches, sender: KVSender, request_of: Callable[[Peer, int], Request | None]
    ) -> None:
        self.sender = sender
        self.prefixes: dict[Request, None] = {}  # that hold pages, oldest first
        self._caches, self._request_of = caches.of_dp_ranks, request_of

    def receive(self, peer: Peer, message: Message) -> None:
        if not isinstance(message, PrefixRequest):
            self.sender.receive(peer, message)
        elif (peer, message.order.handoff) not in self.sender.handoffs and (
            failure := self._lend(peer, message)
        ):
            peer.send(HandoffRefused(message.order.handoff, failure))

    def lost(self, peer: Peer, reason: str) -> None:
        self.sender.lost(peer)

    def tick(self) -> None:
        self.sender.tick()

    def poll(self) -> None:
        """A prefix that is wholly packed is held only until the copies are over."""
        if not self.prefixes:
            return
        sending = [self.sender.by_request[r] for r in self.prefixes if r.status is RequestStatus.RUNNING]
        self.sender.send_computed(sending)
        for handoff in sending:
            if handoff.packed == handoff.end:
                self.end(handoff.request)

    def pin(self, request: Request) -> None:
        request.pins += 1

    def unpin(self, request: Request) -> None:
        request.pins -= 1
        self._release_if_unused(request)

    def end(self, request: Request) -> None:
        request.status = RequestStatus.ENDED
        self._release_if_unused(request)

    def _lend(self, peer: Peer, message: PrefixRequest) -> Failure | None:
        request, end, order = self._request_of(peer, message.offered_by), message.end, message.order
        if not (request and request.kv.hashes and end <= len(request.tokens)):
            return NOT_OFFERED
        if failure := self.sender.check(order, end):
            return failure
        prefix = Request(request.tokens[:end], end, None, end, keep_from=first_positions(order))
        if not self._caches[request.dp_rank].hold_prefix(prefix.kv, request.kv.hashes, end):
            return EVICTED
        prefix.status, prefix.num_computed_tokens = RequestStatus.RUNNING, end
        prefix.dp_rank, prefix.flow = request.dp_rank, request.flow
        self.prefixes[prefix] = None
        self.sender.open(peer, prefix, self, order)
        return None

    def _release_if_unused(self, prefix: Request) -> None:
        if prefix.status is RequestStatus.ENDED and not prefix.pins and prefix in self.prefixes:
            del self.prefixes[prefix]
            self._caches[prefix.dp_rank].release_prefix(prefix.kv)


def reverse_lender(
    caches: ReplicaCaches, staging: ReplicaStaging, receiver: KVReceiver, clock: Callable[[], float]
) -> PrefixLender:
    """A decode worker's. `receiver` has its handoffs from prefill workers."""
    sender = KVSender(staging, caches.has_only_windows, clock, REVERSE_SLOTS, REVERSE_SLOTS)
    return PrefixLender(caches, sender, receiver.request_of)
