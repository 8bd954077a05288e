"""The sockets between a rank and its store agent. There is one each for lookups, reads and writes."""

import socket
from collections.abc import Iterable
from typing import TypeVar

import msgspec

T = TypeVar("T")


class AgentSettings(msgspec.Struct, frozen=True):
    """The first message, beside the lookups. The answers say why it cannot connect, until one is empty."""

    address: str  # of the store's server
    secret: str
    namespace: str  # all that decides the bytes under a name
    buffer_bytes: int


class ObjectList(msgspec.Struct, frozen=True):
    names: list[bytes]
    size: int = 0  # of each


class AgentChannel:
    """Every method raises an OSError if the other side has gone, or outlasts the socket's timeout."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection

    def send(self, message: object) -> None:
        data = msgspec.msgpack.encode(message)
        self.socket.sendall(len(data).to_bytes(4) + data)

    def receive(self, kind: type[T]) -> T:
        return msgspec.msgpack.decode(self.take(int.from_bytes(self.take(4))), type=kind)

    def take(self, size: int) -> bytearray:
        self.fill([memoryview(data := bytearray(size))])
        return data

    def fill(self, views: Iterable[memoryview]) -> None:
        for view in views:
            filled = 0
            while filled < len(view):
                if not (count := self.socket.recv_into(view[filled:])):
                    raise ConnectionError("the connection has closed")
                filled += count
