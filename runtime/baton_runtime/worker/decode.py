"""The decode role: it owns each request, gets its prompt's KV, and reports its tokens."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from baton_runtime.kv_transfer.peers import Peer
from baton_runtime.kv_transfer.receiver import IncomingHandoff, KVReceiver
from baton_runtime.protocol.images import find_misfit
from baton_runtime.protocol.messages import (
    Abort,
    Failure,
    FirstTokenStats,
    GenerateRequest,
    LocalReason,
    Message,
    OutputBatch,
    Probe,
    RequestOutput,
    SamplingParams,
)
from baton_runtime.scheduler.request import Request, find_fault, find_unknown
from baton_runtime.scheduler.scheduler import Scheduler

log = logging.getLogger(__name__)

# A step is bound by reading the weights up to about this many tokens, so fewer cost the other streams little.
MIN_HANDOFF_TOKENS = 128
DRAINING = Failure("draining", "the decode worker is shutting down")


@dataclass(slots=True, eq=False)
class DecodeJob:
    router: Peer
    order: GenerateRequest
    request: Request
    arrived_at: float
    admitted_at: float = 0
    settled_at: float = 0
    handoff: IncomingHandoff | None = None
    local_reason: LocalReason | None = None
    started: bool = False


class DecodeRole:
    def __init__(
        self, scheduler: Scheduler, imports: KVReceiver, needs_prefill: bool, clock: Callable[[], float]
    ) -> None:
        self.draining = False
        self._scheduler, self._imports, self._clock = scheduler, imports, clock
        self._needs_prefill = needs_prefill
        # A prompt of any length takes all lanes out of their CUDA graphs.
        self._least_handoff = MIN_HANDOFF_TOKENS if len(scheduler.dp_ranks) == 1 else 1
        self._jobs: dict[tuple[Peer, int], DecodeJob] = {}
        self._by_request: dict[Request, DecodeJob] = {}
        scheduler.on_admit = self._admitted

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def receive(self, router: Peer, message: Message) -> None:
        if isinstance(message, GenerateRequest):
            self._begin(router, message)
        elif isinstance(message, Probe):
            order = GenerateRequest(message.id, [0, 0], SamplingParams(0), attempt=1, prefill=message.prefill)
            self._begin(router, order, probe=True)
        elif isinstance(message, Abort) and (job := self._jobs.get((router, message.id))):
            self._drop(job)

    def lost(self, router: Peer, reason: str) -> None:
        for job in [job for job in self._jobs.values() if job.router is router]:
            self._drop(job)

    def tick(self) -> None:
        self._imports.tick()

    def hand_over(self) -> None:
        for job in list(self._jobs.values()):
            self._drop(job, DRAINING)

    def progress(self, changed: list[Request]) -> None:
        """Send each router one message with the new tokens of each of its requests."""
        news: dict[Peer, list[RequestOutput]] = {}
        switching: list[DecodeJob] = []
        for request in changed:
            if not (job := self._by_request.get(request)):
                continue
            output = RequestOutput(job.order.id, request.tokens[-request.grown :], request.finish)
            if extra := request.extra:
                if extra.failure:
                    self._drop(job, extra.failure)
                    continue
                output.scores, output.embedding = extra.scores[: request.grown] or None, extra.embedding
                request.extra = None
            if not job.started:
                self._start(job, output)
            news.setdefault(job.router, []).append(output)
            if request.finish:
                if self._is_at_switch(job):
                    output.finish = None
                    switching.append(job)
                self._drop(job)
        for router, outputs in news.items():
            router.send(OutputBatch(outputs))
        for job in switching:  # like a resume, since none of its KV suits the long factors
            so_far = job.request.tokens[job.request.prompt_length :]
            self._begin(job.router, replace(job.order, output=so_far, attempt=job.order.attempt + 1))

    def _is_at_switch(self, job: DecodeJob) -> bool:
        """Whether it ended only because its sequence has outgrown LongRoPE's short factors."""
        request, limits = job.request, self._scheduler.limits
        wanted = min(request.prompt_length + job.order.params.max_tokens, limits.context_length)
        return request.finish == "length" and 0 < limits.rope_switch < len(request.tokens) < wanted

    def _begin(self, router: Peer, order: GenerateRequest, probe: bool = False) -> None:
        if (router, order.id) in self._jobs:
            return
        limits = self._scheduler.limits
        request = Request.to_generate(
            order.prompt, order.output, order.params, limits.context_length, limits.rope_switch
        )
        request.counted, request.images = not probe, order.images
        if fault := self._fault(order.params, request):
            failure = Failure("invalid", fault)
        elif self.draining:
            failure = DRAINING
        elif not order.attempt and self._scheduler.is_full:
            failure = Failure("overloaded", f"{len(self._scheduler.waiting)} requests are already waiting")
        else:
            job = DecodeJob(router, order, request, self._clock())
            self._jobs[router, order.id] = self._by_request[request] = job
            self._scheduler.add(request)
            return
        router.send(OutputBatch([RequestOutput(order.id, [], failure=failure)]))

    def _fault(self, params: SamplingParams, request: Request) -> str | None:
        limits = self._scheduler.limits
        if not limits.generates and (params.max_tokens or params.prompt_logprobs is not None):
            return "this model has no language-model head, so it serves only /v1/embeddings"
        if params.adapter > len(limits.adapters):
            return f"it has no adapter number {params.adapter}"
        named = (*params.stop_token_ids, *(token for token, _ in params.logit_bias))
        fault = find_fault(request.tokens, request.limit, limits.vocab_size)
        fault = fault or find_misfit(request.images, limits.images, request.prompt_length - 1)
        return fault or find_unknown(named, limits.vocab_size)

    def _admitted(self, request: Request) -> None:
        job = self._by_request[request]
        job.admitted_at, job.handoff, job.local_reason = self._clock(), None, None
        missing, address = len(request.tokens) - 1 - request.num_computed_tokens, job.order.prefill
        if not missing:
            return
        forced = self._needs_prefill or not request.counted
        if forced and not address:
            self._drop(job, Failure("handoff", "no prefill worker is ready, and disaggregate is `always`"))
        elif not address:
            job.local_reason = "no_prefill"
        elif not forced and missing < self._least_handoff and not request.needs_encoder:
            job.local_reason = "cheaper"
        elif not forced and job.order.prefill_swamped:
            job.local_reason = "swamped"
        else:
            job.handoff = self._imports.start(request, address, partial(self._settled, job))

    def _settled(self, job: DecodeJob, handoff: IncomingHandoff) -> None:
        job.settled_at = self._clock()
        if not job.request.counted:
            self._drop(job, handoff.failure)
            if not handoff.failure:
                job.router.send(OutputBatch([RequestOutput(job.order.id, [], "stop")]))
            return
        if not (failure := handoff.failure):
            return
        if failure.code != "overloaded":
            log.warning("%s", failure.message)
        # A prompt that prefill rejects gets its error. Under `auto`, a stream under way goes on here.
        rejected = failure.code == "invalid" and len(job.request.tokens) == job.request.prompt_length
        if self._needs_prefill or rejected or failure.code == "non_finite":
            self._drop(job, failure)
        else:
            job.local_reason = "swamped" if failure.code == "overloaded" else "handoff_failed"

    def _start(self, job: DecodeJob, output: RequestOutput) -> None:
        """Complete an attempt's first output."""
        job.started = True
        if not job.order.params.max_tokens:
            output.tokens, output.scores = [], None
        if scoring := job.request.scoring:
            output.prompt_scores, job.request.scoring = scoring.scores, None
        cached, queue, transfer = job.request.cached, job.admitted_at - job.arrived_at, 0.0
        if job.handoff:
            transfer = max(0.0, job.settled_at - job.admitted_at)
            if chunk := job.handoff.last_chunk:
                cached = max(cached, min(chunk.cached_tokens, job.handoff.received))
                queue += chunk.queue_seconds
                transfer = max(0.0, transfer - chunk.queue_seconds - chunk.prefill_seconds)
        prefill = max(0.0, self._clock() - job.arrived_at - queue - transfer)
        kv_bytes = job.handoff.bytes if job.handoff else 0
        cached = min(cached, job.request.prompt_length)
        output.start = FirstTokenStats(cached, queue, prefill, transfer, kv_bytes, job.local_reason)

    def _drop(self, job: DecodeJob, failure: Failure | None = None) -> None:
        del self._jobs[job.router, job.order.id], self._by_request[job.request]
        self._scheduler.end(job.request)
        if job.handoff:
            self._imports.cancel(job.handoff)
        if failure:
            job.router.send(OutputBatch([RequestOutput(job.order.id, [], failure=failure)]))
