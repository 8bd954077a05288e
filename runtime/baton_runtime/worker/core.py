"""A loaded worker: links in, steps through the engine, reports out."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import ParamSpec

from baton_runtime.kv_transfer.commands import CommandResult
from baton_runtime.kv_transfer.prefill_peers import PrefillPeers
from baton_runtime.kv_transfer.receiver import KVReceiver
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.sender import KVSender
from baton_runtime.load import Role, WorkerLoad
from baton_runtime.options import POD_NAME_ENV, EngineOptions
from baton_runtime.protocol.connection import Connection, Listener
from baton_runtime.protocol.messages import VERSION, LoadReport, Message, RankInfo, Subscribe, WorkerInfo
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.speculation import scheduler_for
from baton_runtime.worker.decode import DecodeRole
from baton_runtime.worker.eplb_stats import EplbStats
from baton_runtime.worker.executor import Executor, InFlightStep
from baton_runtime.worker.loading import LoadedRank
from baton_runtime.worker.step_stats import StepStats

P = ParamSpec("P")

TICK_SECONDS = 0.25


class EngineCore:
    """Everything here runs on the event loop. Each event is followed by one `_advance`."""

    def __init__(
        self,
        role: Role,
        host: str,
        secret: str,
        options: EngineOptions,
        loaded: LoadedRank,
        ranks: tuple[RankInfo, ...],
        replica: Executor,
        solo_step_seconds: float,
        on_worn_out: Callable[[], object],
    ) -> None:
        engine, topology = loaded.engine, replica.topology
        self._engine, self._replica = engine, replica
        self._watchdog_timeout = options.watchdog_timeout
        self._loop = asyncio.get_running_loop()
        self._scheduler = scheduler = scheduler_for(engine.limits, topology.dp_size, topology.pp_size)
        self._subscribers: set[Connection] = set()
        self._advance_due = False
        self._meter, self._born = StepStats(solo_step_seconds), time.monotonic()
        self._graph_steps_before = engine.graph_steps
        self._balance = EplbStats(replica.rpc, topology)
        self._held_up_since: float | None = None
        incarnation = secrets.token_hex(8)
        self._listener = Listener(
            host,
            incarnation=incarnation,
            secret=secret,
            on_message=self._event(self._receive),
            on_close=self._event(self._closed),
        )
        limits = engine.limits
        self.info = WorkerInfo(
            version=VERSION,
            incarnation=incarnation,
            role=role,
            fingerprint=loaded.fingerprint,
            message_port=self._listener.port,
            pod=os.environ.get(POD_NAME_ENV) or socket.gethostname(),
            pid=os.getpid(),
            device=str(engine.device),
            attention_backend=engine.attention.name,
            transport=loaded.staging.transport.name,
            needs_prefill=role == "decode" and options.disaggregate == "always",
            context_length=limits.context_length,
            vocab_size=limits.vocab_size,
            page_size=limits.page_size,
            pages_total=limits.pages * topology.dp_size,
            block_tokens=scheduler.dp_ranks[0].pages.block_tokens,
            max_running=limits.max_running * topology.dp_size,
            max_queued=limits.max_queued,
            ranks=ranks,
            adapters=limits.adapters,
            rope_switch=limits.rope_switch,
            salts_cache=True,
        )
        replica.rpc.after_reply = self._event(lambda: None)
        self._staging = ReplicaStaging(
            ranks,
            limits.page_size,
            lambda rank, order, done: replica.rpc.call(rank, order, CommandResult, done),
            on_worn_out,
        )
        self._transfers: KVSender | KVReceiver
        self.role: KVSender | DecodeRole
        if role == "prefill":
            self.role = self._transfers = KVSender(scheduler, self._staging, time.monotonic)
        else:
            self._transfers = imports = KVReceiver(
                scheduler,
                self._staging,
                lambda address, done: sources.connect(address, self._event(done)),
                options,
                time.monotonic,
            )
            timeout = options.disaggregation_bootstrap_timeout
            on_message, on_lost = self._event(imports.receive), self._event(imports.lost)
            sources = PrefillPeers(self.info, secret, self._staging, timeout, on_message, on_lost)
            self.role = DecodeRole(scheduler, imports, self.info.needs_prefill, time.monotonic)
        self._tick()

    @property
    def hung(self) -> bool:
        return self._replica.step_seconds > self._watchdog_timeout

    @property
    def worn_out(self) -> bool:
        return self._staging.worn_out

    async def drain(self, timeout: float) -> None:
        """Take nothing new, finish what is here, and at the deadline send the rest elsewhere."""
        self.role.draining = True
        self._report()
        deadline = time.monotonic() + timeout
        # What was sent before the report arrived is refused, not mistaken for the victim of a crash.
        await asyncio.sleep(min(timeout, 2 * TICK_SECONDS))
        while self.role.busy and not self.hung and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.hung:  # routers must count this as a death, or one request could hang every worker in turn
            self.close("a step hung (--watchdog-timeout)")
        else:
            self.role.hand_over()
            self.close("the worker has shut down")

    def close(self, reason: str) -> None:
        self._listener.close(reason)

    def _event(self, handler: Callable[P, None]) -> Callable[P, None]:
        def handle(*args: P.args, **kwargs: P.kwargs) -> None:
            handler(*args, **kwargs)
            if not self._advance_due:  # deferred, so that a burst of requests shares its first step
                self._advance_due = True
                self._loop.call_soon(self._advance, [])

        return handle

    def _advance(self, grown: list[Request]) -> None:
        self._advance_due = False
        scheduler = self._scheduler
        while steps := scheduler.schedule():
            self._replica.submit(steps, self._step_done)
        self.role.progress(grown)
        self._meter_idling()

    def _meter_idling(self) -> None:
        """With a slow transport, a prefill worker is at its limit while its device has time to spare."""
        now, idle = time.monotonic(), not self._scheduler.steps_in_flight
        if self._held_up_since is not None:
            self._meter.handoff_seconds += now - self._held_up_since
        held_up = idle and self.info.role == "prefill" and len(self._scheduler.active) > 1
        self._held_up_since = now if held_up else None
        if idle:
            self._meter.close_prompts()

    def _step_done(self, flight: InFlightStep) -> None:
        self._meter_step(flight)
        self._advance(self._scheduler.commit(self._replica.results(flight)))

    def _meter_step(self, flight: InFlightStep) -> None:
        decodes, prompts, rows = 0, [], self._scheduler.limits.max_running
        for dp_rank, step in enumerate(flight.steps):
            # A prefill worker's step of single tokens has the shape of a decode step, and is none.
            first = 0 if self.info.role == "prefill" else step.decodes
            spans = zip(step.rows[first:], step.ends[first:], step.counts[first:], strict=True)
            prompts += [(dp_rank * rows + row, end - count, end) for row, end, count in spans]
            decodes += first
            self._meter.streams += len(step.new_params)
        if self.info.role == "prefill":  # the only one that runs steps for probes
            probes = {r.dp_rank * rows + r.row for r in self._scheduler.active if not r.counted}
            if not (prompts := [span for span in prompts if span[0] not in probes]):
                return
        passage = flight.ended - flight.submitted if self._scheduler.pp_size > 1 else None
        self._meter.record(flight.ended - flight.began, decodes, prompts, passage=passage)

    def _receive(self, link: Connection, message: Message) -> None:
        if isinstance(message, Subscribe):
            self._subscribers.add(link)
            link.send(LoadReport(self._load(), self._scheduler.kv_events.digests()))
        else:
            self.role.receive(link, message)

    def _closed(self, link: Connection, reason: str) -> None:
        self._subscribers.discard(link)
        self.role.lost(link, reason)

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self._event(self.role.tick)()
        self._balance.refresh()
        self._report()

    def _report(self) -> None:
        report = LoadReport(self._load(), *self._scheduler.kv_events.take_changes())
        for link in self._subscribers:
            link.send(report)

    def _load(self) -> WorkerLoad:
        scheduler, transfers = self._scheduler, self._transfers
        load = WorkerLoad(
            draining=self.role.draining or self.hung,
            running=len(scheduler.active),
            waiting=len(scheduler.waiting),
            pages_in_use=scheduler.pages_in_use,
            pending_tokens=scheduler.pending_tokens(),
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            preemptions=scheduler.preemptions,
            draft_tokens=scheduler.draft_tokens,
            accepted_draft_tokens=scheduler.accepted_draft_tokens,
            graph_steps=self._engine.graph_steps - self._graph_steps_before,
            kv_bytes_received=transfers.bytes_received if isinstance(transfers, KVReceiver) else 0,
            kv_bytes_sent=transfers.bytes_sent if isinstance(transfers, KVSender) else 0,
        )
        return self._meter.stamp(self._balance.stamp(load), time.monotonic() - self._born)
