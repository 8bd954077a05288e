"""The other end of a handoff, as the KV sender and the KV receiver see it."""

from collections.abc import Callable
from typing import Protocol

from baton_runtime.kv_transfer.replica_staging import RemoteLayout
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import Failure

# Each DP rank of both workers has this many staging slots. One peer may occupy half, so a stalled one blocks
# no other.
SLOTS = 8
SLOTS_PER_PEER = SLOTS // 2
# And this many for reverse handoffs, so that neither direction ever waits for the other. One peer may occupy
# them all: if it stalls, the others only compute more.
REVERSE_SLOTS = 2
LEASE_SECONDS = 5.0


class Peer(Protocol):
    def send(self, message: Message) -> None: ...


class SourcePeer(Peer, Protocol):
    """A worker that sends KV, as the one that reads it sees it."""

    remote: RemoteLayout

    def close(self, reason: str) -> None:
        """Let go of it, so that the next handoff connects anew."""


class PeerListener(Protocol):
    def receive(self, peer: SourcePeer, message: Message) -> None: ...

    def lost(self, peer: SourcePeer, reason: str) -> None: ...


Connected = Callable[[SourcePeer | Failure], None]
# Reaches the prefill worker at an address. The callback is called later, on the event loop.
Connect = Callable[[str, Connected], None]
