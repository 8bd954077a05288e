"""Load reports: from a worker to its routers, and from a router to the autoscaler.

An operator reads these from older and newer routers, so they evolve only by adding fields with defaults.
"""

import hmac
import math
from typing import Literal

from msgspec import Struct, field

from baton_runtime.determinism import OF_EARLIER_RELEASE

Role = Literal["prefill", "decode"]

_BINS_PER_DOUBLING = 4


def bin_of(seconds: float) -> int:
    return round(_BINS_PER_DOUBLING * math.log2(max(seconds, 1e-4)))


def seconds_of(bin: int) -> float:
    return float(2 ** (bin / _BINS_PER_DOUBLING))


class ExpertBalance(Struct, frozen=True):
    """Of a pipeline stage's MoE layers. Tokens are summed over each layer's last EPLB interval."""

    busiest: float = 0  # tokens of the rank that had most
    mean: float = 0
    moves: int = 0  # experts copied to another slot since the start


class TierLoad(Struct, frozen=True):
    """A worker's use of a cache tier beyond the device: its state now, and its counters since it started."""

    tokens_total: int = 0  # that it has room for; 0 for the store, whose size no worker knows
    tokens_cached: int = 0  # likewise
    pages_in_use: int = 0  # held by copies under way
    loaded_tokens: int = 0  # copied to the device for requests
    written_tokens: int = 0
    failures: int = 0  # reads and writes that failed, timed out, or did not verify
    tokens_per_second: float = 0  # of its recent loads; 0 until it has measured one
    available: bool = True  # False while the store does not answer


class WorkerLoad(Struct):
    """A worker's state now, and its counters since it started."""

    draining: bool = False  # it wants no new work: it is terminating, or a step has hung
    running: int = 0  # requests that hold pages, those in a handoff included
    waiting: int = 0
    pages_in_use: int = 0  # held by requests, not by the prefix cache
    pending_tokens: int = 0  # prompt tokens that it has accepted and not yet computed or received
    prefill_tokens: int = 0  # prompt tokens computed here
    generated_tokens: int = 0
    preemptions: int = 0
    graph_steps: int = 0  # steps that ran as a CUDA graph
    draft_tokens: int = 0  # verified
    accepted_draft_tokens: int = 0
    kv_bytes_received: int = 0
    kv_bytes_sent: int = 0
    # The tokens of the rank whose experts lately had most, over the mean. 0 where that was not measured.
    expert_imbalance: float = 0
    expert_moves: int = 0  # experts copied to another slot
    # From here to `solo_step_seconds`, they are from `worker/step_stats.py`.
    uptime: float = 0  # seconds, when these were read
    prefill_seconds: float = 0  # the steps' time that went to prompts
    handoff_seconds: float = 0  # a prefill worker's idle time while computed prompts wait to be sent
    prompt_times: dict[int, int] = field(default_factory=dict)  # prompts, by `bin_of` their own time
    decode_seconds: float = 0  # the rest of the steps' time
    decode_steps: float = 0  # steps that share a pipeline count as parts of one
    stream_seconds: float = 0  # the steps' time, once for each request that they gave a later token
    stream_steps: int = 0  # and the steps, counted likewise
    streams: int = 0  # requests that began to generate
    solo_step_seconds: float = 0  # what a decode step takes for one request alone; 0 on a prefill worker
    states_in_use: int = 0  # state slots, as `pages_in_use`
    # The part of each figure above that is for requests of the priority class `batch`.
    batch_running: int = 0
    batch_waiting: int = 0
    batch_pages_in_use: int = 0
    batch_pending_tokens: int = 0
    batch_prefill_tokens: int = 0
    batch_streams: int = 0
    adapter_bytes_in_use: int = 0  # of the adapter pool, held by requests
    adapter_waiting: int = 0  # the part of `waiting` that waits for its adapter to enter the pool
    adapter_loads: int = 0  # copies into the pool
    adapter_evictions: int = 0  # adapters that left the pool to make room
    transfer_protocols: tuple[str, ...] = ()  # `tcp` or `rdma`: over which its first rank has read KV
    host: TierLoad | None = None  # None if it has no such tier
    store: TierLoad | None = None


