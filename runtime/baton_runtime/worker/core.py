"""The engine core: a loaded worker's event loop, from messages to steps to outputs and load reports."""

import asyncio
import os
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from baton_runtime.kv_cache.manager import block_tokens_for
from baton_runtime.kv_transfer.commands import Command, CommandResult
from baton_runtime.kv_transfer.decode_connector import DecodeConnector
from baton_runtime.kv_transfer.prefill_connector import PrefillConnector, handoff_receiver
from baton_runtime.kv_transfer.prefill_peers import PrefillPeers
from baton_runtime.kv_transfer.prefix_lender import reverse_lender
from baton_runtime.kv_transfer.replica_staging import ReplicaStaging
from baton_runtime.kv_transfer.snapshot_loader import SnapshotLoader
from baton_runtime.kv_transfer.tiers.commands import store_namespace
from baton_runtime.load import Role
from baton_runtime.options import POD_NAME_ENV, EngineOptions
from baton_runtime.protocol.connection import Connection, Listener
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.messages import VERSION, AdapterDemand, SetAdapters, Subscribe
from baton_runtime.protocol.worker_info import RankInfo, WorkerInfo
from baton_runtime.scheduler.caches import ReplicaCaches
from baton_runtime.scheduler.commit import StepOutputs
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.scheduler.speculation import planner_for
from baton_runtime.scheduler.step_cost import StepCost
from baton_runtime.worker.adapter_catalog import AdapterCatalog
from baton_runtime.worker.adapter_reading import ReplicaAdapters
from baton_runtime.worker.decode import DecodeRole
from baton_runtime.worker.executor import Executor, InFlightStep
from baton_runtime.worker.load_reporter import LoadReporter
from baton_runtime.worker.loading import LoadedRank
from baton_runtime.worker.prefill import PrefillRole
from baton_runtime.worker.role import RoleHandler, advance
from baton_runtime.worker.tiers import CacheTiers

TICK_SECONDS = 0.25
TIMER_SECONDS = 0.001  # the loop's timers are no finer
STORE_FLUSH_SECONDS = 8.0  # for which a worker that has drained goes on writing to the store


