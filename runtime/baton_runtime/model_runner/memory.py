"""The sizes of the KV pool and the adapter pool: what fits beside the weights and the largest step."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import NamedTuple

import torch

from baton_runtime.kv_cache.manager import longest_context
from baton_runtime.kv_cache.states import MIN_STATES
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.model_runner.devices import memory_limit
from baton_runtime.options import ConfigurationError, EngineOptions, OutOfMemory
from baton_runtime.scheduler.limits import EngineLimits

log = logging.getLogger(__name__)

GIB = 1 << 30
# What a worker needs beyond its weights, its pool, its staging slots and its largest step. On a GPU that is
# the graphs; on a CPU, the process itself.
OVERHEAD_BYTES = {"cuda": 1536 << 20, "cpu": 896 << 20}
CUDA_CONTEXT_BYTES = 768 << 20
CPU_POOL_CONTEXTS = 8  # more would mostly be prefix cache, in memory that a host has other uses for
CPU_POOL_SHARE = 0.5  # of what the weights and the overhead leave
STATE_SHARE = 0.5  # of the pool, at most, unless the pages need less
STATES_PER_REQUEST = 4  # its own and its snapshots', where memory allows
RUNNING_SHARE = 0.75  # of the state slots, at most, so that a busy worker still keeps snapshots
ADAPTER_SHARE = 0.05  # of the KV pool's memory, at most, goes to the adapter pool by default
ADAPTER_GRAPH_BYTES = {"cuda": 256 << 20, "cpu": 0}  # for the graphs with the LoRA kernels


class MemoryUse(NamedTuple):
    share: float  # this rank's, of the device's memory
    weight_bytes: int
    reserved_bytes: int  # what is allocated later
    page_token_bytes: int  # of one token in one page
    state_bytes: int = 0  # of one state slot
    largest_adapter_bytes: int = 0  # of the largest that there can be, or 0 if none can run
    given_adapter_bytes: int = 0  # of all that were given at start-up


def fit_pools(
    limits: EngineLimits, use: MemoryUse, options: EngineOptions, ctx: BuildContext
) -> EngineLimits:
    """`limits` with the pages, states and adapter pool that fit on every rank, and the requests that can run.

    On a GPU, run the largest step first, so that torch's allocator holds its memory.
    """
    kinds, page_size = limits.cache_kinds, limits.page_size
    if options.max_total_tokens and options.max_total_tokens < page_size:
        raise ConfigurationError(
            f"no KV page fits: --max-total-tokens {options.max_total_tokens} is less than --page-size "
            f"{page_size}"
        )
    token_bytes = _token_bytes(limits, use)
    _, pool_bytes = _available_bytes(use, options, ctx)
    most = options.max_total_tokens or 2**31 // len(kinds) - 2 * page_size
    if ctx.device.type != "cuda" and not (options.max_total_tokens or options.mem_fraction_static):
        most = min(most, max(CPU_POOL_CONTEXTS * limits.context_length, page_size))
    if use.largest_adapter_bytes:
        pool_bytes -= ADAPTER_GRAPH_BYTES[ctx.device.type]
        needed = most * token_bytes + STATES_PER_REQUEST * limits.max_running * use.state_bytes
        limits = replace(limits, adapter_bytes=_adapter_bytes(use, pool_bytes, needed, options, ctx))
        pool_bytes -= limits.adapter_bytes
    if limits.states:
        room = max(int(pool_bytes * STATE_SHARE), pool_bytes - most * token_bytes)
        limits = _fit_states(limits, use.state_bytes, room, options, ctx)
        pool_bytes -= limits.states * use.state_bytes
    tokens = min(pool_bytes // token_bytes, most)
    if tokens < max(2, page_size):
        raise _shortage(limits, use, options, ctx)
    (group_pages,) = ctx.groups.replica.all_min([tokens // page_size])
    tokens, pages = group_pages * page_size, group_pages * len(kinds)
    log.info("the KV pool holds %d tokens in %.2f GiB", tokens, tokens * token_bytes / GIB)
    context = longest_context(limits.held_kinds, pages, page_size, limits.context_length)
    if context < limits.context_length:
        log.warning("that limits the context to %d of %d tokens", context, limits.context_length)
    return replace(limits, pages=pages, context_length=context)


def check_weights_fit(
    limits: EngineLimits, use: MemoryUse, options: EngineOptions, ctx: BuildContext
) -> None:
    """On a CPU, before the weights are read: the kernel would kill the worker without a word."""
    if ctx.device.type != "cuda" and _available_bytes(use, options, ctx)[1] <= 0:
        raise _shortage(limits, use, options, ctx)


def _token_bytes(limits: EngineLimits, use: MemoryUse) -> int:
    """In every cache group, as --max-total-tokens counts. A pipeline stage may have no attention layer."""
    return max(1, use.page_token_bytes * len(limits.cache_kinds))


def _shortage(limits: EngineLimits, use: MemoryUse, options: EngineOptions, ctx: BuildContext) -> OutOfMemory:
    """It says how much of the device's memory would do, for the smallest KV pool and for a whole context."""
    own_bytes, pool_bytes = _available_bytes(use, options, ctx)
    adapter_bytes = int((options.lora_pool_gib or 0) * GIB) or use.given_adapter_bytes
    states = limits.states and (options.max_mamba_cache_size or _least_states(options))
    taken = adapter_bytes + states * use.state_bytes + ADAPTER_GRAPH_BYTES[ctx.device.type]
    pool_share = options.mem_fraction_static or (1 if ctx.device.type == "cuda" else CPU_POOL_SHARE)

    def needed(tokens: int) -> str:
        pages = tokens * _token_bytes(limits, use) / (1 - STATE_SHARE if states else 1)
        lacking = (taken + pages) / (1 - ADAPTER_SHARE) - pool_bytes
        return f"{ceil((own_bytes + lacking / pool_share) / use.share / GIB * 10) / 10} GiB"

    parts = [f"{use.weight_bytes / GIB:.1f} GiB of weights"]
    parts += [f"{adapter_bytes / GIB:.1f} GiB of adapters (--lora-pool-gib)"] if adapter_bytes else []
    parts += [f"{states} states (--max-mamba-cache-size)"] if states else []
    context = min(limits.context_length, options.max_total_tokens or limits.context_length)
    fraction = options.mem_fraction_static
    return OutOfMemory(
        f"out of memory on {ctx.device}: no KV page fits beside {' and '.join(parts)}. The worker has "
        f"{own_bytes / use.share / GIB:.1f} GiB. It needs {needed(max(2, limits.page_size))} to start, and "
        f"{needed(context + limits.page_size)} for a context of {context} tokens"
        + (f", at --mem-fraction-static {fraction:g}" if fraction else "")
    )


