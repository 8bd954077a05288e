"""A router's Prometheus metrics. Their names are public: docs/reference/observability.md lists them."""

import time
from collections.abc import Callable, Iterator
from typing import get_args

import prometheus_client as prometheus
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_runtime import logs
from baton_runtime.load import Role
from baton_runtime.protocol.messages import FirstTokenStats, LocalReason
from baton_runtime.router.cache_metrics import CacheMetrics
from baton_runtime.router.picker_metrics import PickerCollector
from baton_runtime.router.requests.cache_misses import CacheHits, CacheMisses
from baton_runtime.router.requests.stats import RequestStats
from baton_runtime.router.resources.memory_budget import MemoryBudget
from baton_runtime.router.rollout.results import RevisionResults
from baton_runtime.router.usage import UsageMetrics
from baton_runtime.router.workers.adapters import FleetAdapters
from baton_runtime.router.workers.fleet import WorkerFleet
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.worker_adapters import AdapterProgress

# Steps of at most two, so that a latency that triples always changes bucket.
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2, 3, 5)]

_WorkerMetric = tuple[str, str, Callable[[RemoteWorker], float]]  # its name, its meaning, one worker's value
_TOTALS_BY_ROLE: list[_WorkerMetric] = [
    ("baton_worker_requests_running", "Requests that hold pages.", lambda w: w.load.running),
    ("baton_worker_requests_waiting", "Requests that wait for their turn.", lambda w: w.load.waiting),
    (
        "baton_worker_pending_tokens",
        "Prompt tokens accepted and not yet computed.",
        lambda w: w.load.pending_tokens,
    ),
    ("baton_worker_pages_in_use", "KV pages held by requests.", lambda w: w.load.pages_in_use),
    ("baton_worker_pages", "KV pages.", lambda w: w.info.pages_total),
    ("baton_worker_states_in_use", "Recurrent states held by requests.", lambda w: w.load.states_in_use),
    ("baton_worker_states", "Slots for recurrent states.", lambda w: w.info.states_total),
    ("baton_worker_adapter_pool_bytes", "Device memory for LoRA adapters.", lambda w: w.info.adapter_bytes),
    (
        "baton_worker_adapter_pool_bytes_in_use",
        "The part of it that requests hold.",
        lambda w: w.load.adapter_bytes_in_use,
    ),
    (
        "baton_worker_adapter_requests_waiting",
        "Requests that wait for room for their adapter.",
        lambda w: w.load.adapter_waiting,
    ),
]
_DRAFT_COUNTERS: list[_WorkerMetric] = [
    ("baton_worker_draft_tokens", "Draft tokens that a worker has verified.", lambda w: w.load.draft_tokens),
    (
        "baton_worker_accepted_draft_tokens",
        "Draft tokens that a worker has accepted.",
        lambda w: w.load.accepted_draft_tokens,
    ),
]
_ADAPTER_COUNTERS: list[_WorkerMetric] = [
    ("baton_worker_adapter_loads", "Adapters copied into a worker's pool.", lambda w: w.load.adapter_loads),
    (
        "baton_worker_adapter_evictions",
        "Adapters that left it to make room.",
        lambda w: w.load.adapter_evictions,
    ),
]


