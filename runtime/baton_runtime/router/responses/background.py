"""The background responses of one router: starting them, taking them over, and handing them over."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec import Raw, msgpack
from msgspec.structs import replace

from baton_runtime.api.endpoint import ApiEndpoint, RequestPlan
from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.responses.ids import ResponseIdentity
from baton_runtime.api.openai.responses.plan import plan_response
from baton_runtime.api.openai.responses.reply import ResponseReply
from baton_runtime.api.openai.responses.request import ResolvedRequest
from baton_runtime.api.openai.responses.stored import LogEntry, StoredJob, read_job, read_response, record_of
from baton_runtime.live_config import Tenant
from baton_runtime.router.recorder import RequestRecorder
from baton_runtime.router.requests.choices import ChoiceGroup
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.pipeline import RequestPipeline
from baton_runtime.router.requests.preprocess import Preprocessor, run_by_size
from baton_runtime.router.requests.stats import BACKGROUND_ROUTE, RequestStats
from baton_runtime.router.resources.memory_budget import MemoryBudget, MemoryShare
from baton_runtime.router.responses.background_run import BackgroundRun
from baton_runtime.router.store.interface import ClaimedRun, ResponseStore, store_unavailable
from baton_runtime.router.tenants.directory import TenantDirectory
from baton_runtime.router.tenants.limits import RateLimiter

log = logging.getLogger(__name__)

# The store's load grows neither with the tokens nor, beyond these, with the number of responses.
ENTRY_SECONDS, ENTRIES_PER_SECOND = 0.05, 500
CLAIM_SECONDS = 0.25
OVERLOAD_SECONDS = 60.0  # for which a router that has taken a response over waits for memory and threads
HANDOVER_SECONDS = 4.0


class NewRun(NamedTuple):
    owner: str
    key: str
    job: StoredJob
    items: list[Raw]  # its own input
    ancestors: list[str]
    context: RequestContext  # of the request that starts it


class _NoClient:
    """Nothing waits for a reader, so a background response is never evicted for being slow."""

    awaited_seconds = 0.0

    def drop(self, error: ApiError) -> None:
        raise AssertionError("only slow clients are dropped")


class BackgroundResponses:
    def __init__(
        self,
        store: ResponseStore,
        pipeline: RequestPipeline,
        budget: MemoryBudget,
        recorder: RequestRecorder,
        directory: TenantDirectory,
        limiter: RateLimiter,
    ) -> None:
        self._directory, self._limiter = directory, limiter
        self._store, self._pipeline, self._budget, self._recorder = store, pipeline, budget, recorder
        self._tasks: set[asyncio.Task[None]] = set()
        self._runs: set[BackgroundRun] = set()
        self._closing = asyncio.Event()

    async def start(self, new: NewRun) -> dict[str, Any]:
        """Returns the response once it is stored. Until then it can be refused, or left by its client."""
        accepted: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        new.job.client, new.job.config_serial = new.context.client, self._directory.config.serial
        context = replace(new.context, allowance=new.context.allowance.hand_on())
        self._spawn(self._begin(new._replace(context=context), accepted))
        return await accepted

    async def run(self) -> None:
        """Takes over the responses of routers that are gone, whether or not a client asks for them."""
        while True:
            await self._claim_all()
            await asyncio.sleep(CLAIM_SECONDS)

    async def hand_over(self) -> None:
        """After `run` is cancelled. This router may be the only standby of some that it has yet to claim."""
        with suppress(TimeoutError):
            async with asyncio.timeout(HANDOVER_SECONDS):
                self._closing.set()
                for run in self._runs:
                    run.hand_over()
                await self._claim_all()
                await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _claim_all(self) -> None:
        with suppress(ApiError):
            while claimed := await self._store.claim():
                for each in claimed:
                    self._spawn(self._take_over(each))
                await asyncio.sleep(0.01)  # so that the routers share them

    def _spawn(self, life: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(life))
        task.add_done_callback(self._tasks.discard)

    async def _begin(self, new: NewRun, accepted: "asyncio.Future[dict[str, Any]]") -> None:
        stats, threads = self._stats(new.job), self._pipeline.threads
        stats.context = new.context
        opened: asyncio.Future[BackgroundRun] = asyncio.get_running_loop().create_future()
        is_opening = False

        async def open_and_read(plan: RequestPlan, group: ChoiceGroup) -> None:
            nonlocal is_opening
            if not is_opening:
                is_opening = True
                reply = plan.reply
                assert isinstance(reply, ResponseReply)
                response, entries = reply.response(), [msgpack.encode(LogEntry(reply.opening()))]
                record = partial(record_of, new.owner, response, new.items, new.ancestors)
                head, parts = await run_by_size(threads, share, len(new.job.body), record)
                lease = await self._store.open_run(new.key, head, parts, msgpack.encode(new.job))
                if await lease.append(entries) == "lost":  # or the client would get an id that is not found
                    raise store_unavailable("it did not keep the response")
                opened.set_result(
                    BackgroundRun(lease, read_response(head), entries, stats, share, threads, self._pause)
                )
                if not accepted.done():
                    accepted.set_result(response)
            await opened.result().read(plan, group)

        async def generate() -> None:
            await self._pipeline.run(self._preprocessor(new.job, share), stats, open_and_read, accepted=True)

        with closing(MemoryShare(self._budget, _NoClient())) as share:
            work = asyncio.create_task(generate())
            work.add_done_callback(lambda _: new.context.allowance.close())  # before a client sees the end
            accepted.add_done_callback(lambda _: is_opening or work.cancel())
            either: list[asyncio.Future[Any]] = [work, opened]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if opened.done():
                await self._finish(opened.result(), work, new.job, stats)
            elif not work.cancelled() and (error := work.exception()) and not accepted.done():
                accepted.set_exception(error)

    async def _take_over(self, claimed: ClaimedRun) -> None:
        with suppress(ApiError), closing(MemoryShare(self._budget, _NoClient())) as share:
            try:
                job, stored = read_job(claimed.job), read_response(claimed.head)
            except ApiError as error:
                log.warning("a background response is left to another router: %s", error.message)
                await asyncio.sleep(OVERLOAD_SECONDS)
                await claimed.lease.release()
                return
            if not claimed.log:  # its router died before it gave the client the id
                await self._store.delete(claimed.key)
                return
            log.info("taking over the background response of request %s", job.request_id)
            stats = self._stats(job)
            stats.resumed(0, "router_lost")
            run = BackgroundRun(
                claimed.lease, stored, claimed.log, stats, share, self._pipeline.threads, self._pause
            )
            await self._finish(run, asyncio.create_task(self._resume(run, job, stats, share)), job, stats)

    async def _resume(
        self, run: BackgroundRun, job: StoredJob, stats: RequestStats, share: MemoryShare
    ) -> None:
        deadline = time.monotonic() + OVERLOAD_SECONDS
        stats.context = await self._present_context(job, deadline)
        with closing(stats.context.allowance) as allowance:
            allowance.resume()
            while True:
                try:
                    await self._pipeline.resume(
                        self._preprocessor(job, share), stats, run.read, *run.progress()
                    )
                    return
                except ApiError as error:
                    if error.status != 429 or time.monotonic() > deadline:
                        raise
                await asyncio.sleep(1)

    async def _present_context(self, job: StoredJob, deadline: float) -> RequestContext:
        """A router that has only just started may not have heard of a new tenant yet."""
        directory = self._directory
        while directory.is_waiting or not (tenant := directory.tenants.get(job.tenant)):
            is_behind = directory.is_waiting or directory.config.serial < job.config_serial
            if not is_behind or time.monotonic() > deadline:
                raise ApiError(403, "tenant_removed", f"the tenant {job.tenant!r} has been removed")
            await asyncio.sleep(CLAIM_SECONDS)
        allowance, tpot_seconds = self._limiter.allowance(tenant), directory.config.tpot_seconds
        return RequestContext(
            job.request_id, tenant, job.client, tpot_seconds=tpot_seconds, allowance=allowance
        )

    async def _finish(
        self, run: BackgroundRun, work: "asyncio.Task[None]", job: StoredJob, stats: RequestStats
    ) -> None:
        self._runs.add(run)
        self._recorder.begin(stats, None, {b"traceparent": job.traceparent.encode()})
        if self._closing.is_set():
            run.hand_over()
        try:
            await run.run(work)
        finally:
            self._runs.discard(run)
            self._recorder.end(stats)

    def _pause(self) -> float:
        return max(ENTRY_SECONDS, len(self._runs) / ENTRIES_PER_SECOND)

    def _preprocessor(self, job: StoredJob, share: MemoryShare) -> Preprocessor:
        share.hold("body", len(job.body))
        plan = partial(plan_response, identity=ResponseIdentity(job.id, job.created_at))
        return self._pipeline.preprocessor(ApiEndpoint("", ResolvedRequest, plan), job.body, share)

    def _stats(self, job: StoredJob) -> RequestStats:
        context = RequestContext(job.request_id, Tenant(job.tenant))
        stats = self._recorder.new_stats(context, BACKGROUND_ROUTE)
        stats.status, stats.reply_id = 200, job.id
        return stats