class EngineCore:
    """Everything here runs on the event loop. Each event is followed by one `advance`."""

    def __init__(
        self,
        role: Role,
        host: str,
        secret: str,
        options: EngineOptions,
        loaded: LoadedRank,
        ranks: tuple[RankInfo, ...],
        executor: Executor,
        solo_step_seconds: float,
        on_quarantine_full: Callable[[], object],
    ) -> None:
        self._options, self._executor, self._limits = options, executor, loaded.runner.limits
        self._loop, self._advance_due = asyncio.get_running_loop(), False
        self._step_timer: asyncio.TimerHandle | None = None
        incarnation = secrets.token_hex(8)
        self._listener = Listener(
            host, incarnation=incarnation, secret=secret, on_message=self._receive, on_close=self._closed
        )
        self.info = self._describe(role, incarnation, loaded, ranks)
        self._staging = ReplicaStaging(ranks, self._limits.page_size, self._send_command, on_quarantine_full)
        self._scheduler, self._role = self._prefill_role() if role == "prefill" else self._decode_role(secret)
        self._tiers: CacheTiers | None = None
        if plan := loaded.host_cache:
            members = self._staging.members
            self._tiers = CacheTiers(
                self._scheduler, members, plan, loaded.has_store, self._call_ranks, time.monotonic
            )
        reader = ReplicaAdapters(executor.rpc, executor.topology.ranks)
        self.adapters = AdapterCatalog(reader, self._scheduler, loaded.fixed_adapters, time.monotonic)
        self._reporter = LoadReporter(
            role,
            self._scheduler,
            self._role,
            self._tiers,
            self.adapters,
            executor,
            lambda: loaded.runner.graph_steps,
            loaded.staging.transport.protocols,
            solo_step_seconds,
        )
        self._tick()

    @property
    def hung(self) -> bool:
        return self._executor.step_seconds > self._options.watchdog_timeout

    @property
    def quarantine_full(self) -> bool:
        return self._staging.quarantine_full

    async def drain(self, timeout: float) -> None:
        """Take nothing new, finish what is here, and at the deadline send the rest elsewhere."""
        self._role.draining = True
        self._reporter.report(self.hung)
        deadline = time.monotonic() + timeout
        # What was sent before the report arrived is refused, not mistaken for the victim of a crash.
        await asyncio.sleep(min(timeout, 2 * TICK_SECONDS))
        while self._role.busy and not self.hung and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        if self.hung:  # routers must count this as a death, or one request could hang every worker in turn
            self.close("a step hung (--watchdog-timeout)")
        else:
            self._role.abort_all()
            deadline = min(deadline, time.monotonic() + STORE_FLUSH_SECONDS)
            while self._tiers and self._tiers.is_behind and time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            self.close("the worker has shut down")

    def close(self, reason: str) -> None:
        self._listener.close(reason)

    def _receive(self, connection: Connection, message: Message) -> None:
        if isinstance(message, Subscribe):
            self._reporter.subscribe(connection, self.hung)
        elif isinstance(message, SetAdapters):
            self.adapters.declare(message)
        elif isinstance(message, AdapterDemand):
            self.adapters.demand(message)
        else:
            self._role.receive(connection, message)
            self._wake()

    def _closed(self, connection: Connection, reason: str) -> None:
        self._reporter.unsubscribe(connection)
        self._role.lost(connection, reason)
        self._wake()

    def _wake(self) -> None:
        if not self._advance_due:  # deferred, so that a burst of requests shares its first step
            self._advance_due = True
            self._loop.call_soon(self._advance)

    def _advance(self, outputs: StepOutputs | None = None) -> None:
        self._advance_due = False
        elapsed = self._executor.step_seconds + TIMER_SECONDS
        advance(self._scheduler, self._role, self._submit, outputs, elapsed, self._tiers)
        if self._step_timer:
            self._step_timer.cancel()
        if (due := self._scheduler.next_step_after) > elapsed:
            self._step_timer = self._loop.call_later(max(due - self._executor.step_seconds, 0), self._advance)
        self._reporter.record_idling()

    def _submit(self, batches: list[ScheduledBatch]) -> None:
        self._executor.submit(batches, self._step_done)

    def _step_done(self, step: InFlightStep) -> None:
        self._reporter.record_step(step)
        self._advance(self._scheduler.commit(self._executor.outputs(step), step.ended - step.began))

    def _tick(self) -> None:
        self._loop.call_later(TICK_SECONDS, self._tick)
        self._role.tick()
        if self._tiers:
            self._tiers.tick()
        self.adapters.tick()
        self._wake()
        self._reporter.report(self.hung)

    def _send_command(self, rank: int, command: Command, done: Callable[[CommandResult], None]) -> None:
        self._call_ranks([rank], command, CommandResult, lambda results: done(results[0]))

    def _call_ranks(
        self, ranks: Sequence[int], command: Struct, returns: Any, done: Callable[[list[Any]], None]
    ) -> None:
        def answered(results: list[Any]) -> None:
            done(results)
            self._wake()

        self._executor.rpc.call_all(ranks, command, returns, answered)

    def _prefill_role(self) -> tuple[Scheduler, RoleHandler]:
        limits, staging, topology, clock = (
            self._limits,
            self._staging,
            self._executor.topology,
            time.monotonic,
        )
        caches, cost = ReplicaCaches(limits, topology.dp_size), StepCost()
        connector = DecodeConnector(staging, caches, cost, self._options, clock)
        scheduler = Scheduler(limits, topology.dp_size, topology.pp_size, connector, caches=caches, cost=cost)
        return scheduler, PrefillRole(scheduler, caches, staging, connector, clock)

    def _decode_role(self, secret: str) -> tuple[Scheduler, RoleHandler]:
        limits, staging, topology, clock = (
            self._limits,
            self._staging,
            self._executor.topology,
            time.monotonic,
        )
        caches, options = ReplicaCaches(limits, topology.dp_size), self._options
        receiver = handoff_receiver(staging, options, clock)
        lender = reverse_lender(caches, staging, receiver, clock)
        timeout = options.disaggregation_bootstrap_timeout
        peers = PrefillPeers(self.info, secret, staging, timeout, (receiver, lender), self._wake)
        connector = PrefillConnector(
            staging, receiver, SnapshotLoader(caches, receiver), peers.connect, options
        )
        drafts = planner_for(limits)
        scheduler = Scheduler(limits, topology.dp_size, topology.pp_size, connector, drafts, caches=caches)
        return scheduler, DecodeRole(scheduler, connector, lender, self.info.needs_prefill, clock)

    def _describe(
        self, role: Role, incarnation: str, loaded: LoadedRank, ranks: tuple[RankInfo, ...]
    ) -> WorkerInfo:
        limits, dp_size = self._limits, self._executor.topology.dp_size
        store_id = store_namespace(loaded.fingerprint, "", limits.page_size, (rank.regions for rank in ranks))
        return WorkerInfo(
            version=VERSION,
            incarnation=incarnation,
            role=role,
            fingerprint=loaded.fingerprint,
            message_port=self._listener.port,
            pod=os.environ.get(POD_NAME_ENV) or socket.gethostname(),
            pid=os.getpid(),
            device=str(loaded.runner.device),
            attention_backend=loaded.runner.attention.name,
            transport=loaded.staging.transport.name,
            needs_prefill=role == "decode" and self._options.disaggregate == "always",
            context_length=limits.context_length,
            vocab_size=limits.vocab_size,
            page_size=limits.page_size,
            pages_total=limits.pages * dp_size // len(limits.cache_kinds),
            states_total=limits.states * dp_size,
            block_tokens=block_tokens_for(limits.page_size),
            max_running=limits.max_running * dp_size,
            max_queued=limits.max_queued,
            ranks=ranks,
            rope_switch=limits.rope_switch,
            model_commit=loaded.model_commit,
            model_impl=loaded.model_impl,
            numerics=loaded.numerics,
            nondeterminism=loaded.nondeterminism,
            weights=loaded.runner.model_hash,
            quantized=loaded.quantized,
            salts_cache=True,
            caches_windows=limits.has_only_windows,
            bans_words=True,
            ranks_logprobs=True,
            shares_fairly=True,
            loads_adapters=True,
            adapter_bytes=limits.adapter_bytes,
            reads_prefixes=role == "prefill",
            store_id=store_id[:16] if loaded.has_store else "",
        )