class WorkerReport(Struct, frozen=True):
    """One worker that a router is connected to."""

    pod: str
    incarnation: str  # counters start again with each
    role: Role
    fingerprint: str
    ready: bool  # it takes new work, has been heard from lately, and awaits no first KV transfer check
    pages_total: int
    page_size: int
    max_running: int
    load: WorkerLoad
    handoff_fault: str | None = None  # why KV moves between it and none of the peers that it has tried
    states_total: int = 0  # 0 for a model without recurrent layers
    ignores_cache_salt: bool = False  # it is of 0.1.0, so it serves no tenant but the default one
    adapters_loading: int = 0  # declared ones that it cannot serve yet, and has not failed to load
    model_commit: str = ""  # that a Hub model's branch or tag resolved to, or the digest in a store
    model_impl: str = "baton"  # or `transformers`, for the fallback
    numerics: str = ""  # this and the next are as in `WorkerNumerics`
    nondeterminism: str = OF_EARLIER_RELEASE


class DownloadReport(Struct, frozen=True):
    """How far a starting worker is with its model's files, in bytes."""

    done: int
    total: int


# Codes of an adapter's failure, beside those of `ConfigurationError`.
ADAPTER_STALLED = "adapter_stalled"  # its read takes very long, and may yet succeed
ADAPTER_DIFFERS = "adapter_differs"
ADAPTER_DIFFERS_CAUSE = (
    "workers serve different weights under this name, because its files changed after some had read them; "
    "give it a new path or @revision"
)


class AdapterSummary(Struct, frozen=True):
    """One declared adapter. The numbers count the workers of both roles that are not draining."""

    name: str
    source: str  # as in the live config
    loaded: int = 0  # they serve it from this source
    loading: int = 0
    failed: int = 0  # they try again now and then
    outdated: int = 0  # of those that are loading or have failed: they serve it from an earlier source
    code: str = ""  # of one failure, as in `ConfigurationError`
    cause: str = ""  # likewise


class RevisionReport(Struct, frozen=True):
    """Clients' requests that have ended on one revision, since the router first saw it.

    A request counts for its decode worker's revision and, after a handoff, for its prefill worker's.
    """

    name: str  # as by `revision_of_pod`
    requests: int = 0  # those that succeeded, and `errors`
    errors: int = 0  # by the service's fault. A 4xx and a client that left are in neither count.
    last_error: str = ""  # its code
    lost_attempts: int = 0  # its worker died or its handoff failed, though the request may have resumed
    ttft_seconds: float = 0  # a sum
    ttft_count: int = 0
    tpot_seconds: float = 0  # likewise
    tpot_count: int = 0


class CheckReport(Struct, frozen=True):
    """The verdict of one `AnswerCheck`."""

    revision: str
    baseline: str = ""
    verdict: Literal["pending", "passed", "failed"] = "pending"
    message: str = ""  # what was measured, or what it waits for
    # The router has the baseline's answers, so its workers may stop. If not, a verdict is on sanity alone.
    has_baseline: bool = False


class RouterReport(Struct, frozen=True):
    """A router's answer to `GET /load`."""

    incarnation: str  # counters start again with each
    held: int = 0  # requests that wait for a worker to exist
    in_flight: int = 0  # requests under way, the held ones included
    requests: int = 0  # since it started, the refused ones included, but none that was over a tenant's limit
    refused: int = 0  # interactive requests since it started, for lack of capacity
    handoff_fault: str | None = None  # why KV cannot move between the pools, if a probe says so
    workers: list[WorkerReport] = field(default_factory=list)
    config_serial: int | None = None  # of the `LiveConfig` in force; None from a release that takes none
    batch_requests: int = 0  # the part of `requests` that is of the priority class `batch`
    adapters: list[AdapterSummary] = field(default_factory=list)  # those of `config_serial`, in its order
    revisions: list[RevisionReport] | None = None  # None from a release that ignores `LiveConfig.rollout`
    checks: list[CheckReport] = field(default_factory=list)  # those of `config_serial`, in its order
    downloads: list[DownloadReport] = field(default_factory=list)  # of workers that have no connection yet


def report_token(secret: str) -> str:
    """The bearer token of `GET /load`. It crosses the network in clear, so it must open nothing else."""
    return hmac.digest(secret.encode(), b"load report", "sha256").hex()
