"""The entries of `GET /workers`. Their keys are public, so each is spelled out here."""

from baton_runtime.load import RevisionReport, TierLoad
from baton_runtime.protocol.messages import AdapterState
from baton_runtime.router.workers.fleet import WorkerFleet
from baton_runtime.router.workers.remote import RemoteWorker
from baton_runtime.router.workers.worker_adapters import WorkerAdapters


def describe_worker(
    worker: RemoteWorker, fleet: WorkerFleet, results: RevisionReport | None
) -> dict[str, object]:
    info, load, adapters = worker.info, worker.load, worker.adapters
    transfer_health, determinism = fleet.transfer_health, fleet.pools.determinism_with(worker)
    return {
        "role": info.role,
        "pod": info.pod,
        "pid": info.pid,
        "address": worker.address,
        "incarnation": info.incarnation,
        "ready": worker.ready,
        "draining": load.draining,
        "quiet": worker.quiet,
        "fingerprint": info.fingerprint,
        "deterministic": not determinism.why_not,
        "nondeterminism": determinism.why_not or None,
        "system_fingerprint": determinism.system_fingerprint(),
        "revision": worker.revision or None,
        "admitted": fleet.pools.admits(worker),
        "canary": worker.revision in fleet.pools.rollout.canary,
        "revision_results": results and _describe_results(results),
        "handoff": transfer_health.state_of(worker),
        "handoff_fault": transfer_health.fault_of(worker),
        "device": info.device,
        "model_impl": info.model_impl,
        "attention_backend": info.attention_backend,
        "transport": info.transport,
        "transfer_protocols": load.transfer_protocols,
        "adapters": sorted(name for name, state in adapters.states.items() if state.serving),
        "adapter_states": {
            name: _describe_adapter(adapters, state) for name, state in adapters.states.items()
        },
        "adapter_pool_bytes": info.adapter_bytes,
        "adapter_pool_bytes_in_use": load.adapter_bytes_in_use,
        "adapter_loads": load.adapter_loads,
        "adapter_evictions": load.adapter_evictions,
        "ranks": len(info.ranks),
        "context_length": info.context_length,
        "page_size": info.page_size,
        "pages_total": info.pages_total,
        "states_total": info.states_total,
        "max_running": info.max_running,
        "max_queued": info.max_queued,
        "running": load.running,
        "waiting": load.waiting,
        "pending_tokens": load.pending_tokens,
        "pages_in_use": load.pages_in_use,
        "states_in_use": load.states_in_use,
        "host_cache": load.host and _describe_host_cache(load.host),
        "kv_store": load.store and {"available": load.store.available, **_describe_tier(load.store)},
        "prefill_tokens": load.prefill_tokens,
        "generated_tokens": load.generated_tokens,
        "kv_bytes_received": load.kv_bytes_received,
        "kv_bytes_sent": load.kv_bytes_sent,
        "preemptions": load.preemptions,
        "expert_imbalance": load.expert_imbalance,
        "expert_moves": load.expert_moves,
        "draft_tokens": load.draft_tokens,
        "accepted_draft_tokens": load.accepted_draft_tokens,
        "graph_steps": load.graph_steps,
        # These two are internal, and may change in any release.
        "uptime": load.uptime,
        "prompt_times": load.prompt_times,
    }


def _describe_host_cache(tier: TierLoad) -> dict[str, float]:
    return {"tokens_total": tier.tokens_total, "tokens_cached": tier.tokens_cached, **_describe_tier(tier)}


def _describe_tier(tier: TierLoad) -> dict[str, float]:
    return {
        "pages_in_use": tier.pages_in_use,
        "loaded_tokens": tier.loaded_tokens,
        "written_tokens": tier.written_tokens,
        "failures": tier.failures,
        "tokens_per_second": tier.tokens_per_second,
    }


def _describe_results(results: RevisionReport) -> dict[str, float | None]:
    return {
        "requests": results.requests,
        "errors": results.errors,
        "lost_attempts": results.lost_attempts,
        "mean_ttft_seconds": results.ttft_seconds / results.ttft_count if results.ttft_count else None,
        "mean_tpot_seconds": results.tpot_seconds / results.tpot_count if results.tpot_count else None,
    }


def _describe_adapter(adapters: WorkerAdapters, state: AdapterState) -> dict[str, str | None]:
    """`id` is of the version that serves, which is an earlier one while a change is loading or has failed."""
    progress, serving = adapters.progress_of(state.name, state.source), state.serving and state.serving.id
    return {
        "state": "pooled" if progress == "loaded" and serving in adapters.pooled else progress,
        "source": state.source,
        "id": serving or None,
        "code": state.code or None,
        "cause": state.cause or None,
    }
