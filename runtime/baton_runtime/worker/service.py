"""A loaded worker: links in, steps through the engine, reports out."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable
from typing import ParamSpec

from baton_runtime.links import Link, Listener
from baton_runtime.load import Load, Role
from baton_runtime.options import POD_NAME_ENV, EngineOptions
from baton_runtime.protocol import VERSION, Message, Rank, Report, Subscribe, WorkerInfo
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.speculation import scheduler_for
from baton_runtime.transfer.exports import Exports
from baton_runtime.transfer.imports import Imports
from baton_runtime.transfer.orders import Answer
from baton_runtime.transfer.replica import ReplicaStaging
from baton_runtime.worker.balance import BalanceReader
from baton_runtime.worker.decode import Decodes
from baton_runtime.worker.loading import Loaded
from baton_runtime.worker.meter import Meter
from baton_runtime.worker.replica import Flight, Replica
from baton_runtime.worker.sources import Sources

P = ParamSpec("P")

TICK_SECONDS = 0.25


class Service:
    """Everything here runs on the event loop. Each event is followed by one `_advance`."""

    def __init__(
        self,
        role: Role,
        host: str,
        secret: str,
        options: EngineOptions,
        loaded: Loaded,
        ranks: tuple[Rank, ...],
        replica: Replica,
        solo_step_seconds: float,
        on_worn_out: Callable[[], object],
    ) -> None:
        engine, topology = loaded.engine, replica.topology
        self._engine, self._replica = engine, replica
        self._watchdog_timeout = options.watchdog_timeout
        self._loop = asyncio.get_running_loop()
        self._scheduler = scheduler = scheduler_for(engine.limits, topology.lanes, topology.stages)
        self._subscribers: set[Link] = set()
        self._advance_due = False
        self._meter, self._born = Meter(solo_step_seconds), time.monotonic()
        self._graph_steps_before = engine.graph_steps
        self._balance = BalanceReader(replica.errands, topology)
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
            pages_total=limits.pages * topology.lanes,
            block_tokens=scheduler.lanes[0].pages.block_tokens,
            max_running=limits.max_running * topology.lanes,
            max_queued=limits.max_queued,
            ranks=ranks,
            adapters=limits.adapters,
            rope_switch=limits.rope_switch,
            salts_cache=True,
        )
        replica.errands.after_reply = self._event(lambda: None)
        self._staging = ReplicaStaging(
            ranks,
            limits.page_size,
            lambda rank, order, done: replica.errands.ask(rank, order, Answer, done),
            on_worn_out,
        )
        self._transfers: Exports | Imports
        self.role: Exports | Decodes
        if role == "prefill":
            self.role = self._transfers = Exports(scheduler, self._staging, time.monotonic)
        else:
            self._transfers = imports = Imports(
                scheduler,
                self._staging,
                lambda address, done: sources.connect(address, self._event(done)),
                options,
                time.monotonic,
            )
            timeout = options.disaggregation_bootstrap_timeout
            on_message, on_lost = self._event(imports.receive), self._event(imports.lost)
            sources = Sources(self.info, secret, self._staging, timeout, on_message, on_lost)
            self.role = Decodes(scheduler, imports, self.info.needs_prefill, time.monotonic)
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

    def _step_done(self, flight: Flight) -> None:
        self._meter_step(flight)
        self._advance(self._scheduler.commit(self._replica.results(flight)))

    def _meter_step(self, flight: Flight) -> None:
        decodes, prompts, rows = 0, [], self._scheduler.limits.max_running
        for lane, step in enumerate(flight.steps):
            # A prefill worker's step of single tokens has the shape of a decode step, and is none.
            first = 0 if self.info.role == "prefill" else step.decodes
            spans = zip(step.rows[first:], step.ends[first:], step.counts[first:], strict=True)
            prompts += [(lane * rows + row, end - count, end) for row, end, count in spans]
            decodes += first
            self._meter.streams += len(step.new_params)
        if self.info.role == "prefill":  # the only one that runs steps for probes
            probes = {r.lane * rows + r.row for r in self._scheduler.active if not r.counted}
            if not (prompts := [span for span in prompts if span[0] not in probes]):
                return
        passage = flight.ended - flight.submitted if self._scheduler.stages > 1 else None
        self._meter.record(flight.ended - flight.began, decodes, prompts, passage=passage)

    def _receive(self, link: Link, message: Message) -> None:
        if isinstance(message, Subscribe):
            self._subscribers.add(link)
            link.send(Report(self._load(), self._scheduler.catalog.digests()))
        else:
            self.role.receive(link, message)

    def _closed(self, link: Link, reason: str) -> None:
        self._subscribers.discard(link)
        self.role.lost(link, reason)

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self._event(self.role.tick)()
        self._balance.refresh()
        self._report()

    def _report(self) -> None:
        report = Report(self._load(), *self._scheduler.catalog.take_changes())
        for link in self._subscribers:
            link.send(report)

    def _load(self) -> Load:
        scheduler, transfers = self._scheduler, self._transfers
        load = Load(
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
            kv_bytes_received=transfers.bytes_received if isinstance(transfers, Imports) else 0,
            kv_bytes_sent=transfers.bytes_sent if isinstance(transfers, Exports) else 0,
        )
        return self._meter.stamp(self._balance.stamp(load), time.monotonic() - self._born)
