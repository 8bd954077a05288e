"""The pipeline that takes a request from its body to running choices: hold, admit, plan and start."""

import random
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from typing import TypeVar

from msgspec.structs import replace

from baton_runtime.api.bodies import RequestBody
from baton_runtime.api.endpoint import ApiEndpoint, RequestPlan, ServedModel
from baton_runtime.api.errors import ApiError, unavailable, unknown_model
from baton_runtime.api.openai.requests import WorkerRequest
from baton_runtime.protocol.messages import AdapterVersion
from baton_runtime.router.fairness.batch_gate import BatchGate
from baton_runtime.router.fairness.clients import client_of_body
from baton_runtime.router.http.image_fetch import ImageFetcher
from baton_runtime.router.http.write_coalescing import WriteCoalescer
from baton_runtime.router.requests.burst_gate import BurstGate
from baton_runtime.router.requests.choices import ChoiceGroup
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.divergence import RecentConversations
from baton_runtime.router.requests.generation import MAX_BACKOFF_SECONDS, RESUME_WAIT_SECONDS, PoolGone
from baton_runtime.router.requests.preprocess import Preprocessor
from baton_runtime.router.requests.retry import RetryBudget
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources.memory_budget import MemoryShare
from baton_runtime.router.resources.thread_pool import JobThreadPool
from baton_runtime.router.rollout.canary import side_of
from baton_runtime.router.workers.admission import AdapterLoading, Admission
from baton_runtime.router.workers.fleet import WorkerFleet

T = TypeVar("T")

ADAPTER_WAIT_SECONDS = 120.0

# Takes the outputs of a group that has started. It is called again if that ends with `PoolGone`.
OutputReader = Callable[[RequestPlan, ChoiceGroup], Awaitable[T]]


