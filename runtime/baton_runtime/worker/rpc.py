"""How a replica's leader asks a rank for something, and is called back."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

import msgspec

from baton_runtime.protocol.connection import Connection
from baton_runtime.protocol.messages import Message, RpcCall, RpcReply

E = TypeVar("E", bound=msgspec.Struct)
Done = Callable[[Any], None]

_encode = msgspec.msgpack.Encoder().encode
_decoder = cache(msgspec.msgpack.Decoder)


class Rpc:
    """Each rank has one. An errand is any struct, and a rank gets its errands in the order of asking.

    None can fail, because the loss of a rank ends the replica.
    """

    def __init__(self) -> None:
        self.links: dict[int, Connection] = {}  # by rank; a follower has only the leader's
        self.after_reply: Callable[[], None] = lambda: None
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._handlers: dict[str, tuple[type, Callable[[Any, Done], None]]] = {}
        self._open: dict[int, tuple[Any, Done]] = {}
        self._ids = count()

    def serve(self, kind: type[E], handler: Callable[[E, Done], None]) -> None:
        """`handler` runs on the event loop. It calls its second argument once, from any thread."""
        assert kind.__name__ not in self._handlers
        self._handlers[kind.__name__] = kind, handler

    def call(self, rank: int, call: msgspec.Struct, returns: Any, done: Done) -> None:
        """`done` gets a value of the type `returns`: later, and on the event loop."""
        self.call_each([rank], call, returns, lambda _, value: done(value))

    def call_each(
        self, ranks: Sequence[int], call: msgspec.Struct, returns: Any, done: Callable[[int, Any], None]
    ) -> None:
        """`done` gets each rank with its value, as they come."""
        kind, body = type(call).__name__, msgspec.Raw(_encode(call) if any(ranks) else b"")
        for rank in ranks:
            if rank:
                self._open[number := next(self._ids)] = returns, partial(done, rank)
                self.links[rank].send(RpcCall(number, kind, body))
            else:
                self._handle(kind, call, partial(self._finish, partial(done, rank)))

    def call_all(
        self, ranks: Sequence[int], call: msgspec.Struct, returns: Any, done: Callable[[list[Any]], None]
    ) -> None:
        """`done` gets the values in the order of `ranks`, which must not be empty."""
        values: dict[int, Any] = {}

        def collect(rank: int, value: Any) -> None:
            values[rank] = value
            if len(values) == len(ranks):
                done([values[rank] for rank in ranks])

        self.call_each(ranks, call, returns, collect)

    async def gather(self, ranks: Sequence[int], call: msgspec.Struct, returns: Any) -> list[Any]:
        values: asyncio.Queue[list[Any]] = asyncio.Queue()
        self.call_all(ranks, call, returns, values.put_nowait)
        return await values.get()

    def receive(self, link: Connection, message: Message) -> None:
        if isinstance(message, RpcReply):
            returns, done = self._open.pop(message.id)
            self._finish(done, _decoder(returns).decode(message.body))
        elif isinstance(message, RpcCall):
            call = _decoder(self._handlers[message.kind][0]).decode(message.body)
            self._handle(
                message.kind,
                call,
                lambda value: link.send(RpcReply(message.id, msgspec.Raw(_encode(value)))),
            )

    def _handle(self, kind: str, call: msgspec.Struct, done: Done) -> None:
        def reply(value: Any) -> None:
            if returned and threading.get_ident() == self._thread:
                done(value)
            else:
                self._loop.call_soon_threadsafe(done, value)

        returned = False
        self._handlers[kind][1](call, reply)
        returned = True

    def _finish(self, done: Done, value: Any) -> None:
        done(value)
        self.after_reply()
