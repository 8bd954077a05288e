"""A run's settings and figures. These are the JSON format: add fields, with defaults, but never rename."""

from pathlib import Path
from typing import Any, Literal

import msgspec

FORMAT_VERSION = 1

PromptFormat = Literal["tokens", "text", "chat"]


class ResultError(Exception):
    """Saved results cannot be read or drawn."""


class BenchSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The flags, with their defaults filled in. Those that do not apply to the load are None."""

    url: str
    model: str
    concurrency: int | None = None
    rate: float | None = None
    trace: str | None = None
    speed: float | None = None
    requests: int
    warmup: int
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    prefix_tokens: int | None = None
    prefixes: int | None = None
    prompt_format: PromptFormat
    extra_body: dict[str, Any]
    seed: int
    ttft_ms: float | None = None
    tpot_ms: float | None = None


class RequestCounts(msgspec.Struct):
    succeeded: int
    failed: int
    unfinished: int


class BenchFailure(msgspec.Struct):
    count: int
    example: str


class TokenCounts(msgspec.Struct):
    prompt: int
    cached: int | None
    output: int


class Throughput(msgspec.Struct):
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float


class Goodput(msgspec.Struct):
    requests_per_s: float
    attainment: float


class LatencyStats(msgspec.Struct):
    mean: float
    p50: float
    p95: float
    p99: float
    max: float


class BenchResult(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    settings: BenchSettings
    interrupted: bool
    duration_s: float
    requests: RequestCounts
    failures: dict[str, BenchFailure]
    tokens: TokenCounts
    throughput: Throughput
    goodput: Goodput | None
    ttft_ms: LatencyStats | None
    tpot_ms: LatencyStats | None
    e2e_ms: LatencyStats | None
    warnings: list[str]


class _ResultHeader(msgspec.Struct):
    format_version: int


def as_json(result: BenchResult) -> str:
    return msgspec.json.format(msgspec.json.encode(result)).decode()


def read_result(path: Path) -> BenchResult:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_ResultHeader).format_version) != FORMAT_VERSION:
            raise ResultError(f"{path} has format_version {version}; this Baton reads {FORMAT_VERSION}")
        return msgspec.json.decode(data, type=BenchResult)
    except OSError as error:
        raise ResultError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise ResultError(f"{path} is not the output of `baton bench --json`: {error}") from None
