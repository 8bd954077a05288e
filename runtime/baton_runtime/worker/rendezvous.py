"""The rendezvous of a replica's ranks: how followers join their leader, and its RPCs to start and stop them.

Until they are told to load, any rank may leave and join again. From then on, the loss of one stops them all.
So each start of a replica is a new set of processes, with no rank of an earlier start among them.
"""

import argparse
import asyncio
import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from baton_runtime.options import ConfigurationError, EngineOptions, ErrorLine, flag_of, read_lora_flags
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.connection import SILENT_HEARTBEATS, Connection, Listener, dial
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import Join
from baton_runtime.protocol.worker_info import RankInfo
from baton_runtime.topology import Topology
from baton_runtime.worker.rpc import Rpc

log = logging.getLogger(__name__)

# A follower knows nothing yet of the leader's process, so every leader listens under one name.
LEADER = "leader"
RETRY_SECONDS = 0.25
REMINDER_SECONDS = 30
STOP_SECONDS = 2
# Loading a library or a kernel can hold the GIL for long. A process that dies is noticed at once regardless.
LOADING_HEARTBEATS = 240
PER_NODE_OPTIONS = {"disaggregation_ib_device", "chat_template"}  # the fingerprint covers a template's text


class LoadModel(Struct):
    """All have joined: meet at torch's store, and load. The answer is `RankReady` or `LoadError`."""

    store: tuple[str, int]


class RankReady(Struct, tag=True):
    rank: RankInfo
    fingerprint: str


class LoadError(Struct, tag=True):
    error: ErrorLine


class StartServing(Struct):
    """The replica is ready. A rank answers only if it gets SIGTERM, which makes the replica drain."""


class StopRank(Struct):
    error: ErrorLine | None  # None after a drain


def shared_settings(flags: argparse.Namespace, options: EngineOptions, topology: Topology) -> dict[str, str]:
    values = options.model_dump(exclude=PER_NODE_OPTIONS)
    values |= {
        "tp_size": topology.tp_size,
        "ep_size": topology.ep_size,
        "role": flags.role,
        "nnodes": flags.nnodes,
        "kv_store": flags.kv_store,
    }
    values["lora"] = list(read_lora_flags(flags.lora))
    return {flag_of(name): str(value) for name, value in values.items()}


class Followers:
    """The leader's side. `fail` gets what ends the replica: an error, or how a rank was lost."""

    def __init__(
        self,
        ranks: int,
        settings: dict[str, str],
        rpc: Rpc,
        fail: Callable[[ConfigurationError | str], None],
    ) -> None:
        self.ranks = range(1, ranks)
        self.address = ""
        self._settings, self._rpc, self._fail = settings, rpc, fail
        self._complete, self._gathered = asyncio.Event(), False
        self._listener: Listener | None = None

    @property
    def missing(self) -> str | None:
        joined = self._rpc.connections
        ranks = [str(rank) for rank in self.ranks if rank not in joined or joined[rank].closed]
        return f"waiting for rank{'s' * (len(ranks) > 1)} {', '.join(ranks)}" if ranks else None

    def listen(self, host: str, address: str | None, secret: str) -> None:
        port = split_address(address)[1] if address else 0
        try:
            self._listener = Listener(
                host, port, incarnation=LEADER, secret=secret, on_message=self._receive, on_close=self._closed
            )
        except OSError as error:
            raise ConfigurationError(
                f"--dist-init-addr: cannot listen on {host} port {port}: {error}"
            ) from None
        self.address = address or f"{host}:{self._listener.port}"

    async def gather(self) -> None:
        """Send `LoadModel` next. Until then, a follower gives up on a silent leader and dials again."""
        while self.missing:
            self._complete.clear()
            try:
                await asyncio.wait_for(self._complete.wait(), REMINDER_SECONDS)
            except TimeoutError:
                log.info("%s to join at %s", self.missing, self.address)
        self._gathered = True
        for connection in self._rpc.connections.values():
            connection.max_missed_heartbeats = LOADING_HEARTBEATS

    def serve(self, on_drain: Callable[[], None]) -> None:
        for rank, connection in self._rpc.connections.items():
            connection.max_missed_heartbeats = SILENT_HEARTBEATS
            self._rpc.call(rank, StartServing(), None, lambda _: on_drain())

    async def stop(self, error: ErrorLine | None) -> None:
        if ranks := [rank for rank, connection in self._rpc.connections.items() if not connection.closed]:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._rpc.gather(ranks, StopRank(error), None), STOP_SECONDS)

    def close(self, reason: str) -> None:
        if self._listener:
            self._listener.close(reason)

    def _receive(self, connection: Connection, message: Message) -> None:
        if isinstance(message, Join):
            self._admit(connection, message)
        elif self._rank_of(connection):
            self._rpc.receive(connection, message)

    def _admit(self, connection: Connection, join: Join) -> None:
        joined = self._rpc.connections
        if join.leader != self.address:  # a name can still resolve to an IP address that is now another pod's
            connection.close(f"this is the leader of --dist-init-addr {self.address}")
        elif self._gathered or join.rank in joined:
            connection.close(f"an earlier start of this replica still has rank {join.rank}")
        else:
            joined[join.rank] = connection
            differences = [
                f"{flag} is {join.settings.get(flag)} there and {own} on rank 0"
                for flag, own in self._settings.items()
                if join.settings.get(flag) != own
            ]
            if differences:
                self._fail(ConfigurationError(f"rank {join.rank}: {'; '.join(differences)}"))
            elif not self.missing:
                self._complete.set()

    def _closed(self, connection: Connection, reason: str) -> None:
        if rank := self._rank_of(connection):
            if self._gathered:
                self._fail(f"lost rank {rank}: {reason}")
            else:
                del self._rpc.connections[rank]

    def _rank_of(self, connection: Connection) -> int | None:
        return next((rank for rank, member in self._rpc.connections.items() if member is connection), None)


async def follow(join: Join, secret: str, rpc: Rpc, loading: asyncio.Event) -> str:
    """The follower's side: joins, and joins again until `loading` is set. Returns why it lost the leader."""
    logged = ""
    while True:
        reason = await _join_once(join, secret, rpc)
        if loading.is_set():
            return reason
        if reason != logged:
            log.info("waiting for the leader at %s: %s", join.leader, logged := reason)
        await asyncio.sleep(RETRY_SECONDS)


async def _join_once(join: Join, secret: str, rpc: Rpc) -> str:
    host, port = split_address(join.leader)
    try:
        # IPv4 first, as `localhost` is often both. Anew each time, because a new pod has a new address.
        *_, address = min(await asyncio.to_thread(socket.getaddrinfo, host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        return f"its name does not resolve: {error}"
    closed: asyncio.Queue[str] = asyncio.Queue()
    rpc.connections[0] = connection = dial(
        str(address[0]),
        port,
        peer=LEADER,
        incarnation=secrets.token_hex(8),
        secret=secret,
        on_message=rpc.receive,
        on_close=lambda _, reason: closed.put_nowait(reason),
    )
    connection.send(join)
    reason = await closed.get()
    return reason if connection.heard_at else "it does not listen yet, or has another service secret"
