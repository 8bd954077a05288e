"""A decode worker's connections to prefill workers."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from baton_runtime.kv_transfer import bootstrap
from baton_runtime.kv_transfer.peers import Connected, PeerListener
from baton_runtime.kv_transfer.plan import LayoutMismatch
from baton_runtime.kv_transfer.replica_staging import RemoteLayout, ReplicaStaging
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.connection import Connection, dial
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.handoff import AnnounceRanks
from baton_runtime.protocol.messages import Failure
from baton_runtime.protocol.worker_info import WorkerInfo

log = logging.getLogger(__name__)


@dataclass(eq=False)
class ConnectedPrefillPeer:
    connection: Connection
    remote: RemoteLayout

    def send(self, message: Message) -> None:
        self.connection.send(message)

    def close(self, reason: str) -> None:
        self.connection.close(reason)


class PrefillPeers:
    """Keeps a connection for as long as it lives. No failure is remembered: the next request looks again.

    `wake` follows every call to a listener or a callback.
    """

    def __init__(
        self,
        info: WorkerInfo,
        secret: str,
        staging: ReplicaStaging,
        timeout: float,
        listeners: Sequence[PeerListener],
        wake: Callable[[], None],
    ) -> None:
        self._info, self._secret, self._staging, self._timeout = info, secret, staging, timeout
        self._listeners, self._wake = listeners, wake
        self._attempts: dict[str, asyncio.Task[ConnectedPrefillPeer | Failure]] = {}

    def connect(self, address: str, done: Connected) -> None:
        def finished(attempt: "asyncio.Task[ConnectedPrefillPeer | Failure]") -> None:
            result = attempt.result()
            closed = isinstance(result, ConnectedPrefillPeer) and result.connection.closed
            done(Failure("handoff", "the connection was lost") if closed else result)
            self._wake()

        if address not in self._attempts:
            self._attempts[address] = asyncio.create_task(self._attempt(address))
        self._attempts[address].add_done_callback(finished)

    async def _attempt(self, address: str) -> ConnectedPrefillPeer | Failure:
        try:
            return await self._open(address)
        except bootstrap.BootstrapError as error:
            del self._attempts[address]
            return Failure(
                "mismatch" if isinstance(error, bootstrap.IncompatiblePeer) else "handoff", str(error)
            )

    async def _open(self, address: str) -> ConnectedPrefillPeer:
        # Longer than the handoffs' own timeout, so that theirs, which names the option, comes first.
        peer, own = await bootstrap.look_up(address, self._secret, self._timeout + 1), self._info
        if peer.role != "prefill" or not all(rank.staging for rank in peer.ranks):
            raise bootstrap.BootstrapError(f"{address} is now a {peer.role} worker")
        if peer.fingerprint != own.fingerprint:
            raise bootstrap.IncompatiblePeer(
                f"its fingerprint is {peer.fingerprint} and this worker's is {own.fingerprint}: "
                "their weights, tokenizers or KV formats differ"
            )
        if peer.transport != own.transport:
            raise bootstrap.IncompatiblePeer(
                f"it transfers over {peer.transport} and this worker over {own.transport}"
            )
        remote = await self._reach_ranks(peer)
        connected: ConnectedPrefillPeer | None = None

        def received(connection: Connection, message: Message) -> None:
            if connected:
                for listener in self._listeners:
                    listener.receive(connected, message)
                self._wake()

        def closed(connection: Connection, reason: str) -> None:
            if not connected:
                return
            log.info("lost prefill worker %s: %s", address, reason)
            del self._attempts[address]
            for listener in self._listeners:
                listener.lost(connected, reason)
            self._staging.close(remote)
            self._wake()

        connection = dial(
            split_address(address)[0],
            peer.message_port,
            peer=peer.incarnation,
            incarnation=own.incarnation,
            secret=self._secret,
            on_message=received,
            on_close=closed,
        )
        # A worker that was never reached must not count as one that died with the request.
        await connection.settled.wait()
        if connection.closed:
            self._staging.close(remote)
            raise bootstrap.BootstrapError(f"its message port {peer.message_port} cannot be reached")
        if peer.reads_prefixes and all(rank.staging for rank in own.ranks):
            connection.send(AnnounceRanks(own.ranks))
        connected = ConnectedPrefillPeer(connection, remote)
        return connected

    async def _reach_ranks(self, peer: WorkerInfo) -> RemoteLayout:
        opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        try:
            remote = self._staging.open(peer.ranks, opened.set_result)
        except LayoutMismatch as error:
            raise bootstrap.IncompatiblePeer(str(error)) from None
        if failure := await opened:
            self._staging.close(remote)
            raise bootstrap.BootstrapError(failure)
        return remote
