"""The other routers of a service: their discovery, and calls to them over authenticated connections."""

import argparse
import asyncio
import itertools
import logging
import math
import socket
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.msgpack import decode, encode

from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import join_address, split_address, write_address_file
from baton_runtime.protocol.connection import Connection, Listener, dial
from baton_runtime.protocol.discovery import AddressFolder, DiscoverySource, DnsName
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import RpcCall, RpcReply

log = logging.getLogger(__name__)

T = TypeVar("T")
C = TypeVar("C", bound="PeerCall[Any]")

CALL_SECONDS = 2.0
DIAL_SECONDS = 1.0  # for a router that is there to introduce itself
REDIAL_SECONDS = 1.0
ASK_ROUNDS = 4  # two routers may have two connections, and then make a third
QUIET_SECONDS = 1.5
UNREACHED_SECONDS = 90.0  # longer than a pod takes to start, and than DNS remembers one
# A connection's key derives from the secret and its listener's name, which is this one for every router.
_LISTENER = "router"
_STATUS = "status"


class PeerSettings(NamedTuple):
    source: DiscoverySource | None = None  # where the service's routers are listed
    host: str = "127.0.0.1"
    port: int = 0
    listing: Path | None = None  # the file in which this router lists itself

    @staticmethod
    def from_flags(flags: argparse.Namespace) -> "PeerSettings":
        """Routers that find their workers in a folder find each other there too."""
        if flags.peers:
            address = flags.peers.removeprefix("dns:")
            try:
                return PeerSettings(DnsName(address), flags.host, split_address(address)[1])
            except ValueError:
                raise ConfigurationError(f"--peers {flags.peers}: expected dns:NAME:PORT") from None
        if workers := next((text[4:] for text in flags.workers if text.startswith("dir:")), None):
            folder = Path(workers, ".routers")
            # A router that is restarted replaces the file that it had.
            name = uuid.uuid5(uuid.NAMESPACE_URL, flags.address_file) if flags.address_file else uuid.uuid4()
            return PeerSettings(AddressFolder(str(folder)), listing=folder / name.hex)
        return PeerSettings()


class PeerCall(Struct, Generic[T]):
    """Like all wire messages, calls only gain fields. A router ignores a kind that it does not know."""

    kind: ClassVar[str]  # its name on the wire
    answer: ClassVar[Any]  # `T`, for the decoder


class PeerStatus(Struct):
    """The first message each way, and again whenever it changes."""

    id: str
    address: str  # of its listener, if it has dialled this connection
    is_leaving: bool
    others: list[str]  # the addresses of its peers, since DNS can take half a minute to list a new pod


@dataclass(eq=False)
class _PeerLink:
    address: str = ""
    own_address: str = ""
    status: PeerStatus | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)  # it has a status, or has closed
    calls: dict[int, "asyncio.Future[Raw | None]"] = field(default_factory=dict)


