"""The decode role: it owns each request, gets its prompt's KV, and streams its tokens to the router."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from baton_runtime.kv_transfer.connector import KVLoad, PromptConnector
from baton_runtime.kv_transfer.peers import Peer
from baton_runtime.kv_transfer.prefix_lender import PrefixLender
from baton_runtime.protocol.frames import Message
from baton_runtime.protocol.images import find_misfit
from baton_runtime.protocol.messages import (
    Abort,
    Failure,
    FirstTokenStats,
    GenerateRequest,
    LocalReason,
    OutputBatch,
    Probe,
    RequestOutput,
    SamplingParams,
)
from baton_runtime.scheduler.commit import StepOutputs
from baton_runtime.scheduler.request import (
    PrefillHint,
    Request,
    RequestStatus,
    check_prompt,
    check_token_ids,
)
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.worker.role import LACKS_ADAPTER

log = logging.getLogger(__name__)

DRAINING = Failure("draining", "the decode worker is shutting down")


@dataclass(slots=True, eq=False)
class DecodeJob:
    """A request, its router, and the timings that its first output reports."""

    router: Peer
    message: GenerateRequest
    request: Request
    arrived_at: float
    admitted_at: float = 0
    loaded_at: float = 0
    load: KVLoad | None = None
    local_reason: LocalReason | None = None  # why its prompt is computed here
    readmitted: bool = False  # its load failed, and left nothing to go on from
    started: bool = False  # its first output has been sent


class DecodeRole:
    """With `needs_prefill`, a request fails if its handoff does. Otherwise its prompt is computed here."""

    def __init__(
        self,
        scheduler: Scheduler,
        connector: PromptConnector,
        lender: PrefixLender,
        needs_prefill: bool,
        clock: Callable[[], float],
    ) -> None:
        self.draining = False
        self._scheduler, self._connector, self._clock = scheduler, connector, clock
        self._lender, self._needs_prefill = lender, needs_prefill
        self._jobs: dict[tuple[Peer, int], DecodeJob] = {}
        self._by_request: dict[Request, DecodeJob] = {}
        self._restarted = False

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    @property
    def kv_bytes_sent(self) -> int:
        return self._lender.sender.bytes_sent

    @property
    def kv_bytes_received(self) -> int:
        return self._connector.bytes_loaded

    def receive(self, peer: Peer, message: Message) -> None:
        if isinstance(message, GenerateRequest):
            self._add(peer, message)
        elif isinstance(message, Probe):
            dummy = GenerateRequest(message.id, [0, 0], SamplingParams(0), attempt=1, prefill=message.prefill)
            self._add(peer, dummy, is_probe=True)
        elif isinstance(message, Abort) and (job := self._jobs.get((peer, message.id))):
            self._drop(job)

    def lost(self, peer: Peer, reason: str) -> None:
        for job in [job for job in self._jobs.values() if job.router is peer]:
            self._drop(job)

    def tick(self) -> None:
        self._connector.tick()
        self._lender.tick()

    def abort_all(self) -> None:
        for job in list(self._jobs.values()):
            self._drop(job, DRAINING)

    def on_admitted(self, admitted: list[Request]) -> None:
        for request in admitted:
            job = self._by_request[request]
            job.readmitted = bool(job.load and job.load.failure)
            if job.readmitted:  # that load's timings stand
                continue
            job.admitted_at, job.load, job.local_reason = self._clock(), None, None
            if request.status is RequestStatus.LOADING:
                job.load = self._connector.start_load(request)
            elif request.num_cached_tokens < len(request.tokens) - 1:
                job.local_reason = self._connector.local_reason(request)

    def on_interrupted(self, interrupted: list[Request]) -> None:
        for request in interrupted:
            job = self._by_request[request]
            assert job.load
            self._connector.cancel(job.load)
            job.load = None

    def poll(self) -> bool:
        self._lender.poll()
        changed, self._restarted = self._restarted, False
        for load in self._connector.poll():
            self._scheduler.record_load(load.request, load.num_loaded_tokens)
            if load.done:
                if (job := self._by_request.get(load.request)) and job.load is load:
                    self._loaded(job, load.failure)
                self._scheduler.finish_load(load.request)
                changed = True
        return changed

    def deliver(self, outputs: StepOutputs) -> None:
        """Send each router one message with the new tokens of each of its requests."""
        by_router: dict[Peer, list[RequestOutput]] = {}
        switching: list[DecodeJob] = []
        for request in outputs.requests:
            if not (job := self._by_request.get(request)):
                continue
            count = outputs.token_counts.get(request, 1)
            output = RequestOutput(job.message.id, request.tokens[-count:], request.finish)
            if extra := outputs.extras.get(request):
                if extra.failure:
                    self._drop(job, extra.failure)
                    continue
                output.logprobs, output.embedding = extra.logprobs[:count] or None, extra.embedding
            if not job.started:
                self._complete_first(job, output)
            by_router.setdefault(job.router, []).append(output)
            if request.finish:
                if self._is_at_rope_switch(job):
                    output.finish = None
                    switching.append(job)
                self._drop(job)
        for router, items in by_router.items():
            router.send(OutputBatch(items))
        for job in switching:  # like a retry, since none of its KV suits the long factors
            so_far = job.request.tokens[job.request.num_prompt_tokens :]
            self._add(job.router, replace(job.message, output=so_far, attempt=job.message.attempt + 1))
            self._restarted = True

    def _add(self, router: Peer, message: GenerateRequest, is_probe: bool = False) -> None:
        if (router, message.id) in self._jobs:
            return
        limits = self._scheduler.limits
        request = Request.for_generation(
            message.prompt,
            message.output,
            message.params,
            limits.context_length,
            limits.rope_switch,
            message.images,
            is_probe,
            _prefill_hint(message),
        )
        request.share, request.tpot_seconds = message.share, message.tpot_seconds
        request.is_refusable = not message.attempt
        if fault := self._check(message.params, request):
            failure = Failure("invalid", fault)
        elif self._scheduler.adapters.lacks(request.adapter_id):
            failure = LACKS_ADAPTER
        elif self.draining:
            failure = DRAINING
        else:
            job = DecodeJob(router, message, request, self._clock())
            self._jobs[router, message.id] = self._by_request[request] = job
            if refused := self._scheduler.offer(request):
                reason = f"{len(self._scheduler.waiting) - 1} requests are already waiting"
                self._drop(self._by_request[refused], Failure("overloaded", reason))
            return
        router.send(OutputBatch([RequestOutput(message.id, [], failure=failure)]))

    def _check(self, params: SamplingParams, request: Request) -> str | None:
        """Why no worker of this kind can serve a request, or None."""
        limits = self._scheduler.limits
        if not limits.generates and (params.max_tokens or params.prompt_logprobs is not None):
            return "this model has no language-model head, so it serves only /v1/embeddings"
        if params.adapter:
            return f"it has no adapter number {params.adapter}"
        named = (*params.stop_token_ids, *(token for token, _ in params.logit_bias))
        named += tuple(token for word in params.bad_words for token in word)
        fault = check_prompt(request.tokens, request.max_kv_tokens, limits.vocab_size)
        fault = fault or find_misfit(request.images, limits.images, request.num_prompt_tokens - 1)
        return fault or check_token_ids(named, limits.vocab_size)

    def _loaded(self, job: DecodeJob, failure: Failure | None) -> None:
        request, job.loaded_at = job.request, self._clock()
        if request.is_probe:
            self._drop(job, failure)
            if not failure:
                job.router.send(OutputBatch([RequestOutput(job.message.id, [], "stop")]))
            return
        if not failure:
            return
        if failure.code == "adapter":
            request.prefill, job.local_reason = request.prefill._replace(lacks_adapter=True), "no_prefill"
            return
        if failure.code != "overloaded" and request.prefill.address:
            log.warning("%s", failure.message)
        # A prompt that prefill rejects gets its error. Under `auto`, a stream under way goes on here.
        rejected = failure.code == "invalid" and len(request.tokens) == request.num_prompt_tokens
        if self._needs_prefill or rejected or failure.code == "non_finite":
            self._drop(job, failure)
        else:
            request.prefill = request.prefill._replace(avoid=True)
            job.local_reason = "swamped" if failure.code == "overloaded" else "handoff_failed"

    def _complete_first(self, job: DecodeJob, output: RequestOutput) -> None:
        """Add what only an attempt's first output has."""
        request, job.started = job.request, True
        if not job.message.params.max_tokens:
            output.tokens, output.logprobs = [], None
        if request.prompt_logprobs:
            output.prompt_logprobs, request.prompt_logprobs = request.prompt_logprobs.logprobs, None
        cached, queue, transfer, kv_bytes = (
            request.num_cached_tokens,
            job.admitted_at - job.arrived_at,
            0.0,
            0,
        )
        of_host, of_store = request.num_host_tokens, request.num_store_tokens
        if load := job.load:
            if not job.readmitted and (more := min(load.cached_tokens, load.num_loaded_tokens) - cached) > 0:
                cached, stored = cached + more, min(more, load.store_tokens)
                of_host, of_store = of_host + min(more - stored, load.host_tokens), of_store + stored
            queue += load.queue_seconds
            transfer = max(0.0, job.loaded_at - job.admitted_at - load.queue_seconds - load.prefill_seconds)
            kv_bytes = load.bytes
        prefill = max(0.0, self._clock() - job.arrived_at - queue - transfer)
        cached = min(cached, request.num_prompt_tokens)
        of_store = min(of_store, cached)
        by_tier = min(of_host, cached - of_store), of_store
        output.start = FirstTokenStats(cached, queue, prefill, transfer, kv_bytes, job.local_reason, *by_tier)
        # After a preemption, a prefill worker that failed this time is tried again.
        job.load, request.prefill = None, _prefill_hint(job.message)

    def _is_at_rope_switch(self, job: DecodeJob) -> bool:
        """Whether it ended only because its sequence has outgrown LongRoPE's short factors."""
        request, limits = job.request, self._scheduler.limits
        wanted = min(request.num_prompt_tokens + job.message.params.max_tokens, limits.context_length)
        return request.finish == "length" and 0 < limits.rope_switch < len(request.tokens) < wanted

    def _drop(self, job: DecodeJob, failure: Failure | None = None) -> None:
        del self._jobs[job.router, job.message.id], self._by_request[job.request]
        self._scheduler.end(job.request)
        if job.load:
            self._connector.cancel(job.load)
        if failure:
            job.router.send(OutputBatch([RequestOutput(job.message.id, [], failure=failure)]))


def _prefill_hint(message: GenerateRequest) -> PrefillHint:
    return PrefillHint(
        message.prefill, message.prefill_overloaded, is_one_of_several=message.several_prefills
    )