def _adapter_bytes(use: MemoryUse, room: int, needed: int, options: EngineOptions, ctx: BuildContext) -> int:
    """`room` is for both pools. The adapters may have all of it that the KV pool has not `needed`."""
    (affordable,) = ctx.groups.replica.all_min([max(0, int(room * ADAPTER_SHARE), room - needed)])
    size = max(min(use.largest_adapter_bytes, affordable), use.given_adapter_bytes)
    if options.lora_pool_gib:
        size = int(options.lora_pool_gib * GIB)
    log.info("the adapter pool has %.2f GiB", size / GIB)
    return size


def _fit_states(
    limits: EngineLimits, state_bytes: int, room: int, options: EngineOptions, ctx: BuildContext
) -> EngineLimits:
    least = _least_states(options)
    fitting = min(room // max(1, state_bytes), STATES_PER_REQUEST * limits.max_running)
    (states,) = ctx.groups.replica.all_min([options.max_mamba_cache_size or max(least, fitting)])
    log.info("the state pool holds %d states in %.2f GiB", states, states * state_bytes / GIB)
    running = min(limits.max_running, int(states * RUNNING_SHARE))
    if running < limits.max_running:
        log.warning("that limits the running requests to %d of %d", running, limits.max_running)
    return replace(limits, states=states, max_running=running)


def _least_states(options: EngineOptions) -> int:
    """An explicit --max-running-requests gets its slots, even at the pages' cost."""
    return max(MIN_STATES, ceil((options.max_running_requests or 0) / RUNNING_SHARE))


def _available_bytes(use: MemoryUse, options: EngineOptions, ctx: BuildContext) -> tuple[float, int]:
    """This rank's part of the device's memory, and how much of that the pool may take."""
    overhead = OVERHEAD_BYTES[ctx.device.type] + ctx.dispatcher.graph_bytes + use.reserved_bytes
    if ctx.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        own = total * use.share
        pool = min(free, own - torch.cuda.memory_reserved() - CUDA_CONTEXT_BYTES) - overhead
    else:
        own = memory_limit() * use.share
        pool = (own - use.weight_bytes - overhead) * CPU_POOL_SHARE
    if options.mem_fraction_static:
        pool = own * options.mem_fraction_static - use.weight_bytes
    return own, int(pool)


@contextmanager
def explaining_out_of_memory(
    device: torch.device, weights: Sequence[Path] = (), ranks: int = 1
) -> Iterator[None]:
    """`weights` are the checkpoint's files, which `ranks` share."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        # torch says what it tried to allocate, and how much of the GPU's memory is free.
        facts = ". ".join(str(error).split(". ")[1:3])
        if weights:
            each = sum(file.stat().st_size for file in weights) / ranks
            rest = OVERHEAD_BYTES["cuda"] + CUDA_CONTEXT_BYTES
            facts += (
                f". With the checkpoint's {each / GIB:.1f} GiB of weights for each GPU, it needs about "
                f"{(each + rest) / GIB:.1f} GiB on each, and more for the KV pool and the largest step"
            )
        raise OutOfMemory(
            f"out of memory on {device}: the model, --mem-fraction-static or --chunked-prefill-size is too "
            f"large. {facts}"
        ) from None
