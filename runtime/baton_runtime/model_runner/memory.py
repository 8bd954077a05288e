"""The size of the KV pool: what fits in a device's memory beside the weights and the largest step."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from baton_runtime.kv_cache.manager import longest_context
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


class MemoryUse(NamedTuple):
    share: float  # this rank's, of the device's memory
    weight_bytes: int
    reserved_bytes: int  # what the caller allocates later
    page_token_bytes: int  # of one token in one page


def fit_kv_pool(
    limits: EngineLimits, use: MemoryUse, options: EngineOptions, ctx: BuildContext
) -> EngineLimits:
    """`limits` with the pages that fit on every rank, and the context that those can run.

    On a GPU, run the largest step first, so that torch's allocator holds its memory.
    """
    kinds, page_size = limits.cache_kinds, limits.page_size
    if options.max_total_tokens and options.max_total_tokens < page_size:
        raise ConfigurationError(
            f"no KV page fits: --max-total-tokens {options.max_total_tokens} is less than --page-size "
            f"{page_size}"
        )
    token_bytes = use.page_token_bytes * len(kinds)  # in every cache group, as --max-total-tokens counts
    own_bytes, pool_bytes = _available_bytes(limits, use, token_bytes, options, ctx)
    tokens = min(pool_bytes // token_bytes, options.max_total_tokens or 2**31 // len(kinds) - 2 * page_size)
    if tokens < max(2, page_size):
        raise OutOfMemory(
            f"out of memory: no KV page fits beside {use.weight_bytes / GIB:.1f} GiB of weights in "
            f"{own_bytes / GIB:.1f} GiB on {ctx.device}. Give the worker more, or set --mem-fraction-static"
        )
    (group_pages,) = ctx.groups.replica.all_min([tokens // page_size])
    tokens, pages = group_pages * page_size, group_pages * len(kinds)
    log.info("the KV pool holds %d tokens in %.2f GiB", tokens, tokens * token_bytes / GIB)
    context = longest_context(kinds, pages, page_size, limits.context_length)
    if context < limits.context_length:
        log.warning("that limits the context to %d of %d tokens", context, limits.context_length)
    return replace(limits, pages=pages, context_length=context)


def _available_bytes(
    limits: EngineLimits, use: MemoryUse, token_bytes: int, options: EngineOptions, ctx: BuildContext
) -> tuple[float, int]:
    """This rank's part of the device's memory, and how much of that the pool may take."""
    overhead = OVERHEAD_BYTES[ctx.device.type] + ctx.dispatcher.graph_bytes + use.reserved_bytes
    if ctx.device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        own = total * use.share
        pool = min(free, own - torch.cuda.memory_reserved() - CUDA_CONTEXT_BYTES) - overhead
    else:
        own = memory_limit() * use.share
        pool = (own - use.weight_bytes - overhead) * 0.5
        if not options.max_total_tokens:
            pool = min(pool, token_bytes * max(CPU_POOL_CONTEXTS * limits.context_length, limits.page_size))
    if options.mem_fraction_static:
        pool = own * options.mem_fraction_static - use.weight_bytes
    return own, int(pool)


@contextmanager
def explaining_out_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(
            f"out of memory on {device}: the model, --mem-fraction-static or --chunked-prefill-size is too "
            f"large. {'. '.join(str(error).split('. ')[1:3])}"
        ) from None
