"""The construction of a model runner: its limits, kernels, weights, KV pool and CUDA graphs."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from baton_runtime.kv_cache.spec import FullAttention
from baton_runtime.kv_cache.states import MIN_STATES
from baton_runtime.layers.attention.interface import GroupedAttention
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Linear
from baton_runtime.layers.moe.dispatchers.choice import choose_dispatcher
from baton_runtime.layers.moe.eplb import ExpertBalancer
from baton_runtime.layers.recurrent.interface import RecurrentBackend
from baton_runtime.loader.finiteness import check_weights
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weight_hash import WeightHash
from baton_runtime.loader.weights import build_model
from baton_runtime.lora.layout import AdapterLayout, PackedAdapter
from baton_runtime.lora.peft import LoRAAdapter
from baton_runtime.lora.store import AdapterStore
from baton_runtime.model_runner.backends import (
    build_context,
    build_recurrence,
    checked_attention,
    choose_attention,
)
from baton_runtime.model_runner.cuda_graphs import CaptureSizes, GraphPlan, GraphRecorder
from baton_runtime.model_runner.determinism import gpu_generation, why_nondeterministic
from baton_runtime.model_runner.kernel_checks.adapters import check_adapters
from baton_runtime.model_runner.kernel_checks.comparison import KernelComparison
from baton_runtime.model_runner.kernel_checks.elementwise import check_elementwise
from baton_runtime.model_runner.kernel_checks.layers import MatmulKind, check_layers, find_matmuls
from baton_runtime.model_runner.kernel_checks.recurrent import check_recurrence
from baton_runtime.model_runner.kv_pool import page_token_bytes, state_bytes
from baton_runtime.model_runner.memory import (
    MemoryUse,
    check_weights_fit,
    explaining_out_of_memory,
    fit_pools,
)
from baton_runtime.model_runner.runner import ModelRunner, kv_regions
from baton_runtime.models.interface import Model
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.options import EngineOptions, FaultyKernel
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.protocol.worker_info import TokenizerFiles
from baton_runtime.sampling.grammar import Grammars
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.spec_decode.draft_checkpoint import DraftCheckpoint, check_speculation
from baton_runtime.spec_decode.drafter import SpeculationParts
from baton_runtime.spec_decode.setup import load_speculation
from baton_runtime.spec_decode.tentative_states import tentative_values

log = logging.getLogger(__name__)

MIN_CHUNK_TOKENS = 512
CUDA_GRAPHS = GraphRecorder()


class _LoadedModel(NamedTuple):
    model: Model
    attention: GroupedAttention
    speculation: SpeculationParts | None
    recurrence: RecurrentBackend | None
    adapter_layout: AdapterLayout
    adapters: dict[str, PackedAdapter]  # the given ones, by name


def build_runner(
    config: ModelConfig,
    weights: list[Path],
    options: EngineOptions,
    device: torch.device,
    share: float,
    samples: bool,
    groups: ParallelGroups | None = None,
    *,
    reserved: int = 0,
    adapters: Sequence[LoRAAdapter] = (),
    tokenizer: TokenizerFiles | None = None,
    recorder: GraphRecorder | None = CUDA_GRAPHS,
) -> ModelRunner:
    """All ranks call it, and get the same limits.

    `share` is this rank's of the device's memory, of which the caller will take `reserved` bytes. Grammars
    need the `tokenizer`. Without a `recorder`, no step runs as a graph. The `adapters` go in the runner's
    store, and by default its adapter pool can hold them all.
    """
    groups, on_gpu = groups or ParallelGroups(), device.type == "cuda"
    config = resolve_quantization(config, options, device)
    check_layout(config, groups.topology)
    if draft := check_speculation(config, options, device):
        draft.weight_files()  # fetched before the ranks meet
    limits = _configured_limits(config, options, on_gpu, samples, groups.topology.dp_size)
    dtype = choose_dtype(options.dtype, config, on_gpu)
    deterministic = not why_nondeterministic(config, options, groups.topology, dtype, gpu_generation(device))
    ctx = build_context(
        config, device, dtype, groups, limits.chunk_tokens + limits.max_running, deterministic
    )

    def check_memory(model: Model) -> None:
        regions = kv_regions(model, None)
        use = MemoryUse(share, model.weight_bytes, reserved, page_token_bytes(regions), state_bytes(regions))
        early = replace(
            limits, cache_kinds=model.cache_layout.kinds, states=MIN_STATES * bool(use.state_bytes)
        )
        check_weights_fit(early, use, options, ctx)

    with explaining_out_of_memory(device, weights, groups.topology.ranks):
        # Only this group's timeout is long enough for a rank that is still downloading.
        groups.replica.barrier()
        decodes = limits.max_running if samples else 0
        ctx = replace(ctx, dispatcher=choose_dispatcher(config, options, ctx, decodes))
        stored = TensorFiles(weights)
        loaded = _load(config, stored, draft, adapters, options, limits, ctx, check_memory)
        model, attention, speculation, recurrence, *_ = loaded
        limits = _model_limits(limits, loaded, options.speculative_num_steps if samples else 0)
        if config.fallback:
            from baton_runtime.model_runner.fallback_check import start_fallback

            checked = partial(ModelRunner, model, ctx, attention, samples=True)
            recorder = recorder if start_fallback(model, config, stored, checked, limits, ctx) else None
        groups.replica.barrier()  # nor for one that is still loading
        hashing, balancer = WeightHash(stored, groups.replica), _balancer_for(model, options, groups)
        runner_for = partial(
            ModelRunner,
            model,
            ctx,
            attention,
            samples=samples,
            recurrence=recurrence,
            speculation=speculation,
            balancer=balancer,
        )
        largest, given = _adapter_sizes(loaded, options, groups)
        adapter_fault = None
        if on_gpu:
            adapter_fault = _check_and_profile(
                loaded, partial(runner_for, limits), limits, ctx, bool(largest)
            )
        weight_bytes = model.weight_bytes + (speculation.weight_bytes if speculation else 0)
        regions = kv_regions(model, speculation)
        if recurrence:  # the largest step's memory, which has been measured, is needed beside these
            layers = max((region.shape[0] for region in regions if region.is_state), default=0)
            reserved += layers * tentative_values(recurrence.shape, limits) * dtype.itemsize
        use = MemoryUse(share, weight_bytes, reserved, page_token_bytes(regions), state_bytes(regions))
        use = use._replace(largest_adapter_bytes=0 if adapter_fault else largest, given_adapter_bytes=given)
        limits = fit_pools(limits, use, options, ctx)
        store = AdapterStore(loaded.adapter_layout, limits.adapter_bytes, adapter_fault)
        for name, packed in loaded.adapters.items():
            store.keep(name, packed)
        weight_hash = hashing.result()
        stored.close()
        grammars = Grammars(tokenizer, limits) if tokenizer and samples and groups.is_output_rank else None
        graphs = _plan_graphs(recorder, loaded, limits, samples, ctx)
        return runner_for(
            limits, adapter_store=store, grammars=grammars, graphs=graphs, weight_hash=weight_hash
        )


def choose_dtype(name: str, config: ModelConfig, on_gpu: bool) -> torch.dtype:
    automatic = "float32"
    if on_gpu:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        automatic = "bfloat16" if has_bfloat16 and config.dtype != "float16" else "float16"
    dtype: torch.dtype = getattr(torch, automatic if name == "auto" else name)
    return dtype


def _configured_limits(
    config: ModelConfig,
    options: EngineOptions,
    on_gpu: bool,
    samples: bool,
    dp_size: int,
) -> EngineLimits:
    """What the options and config.json decide. There are no pages yet."""
    # A prefill worker's chunks are smaller, so that one travels while the next is computed. DP ranks divide
    # a chunk, since an MLP takes the tokens of all of them at once.
    chunk_tokens = max(MIN_CHUNK_TOKENS, (512 if not on_gpu else 8192 if samples else 4096) // dp_size)
    return EngineLimits(
        vocab_size=config.vocab_size,
        context_length=config.context_length,
        pages=0,
        page_size=options.page_size,
        max_running=options.max_running_requests or (256 if on_gpu else 64),
        max_queued=options.max_queued_requests,
        rope_switch=config.rope_switch,
        chunk_tokens=options.chunked_prefill_size or chunk_tokens,
        images=config.vision.rules if config.vision else None,
    )


def _model_limits(limits: EngineLimits, loaded: _LoadedModel, drafts: int) -> EngineLimits:
    """`limits` with what the model and the drafter decide."""
    model, speculation = loaded.model, loaded.speculation
    kinds = model.cache_layout.kinds
    if speculation and speculation.regions:  # a drafter's KV is in the first group's pages, and is all needed
        kinds = (FullAttention(), *kinds[1:])
    return replace(
        limits,
        generates=model.generates,
        cache_kinds=kinds,
        states=MIN_STATES if loaded.recurrence else 0,
        drafts=drafts if speculation else 0,
        drafter_can_skip=bool(speculation and speculation.attention),
    )


def _load(
    config: ModelConfig,
    stored: TensorFiles,
    draft: DraftCheckpoint | None,
    adapters: Sequence[LoRAAdapter],
    options: EngineOptions,
    limits: EngineLimits,
    ctx: BuildContext,
    check_memory: Callable[[Model], None],
) -> _LoadedModel:
    """The model's weights take longest, so a wrong drafter or adapter is refused before they are read."""
    on_gpu, backend = ctx.device.type == "cuda", options.attention_backend
    if on_gpu:
        log.info("preparing kernels; the first start on a machine compiles them, which takes minutes")
    attention = choose_attention(backend, config, limits, ctx)
    model, loader = build_model(config, ctx, stored)
    check_memory(model)
    adapter_layout = AdapterLayout(model)
    packed = {adapter.name: adapter_layout.pack(adapter) for adapter in adapters}
    algorithm, fused = options.speculative_algorithm, attention.name != "torch"
    recurrence = build_recurrence(config, limits, ctx, fused)
    speculation = load_speculation(algorithm, draft, config, model, loader, limits, ctx, fused)
    log.info("loading the weights onto %s as %s, for %s attention", ctx.device, ctx.dtype, attention.name)
    with ThreadPoolExecutor(1) as thread:
        filled = thread.submit(loader.fill, model)
        if on_gpu:
            attention = checked_attention(attention, backend, config, limits, ctx)
            check_elementwise(KernelComparison(ctx), config)
        filled.result()
    check_weights(model)
    return _LoadedModel(model, attention, speculation, recurrence, adapter_layout, packed)


