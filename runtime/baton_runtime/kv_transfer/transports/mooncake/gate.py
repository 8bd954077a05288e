"""An authenticating proxy for Mooncake's ports, which have no authentication of their own.

Mooncake listens on loopback. The ports that it announces belong to `relay.py`, which lets a host through only
while that host holds a pass. A pass takes the service's secret.
"""

import hmac
import json
import logging
import os
import socket
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.mooncake import relay
from baton_runtime.kv_transfer.transports.mooncake.binding import bind_to
from baton_runtime.protocol.addresses import join_address, split_address
from baton_runtime.protocol.connection import HEARTBEAT_SECONDS, SILENT_HEARTBEATS

log = logging.getLogger(__name__)

# A little longer than a silent connection lasts, so that a paused worker never keeps one without its pass.
SILENCE_SECONDS = SILENT_HEARTBEATS * HEARTBEAT_SECONDS + 2 * relay.BEAT_SECONDS


def loopback_for(host: str) -> str:
    return "::1" if ":" in host else "127.0.0.1"


class PortGate:
    """It listens on `listen_host`, and peers know it by `host`. The relay lives as long as this object."""

    def __init__(self, host: str, listen_host: str, secret: str) -> None:
        self._listen_host, self._loopback = listen_host, loopback_for(host)
        self._pending: dict[int, tuple[socket.socket, int]] = {}  # by announced port: ours, and the real port
        with self._listen(0) as listener:
            self.port: int = listener.getsockname()[1]
            self._key = _key(secret, join_address(host, self.port))
            self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            with theirs:  # In its own session, because it must outlast a Ctrl-C while the worker drains.
                command = [sys.executable, "-I", "-S", relay.__file__]
                process = subprocess.Popen(command, stdin=theirs.fileno(), start_new_session=True)
            weakref.finalize(self, self._control.close)
            self._hand_over([self._key.hex(), SILENCE_SECONDS], listener)
        threading.Thread(target=_watch, args=(process,), name="gate", daemon=True).start()

    def bind(self, theirs: socket.socket, port: int) -> socket.socket:
        """Takes the port that an engine wants, and gives it one on loopback. It may ask twice for a port."""
        ours = self._pending[port][0] if port in self._pending else self._listen(port)
        bind_to(theirs, self._loopback, 0)
        self._pending[port] = ours, theirs.getsockname()[1]
        return ours

    def open_ports(self) -> None:
        """Those of an engine that has started."""
        for ours, port in self._pending.values():
            self._hand_over([self._loopback, port], ours)
        self.drop_ports()

    def drop_ports(self) -> None:
        """Those of an engine that has failed to."""
        while self._pending:
            self._pending.popitem()[1][0].close()

    def forward(self, port: int) -> int:
        """Returns the port at which peers reach that one of loopback."""
        with self._listen(0) as ours:
            self._hand_over([self._loopback, port], ours)
            return int(ours.getsockname()[1])

    def admit(self, host: str) -> "GatePass":
        """Lets in a peer that this process reads from."""
        everywhere = self._listen_host in ("0.0.0.0", "::")
        own = loopback_for(self._listen_host) if everywhere else self._listen_host
        return GatePass(join_address(own, self.port), self._key, host)

    def _listen(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._listen_host else socket.AF_INET
        both = self._listen_host == "::"
        return socket.create_server((self._listen_host, port), family=family, dualstack_ipv6=both)

    def _hand_over(self, message: object, listener: socket.socket) -> None:
        socket.send_fds(self._control, [json.dumps(message).encode()], [listener.fileno()])
        if not self._control.recv(16):
            raise RuntimeError("the relay for Mooncake's ports did not start")


class GatePass:
    """Keeps a gate open to this host, or to `host`, for as long as this object lives."""

    def __init__(self, address: str, key: bytes, host: str = "") -> None:
        try:
            if host and ":" not in host:  # the relay knows hosts by address
                host = socket.gethostbyname(host)
            with socket.create_connection(split_address(address), relay.ANSWER_SECONDS) as connection:
                with connection.makefile("rb") as replies:
                    connection.sendall(relay.sign(key, replies.read(relay.NONCE_BYTES), host))
                    if replies.read(1) != relay.ADMITTED:
                        raise TransferError(f"the gate at {address} refused this worker's service secret")
                kept = connection.dup()
        except OSError as error:
            raise TransferError(f"the gate at {address} cannot be reached: {error}") from None
        released = threading.Event()
        weakref.finalize(self, released.set).atexit = False
        threading.Thread(target=_beat, args=(kept, released), name="pass", daemon=True).start()


def take_pass(address: str, secret: str) -> GatePass:
    """For the gate of a peer."""
    return GatePass(address, _key(secret, address))


def _key(secret: str, address: str) -> bytes:
    """Each gate has its own, so an answer to one opens no other."""
    return hmac.digest(secret.encode(), b"gate " + address.encode(), "sha256")


def _beat(connection: socket.socket, released: threading.Event) -> None:
    with connection, suppress(OSError):  # without its pass the next read fails, and the worker reconnects
        while not released.wait(relay.BEAT_SECONDS):
            connection.sendall(b".")


def _watch(process: "subprocess.Popen[bytes]") -> None:
    if status := process.wait():
        log.error("the relay for Mooncake's ports ended with status %d, so this worker restarts", status)
        os._exit(1)
