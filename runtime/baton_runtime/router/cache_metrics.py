"""The metrics of the prefix cache's tiers, and of why it missed."""

from collections.abc import Callable, Iterator
from typing import get_args

from msgspec.structs import asdict
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from baton_runtime.load import Role, TierLoad, WorkerLoad
from baton_runtime.router.requests.cache_misses import CacheHits, CacheMisses
from baton_runtime.router.requests.divergence import ChangedPart
from baton_runtime.router.workers.registry import WorkerRegistry

_BY_ROLE: list[tuple[str, str, Callable[[WorkerLoad], float]]] = [
    (
        "baton_worker_host_cache_tokens",
        "Tokens that host memory has room for.",
        lambda load: load.host.tokens_total if load.host else 0,
    ),
    (
        "baton_worker_host_cache_tokens_cached",
        "Tokens that it holds.",
        lambda load: load.host.tokens_cached if load.host else 0,
    ),
    (
        "baton_workers_without_store",
        "Workers whose KV store does not answer.",
        lambda load: bool(load.store and not load.store.available),
    ),
]
_BY_TIER: list[tuple[str, str, Callable[[TierLoad], float]]] = [
    ("baton_worker_tier_loaded_tokens", "Tokens loaded from a tier.", lambda tier: tier.loaded_tokens),
    ("baton_worker_tier_written_tokens", "Tokens written to a tier.", lambda tier: tier.written_tokens),
    ("baton_worker_tier_failures", "Reads and writes that failed.", lambda tier: tier.failures),
]


class CacheMetrics(Collector):
    def __init__(self, registry: WorkerRegistry) -> None:
        self.hits, self.misses = CacheHits(), CacheMisses()
        self.divergences = dict.fromkeys(get_args(ChangedPart), 0)
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for name, meaning, label, counts in (
            ("baton_cache_hit_tokens", "Prompt tokens found in each tier.", "tier", asdict(self.hits)),
            ("baton_cache_miss_tokens", "Prompt tokens that were not.", "reason", asdict(self.misses)),
            ("baton_prompt_divergences", "Chats that changed an earlier turn.", "part", self.divergences),
        ):
            counter = CounterMetricFamily(name, meaning, labels=[label])
            for value, count in counts.items():
                counter.add_metric([value], count)
            yield counter
        workers = self._registry.workers
        for name, meaning, of_load in _BY_ROLE:
            gauge = GaugeMetricFamily(name, meaning, labels=["role"])
            for role in get_args(Role):
                gauge.add_metric([role], sum(of_load(w.load) for w in workers if w.info.role == role))
            yield gauge
        for name, meaning, of_tier in _BY_TIER:
            counter = CounterMetricFamily(name, meaning, labels=["incarnation", "tier"])
            for worker in workers:
                for tier, load in ("host", worker.load.host), ("store", worker.load.store):
                    if load:
                        counter.add_metric([worker.info.incarnation, tier], of_tier(load))
            yield counter
