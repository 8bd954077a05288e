"""Building an engine: types, kernels, weights, and a KV pool that fits what is left."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from baton_runtime.kv_cache.manager import longest_context
from baton_runtime.kv_cache.spec import FullAttention
from baton_runtime.layers.attention.interface import GroupedAttention
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.dispatchers.choice import choose_dispatcher
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.loader.finiteness import check_weights
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weight_hash import WeightHash
from baton_runtime.loader.weights import build_model
from baton_runtime.lora.peft import LoRAAdapter
from baton_runtime.model_runner.backends import build_context, checked_attention, choose_attention
from baton_runtime.model_runner.cuda_graphs import CaptureSizes
from baton_runtime.model_runner.devices import memory_limit
from baton_runtime.model_runner.kernel_checks.comparison import Comparison
from baton_runtime.model_runner.kernel_checks.elementwise import check_elementwise
from baton_runtime.model_runner.kernel_checks.layers import check_layers
from baton_runtime.model_runner.kv_pool import page_token_bytes
from baton_runtime.model_runner.rank import RankRunner
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.options import ConfigurationError, EngineOptions, OutOfMemory
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.spec_decode.setup import check_speculation, load_speculation

log = logging.getLogger(__name__)

GIB = 1 << 30
# What a worker needs beyond its weights, its pool, its staging slots and its largest step. On a GPU that is
# the graphs; on a CPU, the process itself.
OVERHEAD_BYTES = {"cuda": 1536 << 20, "cpu": 896 << 20}
CUDA_CONTEXT_BYTES = 768 << 20
MIN_LANE_CHUNK = 512
CPU_POOL_CONTEXTS = 8  # more would mostly be prefix cache, in memory that a host has other uses for


def build_runner(
    config: ModelConfig,
    weights: list[Path],
    options: EngineOptions,
    device: torch.device,
    share: float,
    samples: bool,
    groups: ParallelGroups | None = None,
    reserved: int = 0,
    adapters: Sequence[LoRAAdapter] = (),
) -> ModelRunner:
    """`share` is this rank's of the device's memory, of which the caller will take `reserved` bytes.

    All ranks call it, and get the same limits.
    """
    groups = groups or ParallelGroups()
    config = resolve_quantization(config, options, device)
    check_layout(config, groups.topology)
    if draft := check_speculation(config, options, device):
        draft.weight_files()  # fetched before the ranks meet
    on_gpu = device.type == "cuda"
    limits = EngineLimits(
        vocab_size=config.vocab_size,
        context_length=config.context_length,
        pages=0,
        page_size=options.page_size,
        max_running=options.max_running_requests or (256 if on_gpu else 64),
        max_queued=options.max_queued_requests,
        adapters=tuple(adapter.name for adapter in adapters),
        rope_switch=config.rope_switch,
        chunk_tokens=options.chunked_prefill_size or _default_chunk(on_gpu, samples, groups.topology.dp_size),
        images=config.vision.rules if config.vision else None,
    )
    dtype = choose_dtype(options.dtype, config, on_gpu)
    at = build_context(config, device, dtype, groups, limits.chunk_tokens + limits.max_running)
    with explaining_out_of_memory(device):
        groups.replica.meet()  # no other group would wait long for a rank that is still downloading
        decodes = limits.max_running if samples else 0
        at = replace(at, dispatcher=choose_dispatcher(config, options, at, decodes))
        if on_gpu:
            log.info("preparing kernels; the first start on a machine compiles them, which takes minutes")
        attention = choose_attention(options.attention_backend, config, limits, at)
        stored = TensorFiles(weights)
        model, loader = build_model(config, at, stored, adapters)
        algorithm = options.speculative_algorithm
        speculation = load_speculation(config, algorithm, draft, model, loader, at, attention, limits)
        kinds = model.cache_layout.kinds
        if speculation and speculation.has_kv:  # which lies in the first group's pages, and is all needed
            kinds = (FullAttention(), *kinds[1:])
        limits = replace(limits, cache_kinds=kinds)
        if speculation and samples:
            limits = replace(limits, drafts=options.speculative_num_steps)
        log.info("loading the weights onto %s as %s, for %s attention", device, at.dtype, attention.name)
        with ThreadPoolExecutor(1) as thread:
            # It takes longest, so a wrong drafter or adapter has been refused by now.
            filled = thread.submit(loader.fill, model)
            if on_gpu:
                attention = checked_attention(attention, options.attention_backend, config, limits, at)
                check_elementwise(Comparison(at), config)
            filled.result()
        check_weights(model)
        moes = model.moe_layers
        groups.replica.meet()  # nor for one that is still loading
        weight_hash = WeightHash(stored, groups.replica)

        balancer = None
        if moes and groups.topology.ep_size > 1:
            balancer = ExpertBalancer(
                [m.experts for m in moes], groups, options.eplb_rebalance_num_iterations
            )

        def build(limits: EngineLimits) -> ModelRunner:
            if speculation:
                return speculation.engine(model, at, attention, limits, config.hidden_size, samples, balancer)
            if groups.topology.ranks == 1:
                return ModelRunner(model, at.kernels, attention, limits, device, samples)
            return RankRunner(model, at, attention, limits, config.hidden_size, samples, balancer)

        if on_gpu:
            check_layers(Comparison(at), model, build(limits).warm_up_one_token, limits.chunk_tokens)
            torch.cuda.empty_cache()  # of what unpacking and the references took, which the KV pool can use
            if moes:
                moes[0].warm_up(limits.chunk_tokens + limits.max_running)
            groups.replica.meet()  # nor for one that is still compiling
            build(limits).warm_up()
        all_bytes = model.weight_bytes + (speculation.weight_bytes if speculation else 0)
        regions = model.cache_layout.regions(model.layers) + (speculation.regions if speculation else ())
        limits = _fit_pool(limits, all_bytes, reserved, page_token_bytes(regions), options, at, share)
        engine = build(limits)
        if on_gpu:
            engine.capture_graphs(_capture_sizes(limits, model.active_layer_bytes, attention, samples, at))
    engine.weight_hash = weight_hash.result() + (speculation.digest if speculation else "")
    stored.close()
    return engine


def _default_chunk(on_gpu: bool, samples: bool, dp_size: int) -> int:
    """A prefill worker's are smaller, so that one chunk travels while the next is computed.

    Lanes divide it, since an MLP takes the tokens of all of them at once.
    """
    return max(MIN_LANE_CHUNK, (512 if not on_gpu else 8192 if samples else 4096) // dp_size)


def _capture_sizes(
    limits: EngineLimits, layer_bytes: int, attention: GroupedAttention, samples: bool, at: BuildContext
) -> CaptureSizes:
    """The same on all ranks, though their weights differ and one may have had to do without FlashInfer.

    Lanes replay a graph all or none, and one with prompts cannot stand in for a lane that has no prompt.
    """
    groups = at.groups
    decodes = groups.tp.capturable and attention.captures_decodes and samples
    extends = groups.tp.capturable and attention.captures_extends and groups.topology.dp_size == 1
    layer_bytes, all_decodes, all_extends, rows = groups.replica.least(
        [layer_bytes, decodes, extends, at.dispatcher.graph_rows]
    )
    return CaptureSizes(limits, layer_bytes, attention, bool(all_decodes), bool(all_extends), rows)


@contextmanager
def explaining_out_of_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(
            f"out of memory on {device}: the model, --mem-fraction-static or --chunked-prefill-size is too "
            f"large. {'. '.join(str(error).split('. ')[1:3])}"
        ) from None


def choose_dtype(name: str, config: ModelConfig, on_gpu: bool) -> torch.dtype:
    automatic = "float32"
    if on_gpu:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        automatic = "bfloat16" if has_bfloat16 and config.dtype != "float16" else "float16"
    dtype: torch.dtype = getattr(torch, automatic if name == "auto" else name)
    return dtype


def _fit_pool(
    limits: EngineLimits,
    weights: int,
    reserved: int,
    size: int,
    options: EngineOptions,
    at: BuildContext,
    share: float,
) -> EngineLimits:
    """`weights` is the model's bytes, and `size` those of a token in a page."""
    kinds = limits.cache_kinds
    size *= len(kinds)  # a token that every cache group holds, as --max-total-tokens counts them
    device, groups = at.device, at.groups
    overhead = OVERHEAD_BYTES[device.type] + at.dispatcher.graph_bytes + reserved
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info()
        room = min(free, total * share - torch.cuda.memory_reserved() - CUDA_CONTEXT_BYTES) - overhead
    else:
        total = memory_limit()
        room = (total * share - weights - overhead) * 0.5
        if not options.max_total_tokens:
            room = min(room, size * max(CPU_POOL_CONTEXTS * limits.context_length, limits.page_size))
    if options.mem_fraction_static:
        room = total * share * options.mem_fraction_static - weights
    if options.max_total_tokens and options.max_total_tokens < limits.page_size:
        raise ConfigurationError(
            f"no KV page fits: --max-total-tokens {options.max_total_tokens} is less than --page-size "
            f"{limits.page_size}"
        )
    tokens = min(int(room) // size, options.max_total_tokens or 2**31 // len(kinds) - 2 * limits.page_size)
    if (pages := tokens // limits.page_size) < 1 or tokens < 2:
        raise OutOfMemory(
            f"out of memory: no KV page fits beside {weights / GIB:.1f} GiB of weights in "
            f"{total * share / GIB:.1f} GiB on {device}. Give the worker more, or set --mem-fraction-static"
        )
    (pages,) = groups.replica.least([pages])
    tokens = pages * limits.page_size
    log.info("the KV pool holds %d tokens in %.2f GiB", tokens, tokens * size / GIB)
    context = longest_context(kinds, pages * len(kinds), limits.page_size, limits.context_length)
    if context < limits.context_length:
        log.warning("that limits the context to %d of %d tokens", context, limits.context_length)
    return replace(limits, pages=pages * len(kinds), context_length=context)
