"""A run's throughput, goodput and latencies, computed from its record."""

from collections import Counter

import numpy as np

from baton_runtime.tools.bench.client import AnsweredRequest
from baton_runtime.tools.bench.load import RunRecord
from baton_runtime.tools.bench.results import (
    BenchFailure,
    BenchResult,
    BenchSettings,
    Goodput,
    LatencyStats,
    RequestCounts,
    Throughput,
    TokenCounts,
)

_LATE_MS = 20
_BUSY_SHARE = 0.9


def summarise(settings: BenchSettings, record: RunRecord) -> BenchResult:
    answered, ended = record.answered, len(record.answered) + len(record.failed)
    cached = [a.usage.cached_tokens for a in answered if a.usage.cached_tokens is not None]
    tokens = TokenCounts(
        prompt=sum(answer.usage.prompt_tokens for answer in answered),
        cached=sum(cached) if cached else None,
        output=sum(answer.usage.completion_tokens for answer in answered),
    )

    def rate(count: int) -> float:
        return round(count / record.seconds, 4)

    goodput = None
    if ended and (settings.ttft_ms or settings.tpot_ms):
        good = sum(_meets_targets(settings, answer) for answer in answered)
        goodput = Goodput(rate(good), good / ended)
    examples = dict(reversed(record.failed))
    causes = Counter(failure.cause for failure in record.failed).most_common()
    return BenchResult(
        settings=settings,
        interrupted=record.interrupted,
        duration_s=round(record.seconds, 4),
        requests=RequestCounts(len(answered), len(record.failed), record.sent - ended),
        failures={cause: BenchFailure(count, examples[cause]) for cause, count in causes},
        tokens=tokens,
        throughput=Throughput(rate(len(answered)), rate(tokens.prompt), rate(tokens.output)),
        goodput=goodput,
        ttft_ms=_latency([answer.ttft for answer in answered]),
        tpot_ms=_latency([tpot for tpot in map(_tpot, answered) if tpot is not None]),
        e2e_ms=_latency([answer.e2e for answer in answered]),
        warnings=_warnings(record),
    )


def _tpot(answer: AnsweredRequest) -> float | None:
    gaps = answer.usage.completion_tokens - 1
    return (answer.e2e - answer.ttft) / gaps if gaps > 0 else None


def _meets_targets(settings: BenchSettings, answer: AnsweredRequest) -> bool:
    pairs = (answer.ttft, settings.ttft_ms), (_tpot(answer), settings.tpot_ms)
    return all(seconds is None or target is None or 1000 * seconds <= target for seconds, target in pairs)


def _latency(seconds: list[float]) -> LatencyStats | None:
    if not seconds:
        return None
    figures = [np.mean(seconds), *np.percentile(seconds, [50, 95, 99, 100])]
    return LatencyStats(*(round(1000 * float(figure), 4) for figure in figures))


def _warnings(record: RunRecord) -> list[str]:
    warnings = []
    if record.interrupted:
        warnings.append(
            "interrupted: the figures leave out unfinished requests, which tend to be the slowest"
        )
    if (lag := _latency(record.send_lags)) and lag.p99 > _LATE_MS:
        warnings.append(
            f"the client fell behind its schedule, by {lag.p99:.0f} ms at p99, and the latencies include "
            "that; give it a free core or lower the load"
        )
    if (busy := record.cpu_seconds / record.seconds) > _BUSY_SHARE:
        warnings.append(f"the client used {busy:.0%} of a core, so it may be the limit and not the server")
    if short := sum(answer.usage.completion_tokens < answer.asked_tokens for answer in record.answered):
        warnings.append(
            f"{short} of {len(record.answered)} answers were shorter than asked; "
            "the server may not honour ignore_eos"
        )
    return warnings
