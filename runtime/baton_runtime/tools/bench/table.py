"""A run's figures as text."""

import msgspec

from baton_runtime.tools.bench.results import BenchResult, BenchSettings, LatencyStats


def table(result: BenchResult) -> str:
    settings, requests, tokens, rates = result.settings, result.requests, result.tokens, result.throughput
    unfinished = f", {requests.unfinished:,} unfinished" if requests.unfinished else ""
    cached = ""
    if tokens.cached is not None and tokens.prompt:
        cached = f" ({tokens.cached / tokens.prompt:.1%} cached)"
    rows = [
        ("Server", f"{settings.model} at {settings.url}"),
        ("Load", f"{describe_load(settings)}, seed {settings.seed}"),
        (
            "Requests",
            f"{requests.succeeded:,} succeeded, {requests.failed:,} failed{unfinished} "
            f"in {figure(result.duration_s)} s",
        ),
        *(("Failed", f"{f.count:,} {cause}: {f.example}") for cause, f in result.failures.items()),
        ("Tokens", f"{tokens.prompt:,} prompt{cached}, {tokens.output:,} output"),
        (
            "Throughput",
            f"{figure(rates.requests_per_s)} requests/s, {figure(rates.prompt_tokens_per_s)} prompt "
            f"tokens/s, {figure(rates.output_tokens_per_s)} output tokens/s",
        ),
    ]
    if goodput := result.goodput:
        share = f"{goodput.attainment:.1%} within {describe_targets(settings)}"
        rows.append(("Goodput", f"{figure(goodput.requests_per_s)} requests/s, {share}"))
    if result.requests.succeeded:
        rows += [("", ""), ("ms", "".join(f"{name:>10}" for name in LatencyStats.__struct_fields__))]
    for name, latency in ("TTFT", result.ttft_ms), ("TPOT", result.tpot_ms), ("End to end", result.e2e_ms):
        if latency:
            rows.append((name, "".join(f"{figure(ms):>10}" for ms in msgspec.structs.astuple(latency))))
    return "\n".join(f"{name:12}{text}".rstrip() for name, text in rows)


def describe_load(settings: BenchSettings) -> str:
    if settings.trace:
        return f"{settings.trace} at speed {settings.speed:g}"
    pace = f"Poisson at {settings.rate:g}/s" if settings.rate else f"{settings.concurrency} at a time"
    shared = f" ({settings.prefix_tokens} shared)" if settings.prefix_tokens else ""
    return f"{pace}, {settings.prompt_tokens} in{shared}, {settings.output_tokens} out"


def describe_targets(settings: BenchSettings) -> str:
    targets = ("TTFT", settings.ttft_ms), ("TPOT", settings.tpot_ms)
    return " and ".join(f"{name} {ms:g} ms" for name, ms in targets if ms)


def figure(value: float) -> str:
    """Three significant digits or more, and never an exponent."""
    return f"{value:,.{sum(0 < value < bound for bound in (100, 10, 1))}f}"
