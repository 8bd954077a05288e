"""`RemoteWorker`: the router's client for one worker."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from baton_runtime.api.model import ModelFrontend
from baton_runtime.live_config import revision_of_pod
from baton_runtime.load import WorkerReport
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.connection import Connection, dial
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import (
    Abort,
    AdapterDemand,
    GenerateRequest,
    LoadReport,
    OutputBatch,
    Probe,
    RequestOutput,
    SetAdapters,
    Subscribe,
)
from baton_runtime.protocol.worker_info import WorkerInfo
from baton_runtime.router.workers.cache_index import CacheIndex
from baton_runtime.router.workers.placement import WorkerView

# A live worker reports four times a second. Its connection takes several times this long to give up on it.
QUIET_SECONDS = 1.5


class OutputReceiver(Protocol):
    def on_output(self, output: RequestOutput) -> None: ...

    def on_connection_lost(self, reason: str) -> None: ...


class RemoteWorker(WorkerView):
    def __init__(
        self,
        address: str,
        info: WorkerInfo,
        model: ModelFrontend,
        index: CacheIndex,
        *,
        incarnation: str,
        secret: str,
        on_report: Callable[["RemoteWorker"], None],
    ) -> None:
        super().__init__(info, index)
        self.address = address
        self.model = model
        self.revision = revision_of_pod(info.pod, info.role)
        self.name = f"{info.role} worker {info.pod} at {address}"
        self.reported = asyncio.Event()  # also set when the connection closes first
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.adapter_list: SetAdapters | None = None  # the last that it was sent
        self._on_report = on_report
        self._receivers: dict[int, OutputReceiver] = {}
        self._ids = itertools.count()
        self._connection = dial(
            split_address(address)[0],
            info.message_port,
            peer=info.incarnation,
            incarnation=incarnation,
            secret=secret,
            on_message=self._on_message,
            on_close=self._on_close,
        )
        self._connection.send(Subscribe())

    @property
    def live(self) -> bool:
        return self.reported.is_set() and not self._connection.closed

    @property
    def ready(self) -> bool:
        return self.live and not self.load.draining

    @property
    def heard_at(self) -> float:
        return self._connection.heard_at or 0

    @property
    def quiet(self) -> bool:
        return time.monotonic() - self.heard_at > QUIET_SECONDS

    def generate(self, message: GenerateRequest | Probe, receiver: OutputReceiver) -> int:
        """Send the message under a new id. `abort` must follow, however the attempt ends."""
        wire_id = next(self._ids)
        self._receivers[wire_id] = receiver
        self._connection.send(replace(message, id=wire_id))
        return wire_id

    def send(self, message: SetAdapters | AdapterDemand) -> None:
        self._connection.send(message)

    def abort(self, wire_id: int) -> None:
        if self._receivers.pop(wire_id, None):
            self._connection.send(Abort(wire_id))

    def close(self, reason: str) -> None:
        self._connection.close(reason)

    def report(self, *, unverified: bool, handoff_fault: str | None, adapters_loading: int) -> WorkerReport:
        info = self.info
        return WorkerReport(
            pod=info.pod,
            incarnation=info.incarnation,
            role=info.role,
            fingerprint=info.fingerprint,
            ready=self.ready and not self.quiet and not unverified,
            pages_total=info.pages_total,
            page_size=info.page_size,
            max_running=info.max_running,
            load=self.load,
            handoff_fault=handoff_fault,
            states_total=info.states_total,
            ignores_cache_salt=not info.salts_cache,
            adapters_loading=adapters_loading,
            model_commit=info.model_commit,
            numerics=info.numerics,
            nondeterminism=info.nondeterminism,
            model_impl=info.model_impl,
        )

    def _on_message(self, _: Connection, message: Message) -> None:
        if isinstance(message, OutputBatch):
            receivers = self._receivers
            for output in message.items:
                if receiver := receivers.get(output.id):
                    if output.finish or output.failure:
                        del receivers[output.id]
                    receiver.on_output(output)
        elif isinstance(message, LoadReport):
            self.update(message, time.monotonic())
            self.reported.set()
            self._on_report(self)

    def _on_close(self, _: Connection, reason: str) -> None:
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            receiver.on_connection_lost(reason)
        self.reported.set()
        if not self.gone.done():
            self.gone.set_result(reason)