class _WorkerCollector(Collector):
    """Every router sees every worker, so these are aggregated over routers with `max`, not `sum`."""

    def __init__(self, fleet: WorkerFleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[Metric]:
        workers = self._fleet.registry.workers
        by_role = {role: [w for w in workers if w.info.role == role] for role in get_args(Role)}
        family = GaugeMetricFamily("baton_workers_ready", "Workers that take new requests.", labels=["role"])
        for role, members in by_role.items():
            family.add_metric([role], sum(w.ready and self._fleet.pools.admits(w) for w in members))
        yield family
        for name, meaning, value_of in _TOTALS_BY_ROLE:
            family = GaugeMetricFamily(name, meaning, labels=["role"])
            for role, members in by_role.items():
                family.add_metric([role], sum(map(value_of, members)))
            yield family
        meaning = "Tokens of the busiest rank's experts over the mean, in the worker where that is highest."
        family = GaugeMetricFamily("baton_worker_expert_imbalance", meaning, labels=["role"])
        for role, members in by_role.items():
            if worst := max((worker.load.expert_imbalance for worker in members), default=0):
                family.add_metric([role], worst)
        yield family
        for name, meaning, value_of in _DRAFT_COUNTERS:
            counter = CounterMetricFamily(name, meaning, labels=["incarnation"])
            for worker in workers:
                if worker.load.draft_tokens:
                    counter.add_metric([worker.info.incarnation], value_of(worker))
            yield counter
        for name, meaning, value_of in _ADAPTER_COUNTERS:
            counter = CounterMetricFamily(name, meaning, labels=["incarnation"])
            for worker in workers:
                if worker.adapters.states or worker.load.adapter_loads:
                    counter.add_metric([worker.info.incarnation], value_of(worker))
            yield counter


class _AdapterCollector(Collector):
    def __init__(self, adapters: FleetAdapters) -> None:
        self._adapters = adapters

    def collect(self) -> Iterator[Metric]:
        meaning = "Declared adapters, by their worst state on any worker."
        family, summaries = (
            GaugeMetricFamily("baton_adapters", meaning, labels=["state"]),
            self._adapters.summaries(),
        )
        states = [
            "failed" if s.failed else "loaded" if s.loaded and not s.loading else "loading" for s in summaries
        ]
        for state in get_args(AdapterProgress):
            family.add_metric([state], states.count(state))
        yield family


class _LogCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        meaning = "Log lines that were dropped because nothing read them."
        yield CounterMetricFamily("baton_log_lines_dropped", meaning, logs.dropped_lines())


class RouterMetrics:
    def __init__(self, fleet: WorkerFleet, budget: MemoryBudget, model_name: str) -> None:
        self.usage, self._adapters = UsageMetrics(model_name), fleet.adapters
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        registry.register(_WorkerCollector(fleet))
        registry.register(_AdapterCollector(fleet.adapters))
        registry.register(_LogCollector())
        registry.register(PickerCollector(fleet))
        self.revisions = RevisionResults(fleet.registry, _SECONDS)
        registry.register(self.revisions)
        self._cache = CacheMetrics(fleet.registry)
        registry.register(self._cache)
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"baton_{name}_total", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"baton_{name}_seconds", meaning, labels, registry=registry, buckets=_SECONDS)

        self.in_flight = Gauge("baton_requests_in_flight", "API requests under way.", registry=registry)
        for name, meaning, read in (
            ("baton_requests_held", "Requests that wait for a worker to exist.", lambda: fleet.demand.held),
            ("baton_request_memory_bytes", "Memory that requests hold.", lambda: budget.held),
            ("baton_request_memory_limit_bytes", "Memory that requests may hold.", lambda: budget.size),
            ("baton_stored_response_bytes", "Memory that stored responses hold.", lambda: budget.stored),
        ):
            Gauge(name, meaning, registry=registry).set_function(read)
        self.evictions = counter("evicted_responses", "Stored responses dropped for lack of memory.")
        self._requests = counter("requests", "API requests that have ended.", "route", "status", "outcome")
        self._duration = seconds("request_duration", "From arrival to the last token of a whole answer.")
        self._ttft = seconds("ttft", "From a request's arrival to its first token.")
        self._tpot = seconds("tpot", "Mean time between a request's tokens.")
        self._stages = seconds("stage", "The parts of the time to the first token.", "stage")
        self._prompt = counter("prompt_tokens", "Prompt tokens of requests that came to a first token.")
        self._cached = counter("cached_tokens", "Prompt tokens found in a prefix cache.")
        self._completion = counter("completion_tokens", "Tokens generated for requests that have ended.")
        self._resumes = counter("resumes", "Accepted attempts that failed and were to go on.", "cause")
        self._transfers = counter("kv_transfers", "Handoffs of KV from a prefill to a decode worker.")
        self._bytes = counter("kv_transfer_bytes", "KV moved by those handoffs.")
        self._local = counter("local_prefills", "Prompts that a decode worker computed itself.", "reason")
        # A series that appears with its first event hides that event from `rate`.
        for stage in ("tokenize", "queue", "prefill", "transfer"):
            self._stages.labels(stage)
        for cause in ("decode_lost", "prefill_lost", "draining", "handoff", "router_lost"):
            self._resumes.labels(cause)
        for reason in get_args(LocalReason):
            self._local.labels(reason)

    def first_token(
        self, stats: RequestStats, start: FirstTokenStats, hits: CacheHits, misses: CacheMisses
    ) -> None:
        """An attempt has its first token. Counted now, since the answer may take minutes more."""
        self._prompt.inc(hits.total + misses.total)
        self._cached.inc(hits.total)
        self._cache.hits += hits
        self._cache.misses += misses
        if start.local_reason:
            self._local.labels(start.local_reason).inc()
        if start.kv_bytes > 0:
            self._transfers.inc()
            self._bytes.inc(start.kv_bytes)
        if len(stats.starts) == 1 and stats.ttft is not None:
            self._ttft.observe(stats.ttft)
            self.usage.first_token(stats)
            if stats.divergence:
                self._cache.divergences[stats.divergence.part] += 1
            for stage, seconds in stats.stages.items():
                self._stages.labels(stage).observe(seconds)

    def ended(self, stats: RequestStats) -> None:
        self._requests.labels(stats.route, stats.status, stats.outcome).inc()
        self.usage.ended(stats)
        self.revisions.ended(stats)
        self._completion.inc(stats.completion_tokens)
        for cause in stats.resumes:
            self._resumes.labels(cause).inc()
        if stats.duration is not None:
            self._duration.observe(stats.duration)
        if stats.tpot is not None:
            self._tpot.observe(stats.tpot)

    def render(self) -> bytes:
        self.usage.keep_adapters(self._adapters.names(), time.monotonic())
        return prometheus.generate_latest(self._registry) + self.usage.render()