def _adapter_sizes(loaded: _LoadedModel, options: EngineOptions, groups: ParallelGroups) -> tuple[int, int]:
    """The bytes of the largest possible adapter, and of all given ones, each on its fullest rank."""
    own = [
        0 if options.lora_pool_gib == 0 else loaded.adapter_layout.largest_bytes,
        *(each.values.nbytes for each in loaded.adapters.values()),
    ]
    largest, *given = groups.replica.all_min([-size for size in own])
    return -largest, -sum(given)


def _balancer_for(model: Model, options: EngineOptions, groups: ParallelGroups) -> ExpertBalancer | None:
    if not model.moe_layers or groups.topology.ep_size == 1:
        return None
    experts = [layer.experts for layer in model.moe_layers]
    return ExpertBalancer(experts, groups, options.eplb_rebalance_num_iterations)


def _check_and_profile(
    loaded: _LoadedModel,
    runner_without_pages: Callable[..., ModelRunner],
    limits: EngineLimits,
    ctx: BuildContext,
    takes_adapters: bool,
) -> FaultyKernel | None:
    """Compare the GPU kernels with the torch reference, and then take the memory of the largest step.

    Returns the fault of the LoRA kernels, if they have one. Any other is raised.
    """
    model, comparison = loaded.model, KernelComparison(ctx)
    matmuls = find_matmuls(model, runner_without_pages().warm_up_one_token)
    check_layers(comparison, model, matmuls, limits.chunk_tokens)
    max_tokens = limits.chunk_tokens + limits.max_running
    adapter_fault = _adapter_fault(comparison, matmuls, max_tokens) if takes_adapters else None
    if loaded.recurrence:
        check_recurrence(
            comparison,
            loaded.recurrence,
            lambda backend: runner_without_pages(recurrence=backend).warm_up_one_token(),
            limits,
        )
    torch.cuda.empty_cache()  # of what unpacking and the references took, which the KV pool can use
    if model.moe_layers:
        model.moe_layers[0].warm_up(max_tokens)
    # Only this group's timeout is long enough for a rank that is still compiling.
    ctx.groups.replica.barrier()
    runner = runner_without_pages()
    runner.warm_up()
    if takes_adapters and not adapter_fault:
        runner.warm_up_adapters()
    return adapter_fault


