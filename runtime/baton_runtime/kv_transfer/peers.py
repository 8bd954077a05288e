"""What the two halves of the handoff need from the world. Every callback comes later, from the loop."""

from typing import Protocol

from baton_runtime.kv_transfer.replica_staging import RemoteLayout
from baton_runtime.protocol.messages import Message

# Each lane of both workers has this many staging slots. One peer may occupy half, so a stalled one blocks no
# other.
SLOTS = 8
SLOTS_PER_PEER = SLOTS // 2
LEASE_SECONDS = 5.0


class Peer(Protocol):
    def send(self, message: Message) -> None: ...


class PrefillPeer(Peer, Protocol):
    """A prefill worker, as a decode worker sees it."""

    feed: RemoteLayout

    def close(self, reason: str) -> None:
        """Let go of it, so that the next handoff connects anew."""
