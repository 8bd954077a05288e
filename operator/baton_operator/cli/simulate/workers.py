"""A simulated worker. It batches and chunks as the scheduler does, and reports through `StepStats`."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from heapq import heappop, heappush

from baton_operator.api.names import WorkerRole
from baton_operator.cli.simulate.caches import SimulatedCache, TierTokens
from baton_operator.cli.simulate.costs import (
    HOST_TOKENS_PER_SECOND,
    KV_TOKENS,
    STORE_TOKENS_PER_SECOND,
    StepCosts,
    pairs,
)
from baton_runtime.load import TierLoad, WorkerLoad, WorkerReport
from baton_runtime.options import EngineOptions
from baton_runtime.tools.bench.traces import TraceRequest
from baton_runtime.worker.step_stats import StepStats

TICK_SECONDS = 0.25  # between a worker's reports
NOTHING_CACHED = TierTokens()


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    id: int
    request: TraceRequest
    owner: "SimulatedWorker"
    computed: int = 0  # of the prompt
    first_token_at: float = 0


class SimulatedWorker:
    """Time passes in runs of equal decode steps, of a tick at most. A step with a prompt is a run of its own.

    It never preempts: a request is admitted only if its prompt and all of its output fit.
    """

    def __init__(
        self,
        name: str,
        role: WorkerRole,
        options: EngineOptions,
        costs: StepCosts,
        cache: SimulatedCache,
        done: Callable[[SimulatedRequest, float], None],
    ) -> None:
        """`done` gets a job and the time when this worker has finished its part."""
        self.name, self.role, self.cache = name, role, cache
        self.kv_tokens = min(options.max_total_tokens or KV_TOKENS, KV_TOKENS)
        self.max_running = options.max_running_requests or 256
        self.max_requests = self.max_running + options.max_queued_requests
        self.ready_at = math.inf  # until it has a GPU
        self.stopping_since: float | None = None
        self.requests = 0  # running and waiting
        self.pending_tokens = 0
        self.waiting: deque[SimulatedRequest] = deque()
        self._costs, self._done = costs, done
        self._step_stats = StepStats(costs.step(1, 1, 0) if role == "decode" else 0)
        self._chunk = options.chunked_prefill_size or (2048 if role == "prefill" else 8192)
        self._page_size = options.page_size
        self._clock = 0.0
        self._steps = 0
        self._prompts: deque[tuple[float, SimulatedRequest]] = deque()  # from when each may be computed
        self._joining: list[tuple[float, int, SimulatedRequest]] = []  # by when its KV is here
        self._streams: list[tuple[int, int, SimulatedRequest]] = []  # by its last step
        self._reserved = self._held = self._context = 0  # tokens: at most, now, and now by the streams
        self._prefill_tokens = 0
        self._loading: list[tuple[float, int, SimulatedRequest]] = []  # by when its cached prefix is here
        self._host_loaded = self._store_loaded = 0

    def accept(self, job: SimulatedRequest) -> None:
        self.requests += 1
        self.pending_tokens += job.request.prompt_tokens
        self.waiting.append(job)

    def admit(self) -> SimulatedRequest | None:
        """The first waiting job, if it fits."""
        if not self.waiting or self.requests - len(self.waiting) >= self.max_running:
            return None
        request = self.waiting[0].request
        if self._reserved + request.prompt_tokens + request.output_tokens > self.kv_tokens:
            return None
        self._reserved += request.prompt_tokens + request.output_tokens
        self._held += request.prompt_tokens
        return self.waiting.popleft()

    def compute(self, job: SimulatedRequest, now: float) -> TierTokens:
        """Queue the prompt of a job that its owner has admitted. Returns what the cache had of it."""
        request, found = job.request, NOTHING_CACHED
        if job.owner is not self:
            self.requests += 1
            self.pending_tokens += request.prompt_tokens
        if request.blocks:
            found = self.cache.find(request)
            self.cache.add(request, found, self.kv_tokens - self._held)
            job.computed = sum(found)
            self.pending_tokens -= job.computed
            self._host_loaded += found.host
            self._store_loaded += found.store
        if found.host or found.store:
            heappush(self._loading, (now + found.load_seconds, job.id, job))
        else:
            self._prompts.append((now, job))
        return found

    def receive(self, job: SimulatedRequest, at: float) -> None:
        """The KV of a job that was computed elsewhere will be here `at` that time."""
        self.pending_tokens -= job.request.prompt_tokens
        heappush(self._joining, (at, job.id, job))

    def advance(self, until: float) -> None:
        prompts, joining, loading = self._prompts, self._joining, self._loading
        while self._clock < until:
            while loading and loading[0][0] <= self._clock:
                prompts.append((self._clock, heappop(loading)[2]))
            prompt_at = prompts[0][0] if prompts else math.inf
            if loading:
                prompt_at = min(prompt_at, loading[0][0])
            if prompt_at <= self._clock:
                self._prompt_step()
            elif self._streams or (joining and joining[0][0] <= self._clock):
                self._decode_run(min(until, prompt_at))
            else:
                self._step_stats.close_prompts()
                self._clock = min(until, prompt_at, joining[0][0] if joining else math.inf)

    def report(self, now: float) -> WorkerReport:
        load = WorkerLoad(
            draining=self.stopping_since is not None,
            running=self.requests - len(self.waiting),
            waiting=len(self.waiting),
            pages_in_use=self._held // self._page_size,
            pending_tokens=self.pending_tokens,
            prefill_tokens=self._prefill_tokens,
        )
        if self._host_loaded or self._store_loaded:
            load.host = TierLoad(loaded_tokens=self._host_loaded, tokens_per_second=HOST_TOKENS_PER_SECOND)
            load.store = TierLoad(loaded_tokens=self._store_loaded, tokens_per_second=STORE_TOKENS_PER_SECOND)
        return WorkerReport(
            pod=self.name,
            incarnation=self.name,
            role=self.role,
            fingerprint="",
            ready=not load.draining,
            pages_total=self.kv_tokens // self._page_size,
            page_size=self._page_size,
            max_running=self.max_running,
            load=self._step_stats.stamp(load, now - self.ready_at + TICK_SECONDS),
        )

    def _prompt_step(self) -> None:
        budget, attended, spans, finished = self._chunk, 0.0, [], []
        while budget and self._prompts and self._prompts[0][0] <= self._clock:
            job = self._prompts[0][1]
            start, length = job.computed, job.request.prompt_tokens
            job.computed = end = min(length, start + budget)
            budget -= end - start
            attended += pairs(start, end)
            spans.append((job.id, start, end))
            if end == length:
                finished.append(self._prompts.popleft()[1])
        tokens, decodes = self._chunk - budget, len(self._streams)
        seconds = self._costs.step(tokens + decodes, self._context, attended)
        self._step_stats.record(seconds, decodes, spans)
        self._prefill_tokens += tokens
        self.pending_tokens -= tokens
        if self.role == "prefill":
            self._clock += seconds
            self.requests -= len(finished)
            for job in finished:
                self._done(job, self._clock)
        else:
            for job in finished:
                heappush(self._joining, (self._clock, job.id, job))
            self._run(1, seconds)

    def _decode_run(self, until: float) -> None:
        decodes, context = len(self._streams), self._context
        for at, _, job in self._joining:
            if at <= self._clock:
                decodes, context = decodes + 1, context + job.request.prompt_tokens
        each = self._costs.step(decodes, context, 0)
        steps = math.ceil((until - self._clock) / each)
        self._step_stats.record(steps * each, decodes, steps=steps)
        self._run(steps, each)

    def _run(self, steps: int, each: float) -> None:
        """Requests join and leave at their own steps of the run."""
        began, first = self._clock, self._steps
        self._clock, self._steps = began + steps * each, first + steps
        joining, streams = self._joining, self._streams
        grown = steps * len(streams)
        while joining and (missed := max(0, math.ceil((joining[0][0] - began) / each))) < steps:
            job = heappop(joining)[2]
            job.first_token_at = began + (missed + 1) * each
            heappush(streams, (first + missed + job.request.output_tokens, job.id, job))
            grown += steps - missed
            self._context += job.request.prompt_tokens
            self._step_stats.streams += 1
        while streams and streams[0][0] <= self._steps:
            last, _, job = heappop(streams)
            grown -= self._steps - last + job.request.prompt_tokens + job.request.output_tokens
            self._reserved -= job.request.prompt_tokens + job.request.output_tokens
            self.requests -= 1
            self._done(job, began + (last - first) * each)
        self._context += grown
        self._held += grown
