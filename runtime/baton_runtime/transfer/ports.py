"""What the two halves of the handoff need from the world. Every callback comes later, from the loop."""

from collections.abc import Callable
from typing import Protocol

from baton_runtime.protocol import Message

# Both workers have this many staging slots. One peer may occupy half, so a stalled one blocks no other.
SLOTS = 8
SLOTS_PER_PEER = SLOTS // 2
LEASE_SECONDS = 5.0


class Peer(Protocol):
    def send(self, message: Message) -> None: ...


class Source(Peer, Protocol):
    """A prefill worker, as a decode worker sees it."""

    def read(self, offset: int, tokens: int, slot: int, done: Callable[[str | None], None]) -> None:
        """Copy a chunk from its staging memory into one of our slots. `done` gets the error, if any."""

    def close(self, reason: str) -> None:
        """Let go of it, so that the next handoff connects anew."""


class Staging(Protocol):
    """The slots through which KV passes. `pages` are a request's; [start, end) are positions in it."""

    slot_tokens: int
    token_bytes: int

    def pack(self, slot: int, pages: list[int], start: int, end: int, done: Callable[[], None]) -> None: ...

    def unpack(self, slot: int, pages: list[int], start: int, end: int, done: Callable[[], None]) -> None: ...

    def quarantine(self, slot: int) -> None:
        """Give the slot new memory, because bytes of a failed read may still land in the old."""