class RequestPipeline:
    def __init__(self, fleet: WorkerFleet, model_name: str, fetcher: ImageFetcher | None) -> None:
        self.threads = JobThreadPool()
        self._fleet, self._model_name, self._fetcher = fleet, model_name, fetcher
        self._gate, self._burst_gate = BatchGate(), BurstGate()
        self._conversations = RecentConversations()
        self._writes = WriteCoalescer(postpones=self._burst_gate.has_waiting)
        self._batch_writes = WriteCoalescer(self._gate.expects_interactive)

    def preprocessor(self, endpoint: ApiEndpoint, body: bytes, share: MemoryShare) -> Preprocessor:
        return Preprocessor(endpoint, body, share, self.threads, self._fetcher)

    async def run(
        self,
        preprocessor: Preprocessor,
        stats: RequestStats,
        read: OutputReader[T],
        *,
        accepted: bool = False,
    ) -> T:
        """For a new request. After its admission, a full queue still refuses it unless it is `accepted`."""
        share = stats.context.share
        await self._gate.enter(share)
        await self._burst_gate.enter(share, preprocessor.body_bytes)
        fleet, (context, retries) = self._fleet, await self._arrive(preprocessor, stats)
        stats.held_seconds = await fleet.hold_queue.hold_if_needed(context.share, preprocessor.body_bytes)
        accepted = accepted or stats.held_seconds is not None  # no 429 may end a long wait
        while True:  # it repeats only if a rollout replaces the pool before the first token
            if adapter := context.cache_key.adapter:  # it may have been removed meanwhile
                self._require_adapter(adapter)
            try:
                admission = fleet.admission.admit(context, accepted=accepted)
            except AdapterLoading:
                admission, accepted = await self._admit_when_loaded(context, stats), True
            with suppress(PoolGone), closing(admission):
                plan, group = await self._plan(context, admission, preprocessor, stats)
                with closing(group), closing(preprocessor):
                    group.start(retries, accepted=accepted)
                    return await read(plan, group)

    async def resume(
        self,
        preprocessor: Preprocessor,
        stats: RequestStats,
        read: OutputReader[T],
        fingerprint: str | None,
        adapter: AdapterVersion | None,
        output: Sequence[int],
    ) -> T:
        """For a request of one choice that another router accepted, and for which that pool made `output`."""
        context, retries = await self._arrive(preprocessor, stats, has_adapter=bool(adapter))
        while True:
            with suppress(PoolGone), closing(await self._readmit(context, fingerprint, adapter)) as admission:
                plan, group = await self._plan(context, admission, preprocessor, stats)
                with closing(group), closing(preprocessor):
                    group.start(retries, accepted=True, output=output)
                    return await read(plan, group)

    async def _arrive(
        self, preprocessor: Preprocessor, stats: RequestStats, *, has_adapter: bool = False
    ) -> tuple[RequestContext, RetryBudget]:
        """A request that `has_adapter` keeps it, even if that has been removed since."""
        request = await preprocessor.parse()
        stats.stream = bool(getattr(request, "stream", False))
        await self._fleet.registry.discovered.wait()
        salt = request.salt_digest if isinstance(request, WorkerRequest) else None
        adapter = request.model if has_adapter else self._adapter(request)
        context = stats.context.for_body(adapter, salt, request.worker_features)
        stats.model = context.cache_key.adapter or self._model_name
        self._fleet.demand.arrive(context.share.is_batch)
        client, side = client_of_body(request, context.client), side_of(request, self._fleet.pools.rollout)
        key = request.routing_key and request.routing_key + context.scope
        context = replace(context, priority=request.queue_priority, side=side, routing_key=key)
        of_body = replace(context, client=client)
        # Without a name it stays its connection's, to be comparable with requests whose bodies are unread.
        preprocessor.share.assign((of_body if request.end_user else context).share)
        return of_body, RetryBudget(request.grammar_field)

    async def _plan(
        self, context: RequestContext, admission: Admission, preprocessor: Preprocessor, stats: RequestStats
    ) -> tuple[RequestPlan, ChoiceGroup]:
        began, name = time.monotonic(), context.cache_key.adapter or self._model_name
        served = ServedModel(name, admission.model, admission.context_lengths, scope=context.scope)
        plan = await preprocessor.plan(served)
        try:
            await context.allowance.reserve(plan, stats)
        except ApiError:
            self._fleet.demand.withdraw(admission.share.is_batch)
            raise
        stats.planned(plan, began)
        admission.watch_system_fingerprint(plan.reply.set_system_fingerprint)
        if plan.choices and (first := plan.choices[0]).outline:
            scope = b"%s\xfe%s" % (name.encode(), context.scope)
            stats.divergence = self._conversations.add(scope, first.outline, first.prompt) or stats.divergence
        if len(plan.choices) > 1:
            context = replace(context, group=random.randrange(1, 1 << 48))  # routers do not count together
        writes = self._batch_writes if admission.share.is_batch else self._writes
        group = ChoiceGroup(
            self._fleet, context, admission, plan.choices, stats, writes, streaming=stats.stream
        )
        return plan, group

    async def _admit_when_loaded(self, context: RequestContext, stats: RequestStats) -> Admission:
        """Waits for the request's adapter, and then for room, since no 429 may end a long wait."""
        fleet, name, began = self._fleet, context.cache_key.adapter or "", time.monotonic()
        with fleet.adapters.awaiting(name):
            while True:
                await fleet.registry.next_report(MAX_BACKOFF_SECONDS)
                self._require_adapter(name)
                is_late = (waited := time.monotonic() - began) > ADAPTER_WAIT_SECONDS
                try:
                    admission = fleet.admission.admit(context, accepted=True)
                except AdapterLoading:
                    if is_late:
                        raise fleet.adapters.why_late(name, ADAPTER_WAIT_SECONDS) from None
                except ApiError as error:
                    if is_late or (error.status != 429 and fleet.pools.serving()):
                        raise
                else:
                    stats.held_seconds = (stats.held_seconds or 0) + waited
                    return admission

    async def _readmit(
        self, context: RequestContext, fingerprint: str | None, kept: AdapterVersion | None
    ) -> Admission:
        """It reserves nothing, since workers take an accepted request even when their queues are full."""
        fleet, name, began = self._fleet, context.cache_key.adapter, time.monotonic()
        while True:
            if name and not kept:
                self._require_adapter(name)
            for key, pool in fleet.pools.serving(context.worker_features).items():
                adapter = kept or (fleet.adapters.choose(name, pool) if name else None)
                if fingerprint in (None, key) and (adapter or not name):
                    return Admission(fleet.admission, pool, context, adapter)
            is_waking = not fleet.pools.serving() and not fleet.pools.wake_failure
            patience = RESUME_WAIT_SECONDS + fleet.hold_queue.timeout * is_waking
            if time.monotonic() - began > patience:
                raise unavailable(f"no worker with this request's model was ready within {patience:g} s")
            await fleet.hold_queue.hold_until_report(MAX_BACKOFF_SECONDS)

    def _adapter(self, request: RequestBody) -> str | None:
        adapter = request.model if request.model and request.model != self._model_name else None
        if not adapter or self._fleet.adapters.exists(adapter):
            return adapter
        if not adapter.startswith(request.alias_prefixes):
            self._require_adapter(adapter)
        return None

    def _require_adapter(self, name: str) -> None:
        if not self._fleet.adapters.exists(name):
            raise unknown_model(name, self._model_name, *self._fleet.adapters.names())
