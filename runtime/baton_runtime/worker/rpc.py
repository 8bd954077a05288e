"""RPC between a replica's leader and its ranks."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

import msgspec

from baton_runtime.protocol.connection import Connection
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import RpcCall, RpcReply

E = TypeVar("E", bound=msgspec.Struct)
Done = Callable[[Any], None]

_encode = msgspec.msgpack.Encoder().encode
_decoder = cache(msgspec.msgpack.Decoder)


class Rpc:
    """Each rank has one. A request is any struct, and a rank gets its requests in the order of the calls.

    None can fail, because the loss of a rank ends the replica.
    """

    def __init__(self) -> None:
        self.connections: dict[int, Connection] = {}  # by rank; a follower has only the leader's
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._handlers: dict[str, tuple[type, Callable[[Any, Done], None]]] = {}
        self._open: dict[int, tuple[Any, Done]] = {}
        self._ids = count()

    def serve(self, kind: type[E], handler: Callable[[E, Done], None]) -> None:
        """`handler` runs on the event loop. It calls its second argument once, from any thread."""
        assert kind.__name__ not in self._handlers
        self._handlers[kind.__name__] = kind, handler

    def call(self, rank: int, request: msgspec.Struct, returns: Any, done: Done) -> None:
        """`done` gets a value of the type `returns`: later, and on the event loop."""
        self.call_each([rank], request, returns, lambda _, value: done(value))

    def call_each(
        self, ranks: Sequence[int], request: msgspec.Struct, returns: Any, done: Callable[[int, Any], None]
    ) -> None:
        """`done` gets each rank with its value, as they come."""
        kind, body = type(request).__name__, msgspec.Raw(_encode(request) if any(ranks) else b"")
        for rank in ranks:
            if rank:
                self._open[number := next(self._ids)] = returns, partial(done, rank)
                self.connections[rank].send(RpcCall(number, kind, body))
            else:
                self._handle(kind, request, partial(done, rank))

    def call_all(
        self, ranks: Sequence[int], request: msgspec.Struct, returns: Any, done: Callable[[list[Any]], None]
    ) -> None:
        """`done` gets the values in the order of `ranks`, which must not be empty."""
        values: dict[int, Any] = {}

        def collect(rank: int, value: Any) -> None:
            values[rank] = value
            if len(values) == len(ranks):
                done([values[rank] for rank in ranks])

        self.call_each(ranks, request, returns, collect)

    async def gather(self, ranks: Sequence[int], request: msgspec.Struct, returns: Any) -> list[Any]:
        values: asyncio.Queue[list[Any]] = asyncio.Queue()
        self.call_all(ranks, request, returns, values.put_nowait)
        return await values.get()

    def receive(self, connection: Connection, message: Message) -> None:
        if isinstance(message, RpcReply):
            returns, done = self._open.pop(message.id)
            done(_decoder(returns).decode(message.body))
        elif isinstance(message, RpcCall):
            request = _decoder(self._handlers[message.kind][0]).decode(message.body)
            self._handle(
                message.kind,
                request,
                lambda value: connection.send(RpcReply(message.id, msgspec.Raw(_encode(value)))),
            )

    def _handle(self, kind: str, request: msgspec.Struct, done: Done) -> None:
        def reply(value: Any) -> None:
            if returned and threading.get_ident() == self._thread:
                done(value)
            else:
                self._loop.call_soon_threadsafe(done, value)

        returned = False
        self._handlers[kind][1](request, reply)
        returned = True
