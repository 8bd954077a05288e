"""Per-request statistics, for the request log, the metrics and traces. They never hold a client's text."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from baton_runtime.api.endpoint import RequestPlan, TokenUsage
from baton_runtime.api.errors import ApiError
from baton_runtime.protocol.messages import FirstTokenStats
from baton_runtime.router.requests.cache_misses import CacheHits, CacheMisses
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.divergence import Divergence
from baton_runtime.router.tracing.interface import RequestTrace

BACKGROUND_ROUTE = "background"  # of a background response, apart from the request that started it
_UNIDENTIFIED = ("invalid_api_key", "no_config")  # the outcomes of a request that has no tenant
_NO_USAGE, _NO_HITS, _NO_MISSES = TokenUsage(0, 0, 0), CacheHits(), CacheMisses()


class StartedAttempt(NamedTuple):
    """An attempt that came to a token."""

    routed_at: float
    decode: str
    prefill: str | None
    first_token_at: float
    start: FirstTokenStats


class LostAttempt(NamedTuple):
    at: float
    cause: str


class SamplingSummary(NamedTuple):
    max_tokens: int
    temperature: float
    top_p: float


@dataclass(slots=True)
class RequestStats:
    context: RequestContext
    route: str
    arrived_at: float = field(default_factory=time.monotonic)
    status: int = 499  # the client left before any was sent
    outcome: str = "ok"  # or `disconnected`, or an error's code
    refusal: str | None = None  # the reason for a 429
    model: str | None = None  # the served model or a known adapter, never a client's own word
    reply_id: str | None = None
    sampling: SamplingSummary | None = None
    stream: bool = False
    finish_reason: str | None = None
    choices: int = 0
    prompt_tokens: int = 0  # each prompt once, however many choices it has
    hits: CacheHits = _NO_HITS  # these two are of the prompts that came to a first token
    misses: CacheMisses = _NO_MISSES
    divergence: Divergence | None = None
    completion_tokens: int = 0
    inherited: TokenUsage = _NO_USAGE  # of a background response, under earlier routers
    decode: str | None = None
    prefill: str | None = None
    decode_revision: str = ""  # these two are of the last attempt
    prefill_revision: str = ""
    lost_on: tuple[str, ...] = ()  # for each attempt whose worker died or whose handoff failed, its revision
    is_server_error: bool = False
    starts: list[FirstTokenStats] = field(default_factory=list)  # one for each attempt that came to a token
    resumes: list[str] = field(default_factory=list)  # their causes
    held_seconds: float | None = None  # while the service scaled from zero, or its adapter loaded
    tokenize_seconds: float | None = None
    tokenized_at: float = 0.0
    routed_at: float = 0.0  # of the attempt that gave the first token
    first_token_at: float | None = None
    last_token_at: float | None = None
    tpot: float | None = None  # of the first choice
    first_choice_ended_at: float | None = None
    timeline: list[StartedAttempt | LostAttempt] = field(default_factory=list)  # of the first choice
    _first_choice_route: tuple[float, str, str | None] = (0.0, "", None)
    trace: RequestTrace | None = None
    on_first_token: Callable[["RequestStats", FirstTokenStats, CacheHits, CacheMisses], None] | None = None

    def planned(self, plan: RequestPlan, began: float) -> None:
        self.choices, self.tokenized_at = len(plan.choices), time.monotonic()
        self.prompt_tokens = plan.usage().prompt_tokens
        # Those so far were of a start on another pool.
        self.hits, self.misses, self.completion_tokens = _NO_HITS, _NO_MISSES, 0
        if self.starts:
            self.timeline, self.first_choice_ended_at = [], None
        self.reply_id = plan.reply.id
        if plan.choices:
            params = plan.choices[0].params
            self.sampling = SamplingSummary(params.max_tokens, params.temperature, params.top_p)
        self.tokenize_seconds = self.tokenized_at - began

    def routed(self, choice: int, decode: str, prefill: str | None) -> None:
        self.decode, self.prefill = decode, prefill
        if not self.starts:
            self.routed_at = time.monotonic()
        if choice == 0:
            self._first_choice_route = time.monotonic(), decode, prefill

    def routed_to(self, decode_revision: str, prefill_revision: str) -> None:
        self.decode_revision, self.prefill_revision = decode_revision, prefill_revision

    def first_token(self, choice: int, start: FirstTokenStats, hits: CacheHits, misses: CacheMisses) -> None:
        """An attempt has its first token. The counts are 0 unless this is also its prompt's first."""
        self.hits += hits
        self.misses += misses
        if not self.starts:
            self.first_token_at = time.monotonic()
        if start.local_reason:
            self.prefill = None
        if start.local_reason or not start.kv_bytes:
            self.prefill_revision = ""
        self.starts.append(start)
        if choice == 0:
            self.timeline.append(StartedAttempt(*self._first_choice_route, time.monotonic(), start))
        if self.on_first_token:
            self.on_first_token(self, start, hits, misses)

    def resumed(self, choice: int, cause: str) -> None:
        self.resumes.append(cause)
        if choice == 0:
            self.timeline.append(LostAttempt(time.monotonic(), cause))

    def failed(self, error: ApiError) -> None:
        self.outcome, self.refusal = error.code, error.reason if error.status == 429 else None
        self.is_server_error = error.status >= 500 and error.code != "shutting_down"

    def disconnected(self) -> None:
        if self.outcome == "ok":  # otherwise the router has dropped the client, and has said why
            self.outcome = "disconnected"

    def first_choice_ended(self, finish_reason: str, tokens: int) -> None:
        self.finish_reason, self.first_choice_ended_at = finish_reason, time.monotonic()
        if self.first_token_at is not None and tokens > 1:
            self.tpot = (self.first_choice_ended_at - self.first_token_at) / (tokens - 1)

    @property
    def cached_tokens(self) -> int:
        return self.hits.total

    @property
    def served_prompt_tokens(self) -> int:
        return self.hits.total + self.misses.total

    @property
    def tenant(self) -> str | None:
        return None if self.outcome in _UNIDENTIFIED else self.context.tenant.name

    @property
    def usage(self) -> TokenUsage:
        """What its tenant has used: the reply's `usage`, or as much of that as came about.

        The router that ends a background response counts all of it, since the others may have died.
        """
        if self.outcome == "handed_over":
            return _NO_USAGE
        return TokenUsage(
            self.inherited.prompt_tokens + self.served_prompt_tokens,
            self.inherited.completion_tokens + self.completion_tokens,
            self.inherited.cached_tokens + self.cached_tokens,
        )

    @property
    def duration(self) -> float | None:
        return None if self.last_token_at is None else self.last_token_at - self.arrived_at

    @property
    def ttft(self) -> float | None:
        return None if self.first_token_at is None else self.first_token_at - self.arrived_at

    @property
    def stages(self) -> dict[str, float]:
        """Where the time to the first token went. Failed attempts and waits for a worker count as queue."""
        stages = {} if self.tokenize_seconds is None else {"tokenize": self.tokenize_seconds}
        if self.starts:
            start = self.starts[0]
            stages["queue"] = (
                self.routed_at - self.tokenized_at + start.queue_seconds + (self.held_seconds or 0)
            )
            stages["prefill"] = start.prefill_seconds
            stages["transfer"] = start.transfer_seconds
        return stages

    def log_line(self) -> str:
        seconds = {
            "total": time.monotonic() - self.arrived_at,
            "ttft": self.ttft,
            "tpot": self.tpot,
            **self.stages,
        }
        usage = self.usage
        line = {
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "id": self.reply_id,
            "request_id": self.context.id,
            "trace_id": self.trace and self.trace.id,
            "tenant": self.tenant,
            "model": self.model,
            "route": self.route,
            "status": self.status,
            "outcome": self.outcome,
            "refusal": self.refusal,
            "stream": self.stream,
            "finish_reason": self.finish_reason,
            "choices": self.choices,
            "prompt_tokens": self.prompt_tokens,
            "cached_tokens": self.cached_tokens,
            "cache_hits": self.hits,
            "cache_misses": self.misses,
            "divergence": self.divergence,
            "completion_tokens": self.completion_tokens,
            "usage": {
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
            },
            "decode": self.decode,
            "prefill": self.prefill,
            "revision": self.decode_revision or None,
            "local_reason": self.starts[0].local_reason if self.starts else None,
            "kv_bytes": sum(start.kv_bytes for start in self.starts),
            "resumes": self.resumes,
            **{f"{name}_seconds": round(value, 6) for name, value in seconds.items() if value is not None},
        }
        return msgspec.json.encode(line).decode()
