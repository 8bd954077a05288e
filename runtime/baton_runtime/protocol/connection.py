"""Authenticated ZMQ connections on an asyncio loop.

A connection never reconnects. So it delivers messages in order and without gaps until it closes, and then
both ends drop whatever they were doing for each other.
"""

import asyncio
import hmac
import logging
import time
from collections.abc import Callable
from functools import partial

import zmq
from zmq.utils import z85

from baton_runtime.protocol.addresses import join_address, split_address
from baton_runtime.protocol.frames import BadFrame, Message, decode, encode
from baton_runtime.protocol.messages import Goodbye, Heartbeat, Hello

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
# Counted in our own heartbeats, not on the clock: a process that was itself paused blames no peer.
SILENT_HEARTBEATS = 12
MAX_FRAME_BYTES = 256 << 20
FRAMES_PER_TURN = 256


def _listener_key(secret: str, incarnation: str) -> bytes:
    """A CURVE handshake needs the listener's public key and never reveals it, so only holders of the
    secret get through, and only to the incarnation that they meant."""
    key: bytes = z85.encode(hmac.digest(secret.encode(), b"link " + incarnation.encode(), "sha256"))
    return key


OnMessage = Callable[["Connection", Message], None]
OnClose = Callable[["Connection", str], None]


class Connection:
    """One end of a connection. `on_close` is called once, from the loop, whichever end closes it."""

    def __init__(
        self,
        incarnation: str,
        peer: str,
        write: Callable[[bytes], bool],
        dispose: Callable[[], object],
        on_message: OnMessage,
        on_close: OnClose,
    ) -> None:
        self.peer = peer  # its incarnation
        self.closed = False
        self.max_missed_heartbeats = SILENT_HEARTBEATS
        self.heard_at: float | None = None  # on the monotonic clock; None until the peer has spoken
        self.settled = asyncio.Event()  # the peer's first heartbeat has come, or the connection has closed
        self._incarnation = incarnation
        self._write, self._dispose = write, dispose
        self._on_message, self._on_close = on_message, on_close
        self._loop = asyncio.get_running_loop()
        self._silence = 0
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)

    def send(self, message: Message) -> None:
        """Never blocks or raises. On a closed connection it does nothing."""
        if not self.closed and not self._write(encode(self._incarnation, message)):
            self.close("the connection was lost")

    def close(self, reason: str) -> None:
        if self.closed:
            return
        self.closed = True
        self.settled.set()
        self._timer.cancel()
        self._write(encode(self._incarnation, Goodbye(reason)))
        self._dispose()
        self._loop.call_soon(self._on_close, self, reason)

    def receive(self, data: bytes) -> None:
        try:
            sender, message = decode(data)
            if sender != self.peer:
                raise BadFrame("a frame came from another incarnation")
        except BadFrame as error:
            log.warning("closing a connection: %s", error)
            self.close(str(error))
            return
        self._silence, self.heard_at = 0, time.monotonic()
        if isinstance(message, Goodbye):
            self.close(message.reason)
        elif not isinstance(message, Heartbeat | Hello):
            try:
                self._on_message(self, message)
            except Exception:
                self.close("a message could not be handled")  # or the connection would have a gap
                raise
        else:
            self.settled.set()

    def _beat(self) -> None:
        self._timer = self._loop.call_later(HEARTBEAT_SECONDS, self._beat)
        self._silence += 1
        if self._silence > self.max_missed_heartbeats:
            self.close(f"no heartbeat for {self.max_missed_heartbeats * HEARTBEAT_SECONDS:g} s")
        else:
            self.send(Heartbeat())


