"""One rank's client of the KV store. It keeps an agent running, and replaces one that fails or stalls."""

import logging
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from baton_runtime.kv_transfer.store.channel import AgentChannel, AgentSettings, ObjectList
from baton_runtime.kv_transfer.tiers.commands import Stored

log = logging.getLogger(__name__)

STALL_SECONDS = 4.0  # without a byte from the agent
CONNECT_SECONDS = 30.0
RESTART_SECONDS = 1.0
SOCKET_BUFFER_BYTES = 4 << 20
LOOKUPS, READS, WRITES = range(3)


class RunningAgent(NamedTuple):
    process: "subprocess.Popen[bytes]"
    channels: list[AgentChannel]


class StoreClient:
    """`look_up`, `read` and `write` block, and each is for one thread at a time.

    They answer as the commands of the same name do. A slot is a list of views, and none is touched once the
    call has returned.
    """

    def __init__(self, settings: AgentSettings) -> None:
        self.has_tried = threading.Event()  # it has connected, or failed to
        self._settings, self._closed, self._complaint = settings, threading.Event(), ""
        self._process: subprocess.Popen[bytes] | None = None
        self._agent: RunningAgent | None = None  # while it is connected
        threading.Thread(target=self._supervise, name="store", daemon=True).start()

    def look_up(self, names: list[bytes]) -> bytes | None:
        def ask(channel: AgentChannel) -> bytes:
            channel.send(ObjectList(names))
            return channel.receive(bytes)

        return self._call(LOOKUPS, ask)

    def read(self, names: list[bytes], slots: list[list[memoryview]]) -> bytes | None:
        def ask(channel: AgentChannel) -> bytes:
            channel.send(ObjectList(names, sum(map(len, slots[0]))))
            for kind, slot in zip(kinds := channel.receive(bytes), slots, strict=True):
                if kind in (Stored.WHOLE, Stored.WITHOUT_DRAFTS):
                    channel.fill(slot)
            return kinds

        return self._call(READS, ask)

    def write(self, names: list[bytes], slots: list[list[memoryview]], kinds: bytes) -> bytes | None:
        def ask(channel: AgentChannel) -> bytes:
            channel.send(ObjectList(names, sum(map(len, slots[0]))))
            for was_there, kind, slot in zip(before := channel.receive(bytes), kinds, slots, strict=True):
                for part in [] if was_there else [memoryview(kind.to_bytes()), *slot]:
                    channel.socket.sendall(part)
            return bytes(
                Stored.NOTHING if was_there else Stored.WHOLE if is_there else Stored.DAMAGED
                for was_there, is_there in zip(before, channel.receive(bytes), strict=True)
            )

        return self._call(WRITES, ask)

    def close(self) -> None:
        self._closed.set()
        if self._process:
            self._process.kill()

    def _call(self, number: int, ask: Callable[[AgentChannel], bytes]) -> bytes | None:
        if not (agent := self._agent):
            return None
        try:
            return ask(agent.channels[number])
        except OSError:
            agent.process.kill()
            agent.channels[number].socket.close()  # what it still has is of this call
            return None

    def _supervise(self) -> None:
        while not self._closed.is_set():
            with suppress(OSError), ExitStack() as stack:
                agent = self._start(stack)
                self._await_connection(agent.channels[LOOKUPS])
                self._agent = agent
                self.has_tried.set()
                agent.process.wait()
            self._agent = None
            self.has_tried.set()
            self._closed.wait(RESTART_SECONDS)

    def _start(self, stack: ExitStack) -> RunningAgent:
        """Our sockets close once no call has them any more."""
        ours, theirs = zip(*(socket.socketpair() for _ in (LOOKUPS, READS, WRITES)), strict=True)
        for each in ours + theirs:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER_BYTES)
        numbers = [each.fileno() for each in theirs]
        command = [sys.executable, "-P", "-m", "baton_runtime.kv_transfer.store.agent", *map(str, numbers)]
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=numbers, start_new_session=True
            )
        finally:
            for each in theirs:
                each.close()
        self._process = process
        stack.callback(process.wait)
        stack.callback(process.kill)
        for each in ours:
            each.settimeout(STALL_SECONDS)
        return RunningAgent(process, [AgentChannel(each) for each in ours])

    def _await_connection(self, channel: AgentChannel) -> None:
        channel.socket.settimeout(CONNECT_SECONDS)
        channel.send(self._settings)
        while complaint := channel.receive(str):
            self.has_tried.set()
            if self._closed.is_set():
                raise ConnectionAbortedError
            if complaint != self._complaint:
                log.warning("cannot reach the KV store at %s: %s", self._settings.address, complaint)
            self._complaint = complaint
        self._complaint = ""
        channel.socket.settimeout(STALL_SECONDS)
