"""A worker's load reports: its queue, its counters and its KV cache events, sent to every router."""

import time
from collections.abc import Callable, Set

from baton_runtime.load import Role, WorkerLoad
from baton_runtime.protocol.connection import Connection
from baton_runtime.protocol.messages import AdapterReport, CacheChanges, LoadReport
from baton_runtime.scheduler.accounts import ShareAccount
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.worker.adapter_catalog import AdapterCatalog
from baton_runtime.worker.eplb_stats import EplbStats
from baton_runtime.worker.executor import Executor, InFlightStep
from baton_runtime.worker.role import RoleHandler
from baton_runtime.worker.step_stats import StepStats
from baton_runtime.worker.tiers import CacheTiers


class LoadReporter:
    def __init__(
        self,
        name: Role,
        scheduler: Scheduler,
        role: RoleHandler,
        tiers: CacheTiers | None,
        adapters: AdapterCatalog,
        executor: Executor,
        graph_steps: Callable[[], int],
        transfer_protocols: Set[str],
        solo_step_seconds: float,
    ) -> None:
        self._is_prefill, self._scheduler, self._role = name == "prefill", scheduler, role
        self._graph_steps, self._graph_steps_before = graph_steps, graph_steps()
        self._stats, self._eplb = StepStats(solo_step_seconds), EplbStats(executor.rpc, executor.topology)
        self._transfer_protocols = transfer_protocols
        self._started_at = time.monotonic()
        self._blocked_since: float | None = None
        self._batch_streams = 0
        self._adapters, self._tiers = adapters, tiers
        self._adapters_sent: AdapterReport | None = None
        self._subscribers: set[Connection] = set()

    def subscribe(self, router: Connection, hung: bool) -> None:
        self._subscribers.add(router)
        cached, pooled = self._scheduler.kv_events.cached(), tuple(self._scheduler.adapters.pooled)
        host = CacheChanges(self._tiers.events.cached()) if self._tiers else None
        router.send(LoadReport(self._load(hung), cached, [], self._adapters.report, pooled, host))

    def unsubscribe(self, router: Connection) -> None:
        self._subscribers.discard(router)

    def report(self, hung: bool) -> None:
        self._eplb.refresh()
        report = LoadReport(self._load(hung), *self._scheduler.kv_events.take_changes())
        report.pooled_adapters = tuple(self._scheduler.adapters.pooled)
        if tiers := self._tiers:
            report.host = CacheChanges(*tiers.events.take_changes())
            report.store = tiers.store.take_changes() if tiers.store else None
        if self._adapters.report is not self._adapters_sent:
            report.adapters = self._adapters_sent = self._adapters.report
        for router in self._subscribers:
            router.send(report)

    def record_step(self, step: InFlightStep) -> None:
        decodes, prompts, rows = 0, [], self._scheduler.limits.max_running
        for dp_rank, batch in enumerate(step.batches):
            # A prefill worker's batch of single tokens has the shape of a decode batch, and is none.
            first = 0 if self._is_prefill else batch.decodes
            spans = zip(batch.rows[first:], batch.ends[first:], batch.counts[first:], strict=True)
            prompts += [(dp_rank * rows + row, end - count, end) for row, end, count in spans]
            decodes += first
            self._stats.streams += len(batch.new_params)
            if batch.new_params and (of_class := self._scheduler.accounts.of_class(is_batch=True)):
                new = {row for row, _ in batch.new_params}
                self._batch_streams += sum(r.row in new and r.dp_rank == dp_rank for r in of_class.active)
        if self._is_prefill:  # the only role that runs steps for probes
            probes = {r.dp_rank * rows + r.row for r in self._scheduler.active() if r.is_probe}
            if not (prompts := [span for span in prompts if span[0] not in probes]):
                return
        passage = step.ended - step.submitted if self._scheduler.pp_size > 1 else None
        unfinished = {
            (r.dp_rank * rows + r.row, r.num_computed_tokens)
            for r in (self._scheduler.active() if prompts else ())
            if r.num_computed_tokens < r.num_prompt_tokens
        }
        self._stats.record(step.ended - step.began, decodes, prompts, passage=passage, unfinished=unfinished)

    def record_idling(self) -> None:
        """With a slow transport, a prefill worker is at its limit while its device has time to spare."""
        now, idle = time.monotonic(), not self._scheduler.steps_in_flight
        if self._blocked_since is not None:
            self._stats.handoff_seconds += now - self._blocked_since
        blocked = idle and self._is_prefill and self._scheduler.num_active > 1
        self._blocked_since = now if blocked else None
        if idle:
            self._stats.close_prompts()

    def _load(self, hung: bool) -> WorkerLoad:
        scheduler, speculation = self._scheduler, self._scheduler.speculation
        batch = scheduler.accounts.of_class(is_batch=True) or ShareAccount()
        batch_pages = sum(len(table.pages) - table.first for r in batch.active for table in r.kv.tables)
        pending_tokens, batch_pending_tokens = scheduler.pending_tokens()
        load = WorkerLoad(
            draining=self._role.draining or hung,
            running=scheduler.num_active,
            waiting=len(scheduler.waiting) + len(scheduler.parked.requests),
            # Outside the worker, a page is one of each cache group.
            pages_in_use=-(-scheduler.pages_in_use // len(scheduler.limits.cache_kinds)),
            states_in_use=scheduler.states_in_use,
            pending_tokens=pending_tokens,
            prefill_tokens=scheduler.prefill_tokens,
            generated_tokens=scheduler.generated_tokens,
            batch_running=len(batch.active),
            batch_waiting=batch.waiting
            + sum(request.share.is_batch for request in scheduler.parked.requests),
            batch_pages_in_use=batch_pages // len(scheduler.limits.cache_kinds),
            batch_pending_tokens=batch_pending_tokens,
            batch_streams=self._batch_streams,
            batch_prefill_tokens=scheduler.batch_prefill_tokens,
            adapter_bytes_in_use=scheduler.adapters.bytes_in_use,
            adapter_waiting=len(scheduler.parked.requests),
            adapter_loads=scheduler.adapters.loads,
            adapter_evictions=scheduler.adapters.evictions,
            preemptions=scheduler.preemptions,
            draft_tokens=speculation.draft_tokens if speculation else 0,
            accepted_draft_tokens=speculation.accepted_draft_tokens if speculation else 0,
            graph_steps=self._graph_steps() - self._graph_steps_before,
            kv_bytes_received=self._role.kv_bytes_received,
            kv_bytes_sent=self._role.kv_bytes_sent,
            transfer_protocols=tuple(sorted(self._transfer_protocols)),
            host=self._tiers.host_load() if self._tiers else None,
            store=self._tiers.store_load() if self._tiers else None,
        )
        return self._stats.stamp(self._eplb.stamp(load), time.monotonic() - self._started_at)
