"""How a replica's leader asks a rank for something, and is called back."""

import asyncio
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

import msgspec

from baton_runtime.links import Link
from baton_runtime.protocol import Ask, Message, Reply

E = TypeVar("E", bound=msgspec.Struct)
Done = Callable[[Any], None]

_encode = msgspec.msgpack.Encoder().encode
_decoder = cache(msgspec.msgpack.Decoder)


class Errands:
    """Each rank has one. An errand is any struct, and a rank gets its errands in the order of asking.

    None can fail, because the loss of a rank ends the replica.
    """

    def __init__(self) -> None:
        self.links: dict[int, Link] = {}  # the leader's, by rank
        self.after_reply: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._handlers: dict[str, tuple[type, Callable[[Any, Done], None]]] = {}
        self._open: dict[int, tuple[Any, Done]] = {}
        self._ids = count()

    def serve(self, kind: type[E], handler: Callable[[E, Done], None]) -> None:
        """`handler` runs on the event loop. It calls its second argument once, from any thread."""
        assert kind.__name__ not in self._handlers
        self._handlers[kind.__name__] = kind, handler

    def ask(self, rank: int, errand: msgspec.Struct, returns: Any, done: Done) -> None:
        """`done` gets a value of the type `returns`: later, and on the event loop."""
        self._ask(rank, errand, _encode(errand) if rank else b"", returns, done)

    def ask_all(
        self, ranks: Sequence[int], errand: msgspec.Struct, returns: Any, done: Callable[[list[Any]], None]
    ) -> None:
        """`done` gets the values in the order of `ranks`, which must not be empty."""
        values: dict[int, Any] = {}

        def collect(rank: int, value: Any) -> None:
            values[rank] = value
            if len(values) == len(ranks):
                done([values[rank] for rank in ranks])

        body = _encode(errand) if any(ranks) else b""
        for rank in ranks:
            self._ask(rank, errand, body, returns, partial(collect, rank))

    async def gather(self, ranks: Sequence[int], errand: msgspec.Struct, returns: Any) -> list[Any]:
        values: asyncio.Queue[list[Any]] = asyncio.Queue()
        self.ask_all(ranks, errand, returns, values.put_nowait)
        return await values.get()

    def receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Reply):
            returns, done = self._open.pop(message.id)
            self._finish(done, _decoder(returns).decode(message.body))
        elif isinstance(message, Ask):
            kind, handler = self._handlers[message.kind]

            def reply(value: Any) -> None:
                self._loop.call_soon_threadsafe(link.send, Reply(message.id, msgspec.Raw(_encode(value))))

            handler(_decoder(kind).decode(message.body), reply)

    def _ask(self, rank: int, errand: msgspec.Struct, body: bytes, returns: Any, done: Done) -> None:
        kind = type(errand).__name__
        if rank:
            self._open[number := next(self._ids)] = returns, done
            self.links[rank].send(Ask(number, kind, msgspec.Raw(body)))
        else:

            def reply(value: Any) -> None:
                self._loop.call_soon_threadsafe(self._finish, done, value)

            self._handlers[kind][1](errand, reply)

    def _finish(self, done: Done, value: Any) -> None:
        done(value)
        self.after_reply()