class RouterPeers:
    """A connection carries calls both ways, so it is enough that one of two routers finds the other."""

    def __init__(self, settings: PeerSettings, secret: str) -> None:
        self.on_change: list[Callable[[], None]] = []  # a router comes, goes or begins to leave
        self.on_connect: list[Callable[[str], None]] = []  # that router may have missed earlier calls
        self.id = uuid.uuid4().hex
        self.is_leaving = self._is_closed = False
        self.discovered = asyncio.Event()
        self._source, self._secret, self._listing = settings.source, secret, settings.listing
        self._served: dict[str, tuple[type[PeerCall[Any]], Callable[[Any, str], object]]] = {}
        self._links: dict[Connection, _PeerLink] = {}
        self._peers: dict[str, Connection] = {}
        self._listed: set[str] = set()
        self._dialled_at: dict[str, float] = {}
        self._unreached_since: dict[str, float] = {}
        self._awaited: dict[_PeerLink, float] = {}  # links whose routers are given until then to answer
        self._ticked_at, self._woke_at = time.monotonic(), -math.inf
        self._ids = itertools.count(1)
        try:
            self._listener = Listener(
                settings.host,
                settings.port,
                incarnation=_LISTENER,
                secret=secret,
                on_message=self._receive,
                on_close=self._forget,
            )
            self.port = self._listener.port
            if self._listing:
                self._listing.parent.mkdir(parents=True, exist_ok=True)
                write_address_file(str(self._listing), settings.host, self.port)
        except OSError as error:
            raise ConfigurationError(f"cannot listen for other routers: {error}") from None

    def serve(self, call: type[C], answer: Callable[[C, str], object]) -> None:
        """`answer` gets each call of that type, and the router that makes it."""
        self._served[call.kind] = call, answer

    def __iter__(self) -> Iterator[str]:
        return iter(self._peers)

    def __contains__(self, peer: str) -> bool:
        return peer in self._peers

    def staying(self) -> set[str]:
        """Those that are not draining."""
        statuses = (self._links[connection].status for connection in self._peers.values())
        return {status.id for status in statuses if status and not status.is_leaving}

    def is_quiet(self, peer: str) -> bool:
        return time.monotonic() - (self._peers[peer].heard_at or 0) > QUIET_SECONDS

    def was_paused(self) -> bool:
        """Whether this router has only just woken, and so may not have heard the latest from the others."""
        now = time.monotonic()
        return now - self._ticked_at > QUIET_SECONDS or now - self._woke_at < DIAL_SECONDS

    async def call(self, peer: str, call: PeerCall[T], seconds: float = CALL_SECONDS) -> T:
        """Raises `ConnectionError` if there is no answer."""
        if connection := self._peers.get(peer):
            number, calls = next(self._ids), self._links[connection].calls
            answer = calls[number] = asyncio.get_running_loop().create_future()
            connection.send(RpcCall(number, call.kind, Raw(encode(call))))
            try:
                with suppress(TimeoutError, msgspec.DecodeError):
                    async with asyncio.timeout(seconds):
                        if (body := await answer) is not None:
                            result: T = decode(body, type=call.answer)
                            return result
            finally:
                del calls[number]
        raise ConnectionError("a router did not answer")

    async def ask_all(self, call: PeerCall[T]) -> AsyncGenerator[tuple[str, T], None]:
        """The answers as they come. After the last, it raises `ConnectionError` if a router was silent.

        A router counts as gone only once it does not answer a new connection either. After a pause of this
        router, all its connections close, though the others live.
        """
        await self.discovered.wait()
        answered, tried = set[str](), set[Connection]()
        for _ in range(ASK_ROUNDS):
            new = {
                peer: each for peer, each in self._peers.items() if peer not in answered and each not in tried
            }
            tried.update(new.values())
            asked = {asyncio.ensure_future(self.call(peer, call)): peer for peer in new}
            pending = set(asked)
            try:
                while pending:
                    done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                    for task in [task for task in done if not task.exception()]:
                        answered.add(asked[task])
                        yield asked[task], task.result()
            finally:
                for task in pending:
                    if not task.cancel():
                        task.exception()
            await self._await_dialled()
        if self._peers.keys() - answered:
            raise ConnectionError("a router did not answer")

    def tell(self, peer: str, call: PeerCall[Any]) -> None:
        """Calls to one router arrive in order, and none is lost between two calls of `on_connect`."""
        if connection := self._peers.get(peer):
            connection.send(RpcCall(0, call.kind, Raw(encode(call))))

    def tell_all(self, call: PeerCall[Any]) -> None:
        message = RpcCall(0, call.kind, Raw(encode(call)))
        for connection in list(self._peers.values()):
            connection.send(message)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._discover())
            while True:
                if time.monotonic() - self._ticked_at > QUIET_SECONDS:
                    self._woke_at = time.monotonic()
                self._ticked_at = time.monotonic()
                await asyncio.sleep(QUIET_SECONDS / 3)

    def leave(self) -> None:
        self.is_leaving = True
        self._announce()

    def close(self) -> None:
        self._source, self._listed, self._is_closed = None, set(), True
        for connection in list(self._links):
            connection.close("the router has shut down")
        self._listener.close("the router has shut down")
        if self._listing:
            self._listing.unlink(missing_ok=True)

    async def _discover(self) -> None:
        if self._source:
            self._listed = await self._source.candidates()
            self._dial_new()
            self._awaited |= dict.fromkeys(self._links.values(), time.monotonic() + DIAL_SECONDS)
            await self._await_dialled()
        self.discovered.set()
        while source := self._source:
            await asyncio.sleep(max(source.interval, 0.5))
            self._listed = await source.candidates()
            self._dial_new()
            self._warn_of_unreached()

    async def _await_dialled(self) -> None:
        for link, due in list(self._awaited.items()):
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await link.settled.wait()
            self._awaited.pop(link, None)

    def _dial_new(self) -> None:
        now, links = time.monotonic(), self._links.items()
        known = self._listed.union(*(link.status.others for _, link in links if link.status))
        self._dialled_at = {key: at for key, at in self._dialled_at.items() if now - at < REDIAL_SECONDS}
        connected = {link.address for connection, link in links if not connection.closed}
        for address in known - connected - self._dialled_at.keys():
            self._dial(address)

    def _dial(self, address: str) -> _PeerLink | None:
        if self._is_closed:
            return None
        self._dialled_at[address] = time.monotonic()
        host, port = split_address(address)
        try:
            link = _PeerLink(address, join_address(_source_address(host, port), self.port))
        except OSError:  # there is no route to it
            return None
        connection = dial(
            host,
            port,
            peer=_LISTENER,
            incarnation=self.id,
            secret=self._secret,
            on_message=self._receive,
            on_close=self._forget,
        )
        self._links[connection] = link
        self._send_status(connection)
        return link

    def _warn_of_unreached(self) -> None:
        now, reached = time.monotonic(), {link.address for link in self._links.values() if link.status}
        self._unreached_since = {
            each: self._unreached_since.get(each, now) for each in self._listed - reached
        }
        for address, since in self._unreached_since.items():
            if now - since > UNREACHED_SECONDS:
                self._unreached_since[address] = math.inf
                log.warning(
                    "the router at %s cannot be reached, so it shares no limits or stored responses", address
                )

    def _send_status(self, connection: Connection) -> None:
        others = [address for each in self._peers.values() if (address := self._links[each].address)]
        status = PeerStatus(self.id, self._links[connection].own_address, self.is_leaving, others)
        connection.send(RpcCall(0, _STATUS, Raw(encode(status))))

    def _announce(self) -> None:
        for connection in list(self._links):
            self._send_status(connection)

    def _receive(self, connection: Connection, message: Message) -> None:
        link = self._links.get(connection)
        if isinstance(message, RpcCall) and message.kind == _STATUS:
            self._on_status(connection, decode(message.body, type=PeerStatus))
        elif isinstance(message, RpcCall) and link and link.status and message.kind in self._served:
            call, serve = self._served[message.kind]
            answer = serve(decode(message.body, type=call), link.status.id)
            if message.id:
                connection.send(RpcReply(message.id, Raw(encode(answer))))
        elif isinstance(message, RpcReply) and link:
            waiting = link.calls.get(message.id)
            if waiting and not waiting.done():
                waiting.set_result(message.body)

    def _on_status(self, connection: Connection, status: PeerStatus) -> None:
        if connection.closed:
            return
        if not (link := self._links.get(connection)):
            link = self._links[connection] = _PeerLink(status.address)
            self._send_status(connection)
        before, link.status = link.status, status
        link.settled.set()
        if status.id == self.id:  # discovery lists this router too. The link stays, so it is dialled once.
            return
        if status.id not in self._peers:
            self._use(status.id, connection)
            log.info("found the router at %s", link.address)
            self._announce()
        if not before or before.is_leaving != status.is_leaving:
            self._changed()
        if self._source:
            self._dial_new()

    def _use(self, peer: str, connection: Connection) -> None:
        self._peers[peer] = connection
        for listener in self.on_connect:
            listener(peer)

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()

    def _forget(self, connection: Connection, reason: str) -> None:
        if not (link := self._links.pop(connection, None)):
            return
        link.settled.set()
        self._awaited.pop(link, None)
        for waiting in link.calls.values():
            if not waiting.done():
                waiting.set_result(None)
        if link.status and self._peers.get(peer := link.status.id) is connection:
            del self._peers[peer]
            for other, each in self._links.items():  # two routers may have dialled each other at once
                if each.status and each.status.id == peer and not other.closed:
                    self._use(peer, other)
                    return
            log.info("lost the router at %s: %s", link.address, reason)
            if link.address and (again := self._dial(link.address)):
                self._awaited[again] = time.monotonic() + DIAL_SECONDS
            self._announce()
            self._changed()


def _source_address(host: str, port: int) -> str:
    """The IP address from which this host reaches that one. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, port))
        return str(probe.getsockname()[0])
