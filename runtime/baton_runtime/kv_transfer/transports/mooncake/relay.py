"""The process behind a `PortGate`: it takes Mooncake's connections, and passes on those of admitted hosts.

It is a process so that KV does not wait for the worker's GIL, and a script of the standard library alone so
that it is small. It ends when the worker does.
"""

import asyncio
import hmac
import ipaddress
import json
import os
import signal
import socket
import threading
from collections import Counter, defaultdict
from contextlib import suppress
from typing import Any

NONCE_BYTES = 16
ADMITTED = b"\n"
ANSWER_SECONDS = 4.0
BEAT_SECONDS = 1.0
SPLICE_BYTES = 1 << 20


def sign(key: bytes, nonce: bytes, host: str) -> bytes:
    """The answer to a challenge. It asks to admit `host`, or if that is empty the host that it comes from."""
    return f"{hmac.digest(key, nonce + host.encode(), 'sha256').hex()} {host}\n".encode()


def _canonical(host: str) -> str:
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


class Relay:
    """A host is admitted while it has a pass: a connection that met the challenge, and still beats."""

    def __init__(self, key: bytes, silence_seconds: float) -> None:
        self._key, self._silence_seconds = key, silence_seconds
        self._passes: Counter[str] = Counter()
        self._connections: dict[str, set[socket.socket]] = defaultdict(set)  # by host
        self._loop = asyncio.get_running_loop()

    async def keep_pass(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, ValueError):
            writer.write(nonce := os.urandom(NONCE_BYTES))
            answer = await asyncio.wait_for(reader.readline(), ANSWER_SECONDS)
            named = answer.decode().partition(" ")[2].strip()
            if hmac.compare_digest(answer, sign(self._key, nonce, named)):
                host = _canonical(named or writer.get_extra_info("peername")[0])
                self._passes[host] += 1
                try:
                    writer.write(ADMITTED)
                    while await asyncio.wait_for(reader.read(4096), self._silence_seconds):
                        pass
                finally:
                    self._end_pass(host)
        writer.close()

    async def serve(self, listener: socket.socket, inner: tuple[str, int]) -> None:
        listener.setblocking(False)
        while True:
            try:
                near, (host, *_) = await self._loop.sock_accept(listener)
            except OSError:  # out of descriptors
                await asyncio.sleep(0.1)
                continue
            if self._passes[host := _canonical(host)]:
                self._pass_on(host, near, inner)
            else:
                near.close()

    def _end_pass(self, host: str) -> None:
        self._passes[host] -= 1
        if not self._passes[host]:
            del self._passes[host]
            _shut_down(*self._connections.pop(host, ()))

    def _pass_on(self, host: str, near: socket.socket, inner: tuple[str, int]) -> None:
        def carry() -> None:
            try:
                with suppress(OSError), socket.create_connection(inner) as far:
                    _exchange(near, far)
            finally:
                self._loop.call_soon_threadsafe(forget)

        def forget() -> None:
            self._connections.get(host, set()).discard(near)
            near.close()

        self._connections[host].add(near)
        try:
            threading.Thread(target=carry, daemon=True).start()
        except RuntimeError:  # out of threads
            forget()


def _exchange(near: socket.socket, far: socket.socket) -> None:
    """Until the peer has gone. Mooncake ends its half of a handshake first, and then waits for that."""
    for each in (near, far):
        each.setblocking(True)
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    answers = threading.Thread(target=_splice, args=(far, near), daemon=True)
    answers.start()
    with suppress(OSError):
        while request := near.recv(1 << 16):
            far.sendall(request)
    _shut_down(near, far)
    answers.join()


def _splice(source: socket.socket, sink: socket.socket) -> None:
    """The bytes stay in the kernel."""
    try:
        outlet, inlet = os.pipe()
        with open(outlet), open(inlet, "w"):
            while count := os.splice(source.fileno(), inlet, SPLICE_BYTES):
                while count:
                    count -= os.splice(outlet, sink.fileno(), count)
        sink.shutdown(socket.SHUT_WR)
    except OSError:
        _shut_down(source, sink)


def _shut_down(*connections: socket.socket) -> None:
    for each in connections:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)


async def _readable(connection: socket.socket) -> None:
    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection, readable.set)
    await readable.wait()
    loop.remove_reader(connection)


async def _obey(worker: socket.socket) -> None:
    """Each of the worker's messages brings a listening socket. The first is for passes."""

    def receive() -> tuple[Any, socket.socket]:
        text, descriptors, *_ = socket.recv_fds(worker, 1024, 1)
        if not text:
            os._exit(0)
        return json.loads(text), socket.socket(fileno=descriptors[0])

    (key, silence_seconds), listener = receive()
    relay = Relay(bytes.fromhex(key), silence_seconds)
    async with (
        await asyncio.start_server(relay.keep_pass, sock=listener, limit=256),
        asyncio.TaskGroup() as tasks,
    ):
        while True:
            worker.send(b"ready")
            await _readable(worker)
            (host, port), listener = receive()
            tasks.create_task(relay.serve(listener, (host, port)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and the worker drains
    asyncio.run(_obey(socket.socket(fileno=0)))