class _Socket:
    """Feeds a ZMQ socket's frames to a callback.

    Its descriptor signals changes, not levels, and a send can swallow the signal: so look after each send.
    """

    def __init__(self, socket: "zmq.Socket[bytes]", on_frame: Callable[[list[bytes]], None]) -> None:
        self.zmq = socket
        self._on_frame = on_frame
        self._loop = asyncio.get_running_loop()
        self._descriptor = socket.fileno()
        self._due = False
        self._loop.add_reader(self._descriptor, self.read)
        self._look()

    def write(self, *parts: bytes) -> bool:
        try:
            for part in parts[:-1]:
                self.zmq.send(part, zmq.NOBLOCK | zmq.SNDMORE)
            self.zmq.send(parts[-1], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        finally:
            self._look()
        return True

    def readable(self) -> bool:
        return not self.zmq.closed and bool(int(self.zmq.get(zmq.EVENTS)) & zmq.POLLIN.value)

    def read(self) -> None:
        self._due = False
        for _ in range(FRAMES_PER_TURN):
            if not self.readable():
                return
            try:
                self._on_frame(self.zmq.recv_multipart(zmq.NOBLOCK))
            except Exception:
                self._look()  # the frames behind this one would get no further signal
                raise
        self._look()

    def close(self) -> None:
        if not self.zmq.closed:
            self._loop.remove_reader(self._descriptor)
            self.zmq.close()

    def _look(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon(self.read)


def _new_socket(kind: int, host: str) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.ipv6 = ":" in host
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.sndhwm = socket.rcvhwm = 0  # a peer that stops reading also stops beating, and is closed
    socket.linger = 1000
    return socket


def dial(
    host: str,
    port: int,
    *,
    peer: str,
    incarnation: str,
    secret: str,
    on_message: OnMessage,
    on_close: OnClose,
) -> Connection:
    """Open a connection to the worker whose incarnation is `peer`. It takes messages at once."""
    raw = _new_socket(zmq.DEALER, host)
    # Never, in effect: we close it first. With -1, libzmq drops unread messages when the peer leaves.
    raw.reconnect_ivl = 10**9
    raw.curve_serverkey = zmq.curve_public(_listener_key(secret, peer))
    raw.curve_publickey, raw.curve_secretkey = zmq.curve_keypair()

    def lost(_: list[bytes]) -> None:
        while socket.readable():  # what the peer said before it left
            socket.read()
        connection.close("the connection was lost")

    def dispose() -> None:
        raw.disable_monitor()
        monitor.close()
        socket.close()

    events = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
    monitor = _Socket(raw.get_monitor_socket(events, f"inproc://monitor-{time.monotonic_ns()}"), lost)
    raw.connect(f"tcp://{join_address(host, port)}")
    socket = _Socket(raw, lambda parts: connection.receive(parts[-1]))
    connection = Connection(incarnation, peer, socket.write, dispose, on_message, on_close)
    connection.send(Hello())
    return connection


class Listener:
    """Accepts connections on `port`, or on a free one. Raises `OSError` if it cannot."""

    def __init__(
        self,
        host: str,
        port: int = 0,
        *,
        incarnation: str,
        secret: str,
        on_message: OnMessage,
        on_close: OnClose,
    ) -> None:
        raw = _new_socket(zmq.ROUTER, host)
        raw.router_mandatory = True  # a send to a peer that has gone fails, which closes its connection
        raw.curve_secretkey = _listener_key(secret, incarnation)
        raw.curve_server = True
        try:
            raw.bind(f"tcp://{join_address(host, port)}")
        except zmq.ZMQError as error:
            raw.close()
            raise OSError(error.errno, error.strerror) from None
        self.port = split_address(raw.getsockopt_string(zmq.LAST_ENDPOINT))[1]
        self._incarnation = incarnation
        self._on_message, self._on_close = on_message, on_close
        self._connections: dict[bytes, Connection] = {}
        self._socket = _Socket(raw, self._route)

    def close(self, reason: str) -> None:
        for connection in list(self._connections.values()):
            connection.close(reason)
        self._socket.close()

    def _route(self, parts: list[bytes]) -> None:
        identity, data = parts[0], parts[-1]
        if connection := self._connections.get(identity):
            connection.receive(data)
            return
        write = partial(self._socket.write, identity)
        try:
            sender, message = decode(data)
            if not isinstance(message, Hello):
                raise BadFrame("this connection was closed")
        except BadFrame as error:
            write(encode(self._incarnation, Goodbye(str(error))))
            return
        dispose = partial(self._connections.pop, identity)
        connection = Connection(self._incarnation, sender, write, dispose, self._on_message, self._on_close)
        self._connections[identity] = connection
        connection.send(Heartbeat())
