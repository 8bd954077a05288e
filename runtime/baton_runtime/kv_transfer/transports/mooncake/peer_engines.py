"""A workaround that keeps a Mooncake engine's TCP connections to one peer usable.

Mooncake must pool its connections. Otherwise a read starts on the caller's thread, which races with the
engine's own on a timer, and the engine hangs for good or crashes. But a pool neither closes the connections
to a peer that has gone nor notices that one was cut. So each reader has an engine, and they go with it.
"""

import socket
import struct
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

from baton_runtime.descriptors import connections, open_sockets

KEEPALIVE_SECONDS = 60  # firewalls forget an idle connection, some within six minutes
ACCEPT_SECONDS = 1.0  # how long the engine's listener waits before it looks whether it should stop
METADATA_REQUEST = struct.pack("=QB2s", 3, 1, b"{}")  # Mooncake logs a client that asks nothing as an error


def tend(engine: Any, peer_host: str, reader: object) -> None:
    """Keeps `engine` for as long as `reader` lives."""
    released = threading.Event()
    weakref.finalize(reader, released.set).atexit = False
    threading.Thread(
        target=_tend, args=(engine, peer_host, released), name="peer engine", daemon=True
    ).start()


def _tend(engine: Any, peer_host: str, released: threading.Event) -> None:
    while not released.wait(KEEPALIVE_SECONDS):  # the pool connects when it likes
        _keep_alive(peer_host)
    # The engine's destructor waits for the listener and holds the GIL meanwhile, which stalls every stream.
    _hurry_listener(engine.get_rpc_port())
    time.sleep(ACCEPT_SECONDS * 1.1)
    free_listener(engine.get_rpc_port())


def free_listener(port: int) -> None:
    """Call it just before the engine with this handshake port is destroyed: its listener spins from now on.

    gVisor ignores the time limit of `accept`, so there the destructor would wait for a client for good.
    """
    _hurry_listener(port)  # a port scanner may have come
    for each in open_sockets():
        with suppress(OSError):
            name = each.getsockname()
            if name[1:2] == (port,) and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                each.setblocking(False)
                with socket.create_connection(name[:2], ACCEPT_SECONDS) as last_client:
                    last_client.sendall(METADATA_REQUEST)
                    while last_client.recv(1 << 16):
                        pass


def _keep_alive(peer_host: str) -> None:
    for connection, (host, _) in connections():
        if host == peer_host:
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, KEEPALIVE_SECONDS)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


def _hurry_listener(port: int) -> None:
    """Shortens its next waits for a client, and ends its wait for one that says nothing."""
    for each in open_sockets():
        with suppress(OSError):
            if each.getsockname()[1:2] != (port,):
                continue
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))  # 1 ms
            else:
                each.shutdown(socket.SHUT_RDWR)
