"""A router's end of its link to one worker."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Protocol

from msgspec.structs import replace

from baton_runtime.api.model import ModelFrontend
from baton_runtime.load import WorkerReport
from baton_runtime.protocol import connection
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.messages import (
    Abort,
    GenerateRequest,
    LoadReport,
    Message,
    OutputBatch,
    Probe,
    RequestOutput,
    Subscribe,
    WorkerInfo,
)
from baton_runtime.router.workers.placement import WorkerView

# A live worker reports four times a second. Its link takes several times this long to give up on it.
QUIET_SECONDS = 1.5
# The other codes tell of the request or of a full or departing worker, not of the way between two workers.
HANDOFF_FAILURES = ("handoff", "mismatch", "prefill_lost")


class OutputReceiver(Protocol):
    def on_output(self, output: RequestOutput) -> None: ...

    def on_link_lost(self, reason: str) -> None: ...


class RemoteWorker(WorkerView):
    def __init__(
        self,
        address: str,
        info: WorkerInfo,
        model: ModelFrontend,
        *,
        incarnation: str,
        secret: str,
        on_report: Callable[[], None],
    ) -> None:
        super().__init__(info)
        self.address = address
        self.model = model
        self.name = f"{info.role} worker {info.pod} at {address}"
        self.reported = asyncio.Event()  # also set when the link closes first
        self.gone: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.handoffs: dict[
            str, bool
        ] = {}  # by prefill address: whether a request's KV came. `Proofs` empties it.
        self._suggested: dict[int, str] = {}  # the prefill address of each attempt that has not started
        self._on_report = on_report
        self._receivers: dict[int, OutputReceiver] = {}
        self._ids = itertools.count()
        self._link = connection.dial(
            split_address(address)[0],
            info.message_port,
            peer=info.incarnation,
            incarnation=incarnation,
            secret=secret,
            on_message=self._on_message,
            on_close=self._on_close,
        )
        self._link.send(Subscribe())

    @property
    def live(self) -> bool:
        return self.reported.is_set() and not self._link.closed

    @property
    def ready(self) -> bool:
        return self.live and not self.load.draining

    @property
    def heard_at(self) -> float:
        return self._link.heard_at or 0

    @property
    def quiet(self) -> bool:
        return time.monotonic() - self.heard_at > QUIET_SECONDS

    def generate(self, message: GenerateRequest | Probe, receiver: OutputReceiver) -> int:
        """Send the message under a new id. `abort` must follow, however the attempt ends."""
        number = next(self._ids)
        self._receivers[number] = receiver
        if isinstance(message, GenerateRequest) and message.prefill:
            self._suggested[number] = message.prefill
        self._link.send(replace(message, id=number))
        return number

    def abort(self, number: int) -> None:
        self._suggested.pop(number, None)
        if self._receivers.pop(number, None):
            self._link.send(Abort(number))

    def close(self, reason: str) -> None:
        self._link.close(reason)

    def report(self, *, on_trial: bool, handoff_fault: str | None) -> WorkerReport:
        info = self.info
        return WorkerReport(
            pod=info.pod,
            incarnation=info.incarnation,
            role=info.role,
            fingerprint=info.fingerprint,
            ready=self.ready and not self.quiet and not on_trial,
            pages_total=info.pages_total,
            page_size=info.page_size,
            max_running=info.max_running,
            load=self.load,
            handoff_fault=handoff_fault,
        )

    def _on_message(self, link: connection.Connection, message: Message) -> None:
        if isinstance(message, OutputBatch):
            receivers = self._receivers
            for output in message.items:
                if receiver := receivers.get(output.id):
                    if output.finish or output.failure:
                        del receivers[output.id]
                    if output.start or output.failure:
                        self._note_handoff(output)
                    receiver.on_output(output)
        elif isinstance(message, LoadReport):
            self.update(message, time.monotonic())
            self.reported.set()
            self._on_report()

    def _note_handoff(self, output: RequestOutput) -> None:
        start, failure = output.start, output.failure
        if address := self._suggested.pop(output.id, None):
            if start and start.local_reason == "handoff_failed":
                self.handoffs[address] = False
            elif start and start.kv_bytes and not start.local_reason:
                self.handoffs[address] = True
            elif failure and failure.code in HANDOFF_FAILURES:
                self.handoffs[address] = False

    def _on_close(self, link: connection.Connection, reason: str) -> None:
        receivers, self._receivers = self._receivers, {}
        for receiver in receivers.values():
            receiver.on_link_lost(reason)
        self.reported.set()
        if not self.gone.done():
            self.gone.set_result(reason)
