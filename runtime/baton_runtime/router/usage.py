"""The metrics of usage by tenant and by model. Every label value is declared in the spec, or is Baton's own.

They write their own exposition, because `prometheus_client` would take a third of a second for 1,000 tenants,
on the loop that carries every stream.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, product

from baton_runtime.router.requests.stats import RequestStats

# Pairs of a tenant and an adapter, of which there could be 100,000. Further ones share one `model`.
MAX_ADAPTER_PAIRS = 2000
MAX_TIMED_ADAPTERS = 500  # that have latency histograms of their own, with 25 series each
OTHER_ADAPTERS = "(other adapters)"
LINGER_SECONDS = 300.0  # a removed adapter keeps its series until its last requests have surely been scraped

_TOKENS = {
    "prompt_tokens": "Prompt tokens of a tenant's requests that have ended.",
    "cached_tokens": "Those of them that were found in a prefix cache.",
    "completion_tokens": "Tokens generated for a tenant's requests that have ended.",
}
# Each bucket is a series for every tenant, so there are few.
_LATENCIES: dict[str, tuple[str, tuple[float, ...]]] = {
    "ttft": ("From a request's arrival to its first token.", (0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30)),
    "tpot": ("Mean time between a request's tokens.", (0.02, 0.05, 0.1, 0.2, 0.5)),
    "request_duration": ("From arrival to the last token of a whole answer.", (10, 100)),
}


def _label(name: str, value: str) -> str:
    escaped = value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{escaped}"'


def _heading(name: str, kind: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


class _LatencyHistogram:
    """With one label. A value of it has series from its first observation on."""

    def __init__(self, label: str, latency: str) -> None:
        self._label, self._name = label, f"baton_{label}_{latency}_seconds"
        self._meaning, self._bounds = _LATENCIES[latency]
        self._rows: dict[str, list[float]] = {}  # each bucket's own count, and last the sum
        buckets = [f'_bucket{{LABEL,le="{bound}"}}' for bound in (*map(float, self._bounds), "+Inf")]
        self._template = "".join(
            f"{self._name}{end} %s\n" for end in (*buckets, "_count{LABEL}", "_sum{LABEL}")
        )

    def observe(self, value: str, seconds: float) -> None:
        if not (row := self._rows.get(value)):
            row = self._rows[value] = [0] * (len(self._bounds) + 2)
        row[bisect_left(self._bounds, seconds)] += 1
        row[-1] += seconds

    def remove(self, value: str) -> None:
        self._rows.pop(value, None)

    def lines(self) -> Iterator[str]:
        yield _heading(self._name, "histogram", self._meaning)
        for value, (*counts, total) in self._rows.items():
            text = self._template % (*accumulate(counts), sum(counts), total)
            yield text.replace("LABEL", _label(self._label, value))


@dataclass(slots=True)
class _UsageCounts:
    """Of one tenant and one model."""

    labels: str
    has_model: bool  # without one, it has no tokens
    tokens: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)


class UsageMetrics:
    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self._tenants: dict[str, dict[str, _UsageCounts]] = {}  # and by model, which is "" if unknown
        self._adapter_pairs: set[tuple[str, str]] = set()
        self._timed_adapters: set[str] = set()
        self._removed_since: dict[str, float] = {}  # by adapter: or since its last request, if that is later
        self._by_tenant = {latency: _LatencyHistogram("tenant", latency) for latency in _LATENCIES}
        self._by_model = {latency: _LatencyHistogram("model", latency) for latency in _LATENCIES}

    def declare(self, tenants: Collection[str]) -> None:
        """Only these have series from now on, though a removed one may have requests under way."""
        for removed in self._tenants.keys() - set(tenants):
            self._adapter_pairs -= {(removed, model) for model in self._tenants.pop(removed)}
            for histogram in self._by_tenant.values():
                histogram.remove(removed)
        for tenant in tenants:
            self._tenants.setdefault(tenant, {})
            # A series that appears with its first event hides that event from `increase`.
            self._counts(tenant, self._model_name).outcomes["ok"] += 0

    def keep_adapters(self, names: Collection[str], now: float) -> None:
        """Drops the series of any other, `LINGER_SECONDS` after the first call that finds it idle."""
        removed = self._timed_adapters.union(model for _, model in self._adapter_pairs).difference(names)
        self._removed_since = {name: self._removed_since.get(name, now) for name in removed}
        gone = {name for name, since in self._removed_since.items() if now - since > LINGER_SECONDS}
        self._timed_adapters -= gone
        for tenant, model in [pair for pair in self._adapter_pairs if pair[1] in gone]:
            self._adapter_pairs.remove((tenant, model))
            del self._tenants[tenant][model]
        for histogram, name in product(self._by_model.values(), gone):
            histogram.remove(name)

    def first_token(self, stats: RequestStats) -> None:
        self._observe("ttft", stats, stats.ttft)

    def ended(self, stats: RequestStats) -> None:
        self._removed_since.pop(stats.model or "", None)
        self._observe("tpot", stats, stats.tpot)
        self._observe("request_duration", stats, stats.duration)
        if (tenant := stats.tenant) is None or tenant not in self._tenants:
            return
        counts, usage = self._counts(tenant, stats.model or ""), stats.usage
        counts.outcomes[stats.outcome] += 1
        if stats.refusal:
            counts.refusals[stats.refusal] += 1
        for kind in _TOKENS:
            counts.tokens[kind] += getattr(usage, kind)

    def render(self) -> bytes:
        rows = [counts for models in self._tenants.values() for counts in models.values()]
        lines = []
        for kind, meaning in _TOKENS.items():
            lines.append(_heading(name := f"baton_tenant_{kind}_total", "counter", meaning))
            lines += [f"{name}{{{row.labels}}} {row.tokens[kind]}\n" for row in rows if row.has_model]
        for kind, label, meaning, counters in (
            ("requests", "outcome", "A tenant's requests that have ended.", [row.outcomes for row in rows]),
            ("refusals", "reason", "Those that got a 429.", [row.refusals for row in rows]),
        ):
            lines.append(_heading(name := f"baton_tenant_{kind}_total", "counter", meaning))
            for row, counter in zip(rows, counters, strict=True):
                lines += [f'{name}{{{row.labels},{label}="{word}"}} {n}\n' for word, n in counter.items()]
        for histogram in (*self._by_tenant.values(), *self._by_model.values()):
            lines += histogram.lines()
        return "".join(lines).encode(errors="replace")

    def _counts(self, tenant: str, model: str) -> _UsageCounts:
        models = self._tenants[tenant]
        if model not in models and model not in ("", self._model_name):
            if len(self._adapter_pairs) < MAX_ADAPTER_PAIRS:
                self._adapter_pairs.add((tenant, model))
            else:
                model = OTHER_ADAPTERS
        if model not in models:
            models[model] = _UsageCounts(f"{_label('tenant', tenant)},{_label('model', model)}", bool(model))
        return models[model]

    def _timed_as(self, model: str) -> str:
        if model != self._model_name and model not in self._timed_adapters:
            if len(self._timed_adapters) == MAX_TIMED_ADAPTERS:
                return OTHER_ADAPTERS
            self._timed_adapters.add(model)
        return model

    def _observe(self, latency: str, stats: RequestStats, seconds: float | None) -> None:
        if seconds is not None and stats.model:
            self._by_model[latency].observe(self._timed_as(stats.model), seconds)
            if (tenant := stats.tenant) and tenant in self._tenants:
                self._by_tenant[latency].observe(tenant, seconds)