def _adapter_fault(
    comparison: KernelComparison, matmuls: dict[MatmulKind, Linear], max_tokens: int
) -> FaultyKernel | None:
    """A fault in the LoRA kernels of any rank fails every adapter, and leaves the base model serving."""
    fault = None
    try:
        check_adapters(comparison, matmuls, max_tokens)
    except FaultyKernel as error:
        log.warning("no adapter will load: %s", fault := FaultyKernel(str(error)))
    (all_sound,) = comparison.ctx.groups.replica.all_min([not fault])
    return (
        None if all_sound else fault or FaultyKernel("faulty kernel: another rank's LoRA kernels are wrong")
    )


def _plan_graphs(
    recorder: GraphRecorder | None,
    loaded: _LoadedModel,
    limits: EngineLimits,
    samples: bool,
    ctx: BuildContext,
) -> GraphPlan | None:
    """The same on all ranks, though their weights differ and one may have had to do without FlashInfer.

    DP ranks replay a graph all or none, and one with prompts cannot stand in for a DP rank that has none.
    """
    if not (recorder and recorder.supports(ctx.device)):
        return None
    (model, attention, speculation, *_), groups = loaded, ctx.groups
    backends = [attention, speculation.attention] if speculation and speculation.attention else [attention]
    capturable = recorder.captures_collectives(groups.tp)
    decodes = capturable and samples and all(backend.captures_decodes for backend in backends)
    extends = capturable and groups.topology.dp_size == 1 and all(each.captures_extends for each in backends)
    layer_bytes, all_decode, all_extend, max_tokens = groups.replica.all_min(
        [model.active_layer_bytes, decodes, extends, ctx.dispatcher.graph_rows]
    )
    sizes = CaptureSizes(limits, layer_bytes, attention, bool(all_decode), bool(all_extend), max_tokens)
    return GraphPlan(recorder, sizes)
