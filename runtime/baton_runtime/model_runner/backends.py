"""The choice of kernels for a device, and of an attention backend for each cache group.

Triton, which torch's CUDA builds bring, is imported only for a GPU.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from baton_runtime.kernels import onednn
from baton_runtime.kernels.moe.reference import ExpertKernels
from baton_runtime.kernels.moe.tiles import ExpertShape, MoETiles, fallback
from baton_runtime.kernels.recurrent.operands import RecurrentShape
from baton_runtime.kernels.reference import Kernels
from baton_runtime.kernels.tuning_tables import read_table
from baton_runtime.layers.attention.interface import (
    AttentionBackend,
    AttentionLimits,
    AttentionShape,
    GroupedAttention,
    MLAShape,
    SplitAttention,
)
from baton_runtime.layers.attention.reference import TorchAttention
from baton_runtime.layers.attention.reference_mla import TorchMLA
from baton_runtime.layers.attention.verify import PlanVerify, plan_reference
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.moe.dispatchers.interface import LocalDispatcher
from baton_runtime.layers.recurrent.interface import RecurrentBackend
from baton_runtime.layers.recurrent.reference import TorchRecurrence
from baton_runtime.model_runner.kernel_checks.attention import check_attention
from baton_runtime.model_runner.kernel_checks.comparison import KernelComparison
from baton_runtime.options import ConfigurationError, FaultyKernel, UnsupportedModel
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.scheduler.limits import EngineLimits

log = logging.getLogger(__name__)


def build_context(
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    groups: ParallelGroups,
    max_step_tokens: int = 0,
    deterministic: bool = False,
) -> BuildContext:
    if device.type == "cuda":
        card = torch.cuda.get_device_name(device)
        return fused_context(config, device, dtype, card, groups, max_step_tokens, deterministic)
    kernels = onednn.OneDnnKernels() if onednn.is_available() else Kernels()
    return BuildContext(
        device, dtype, kernels, ExpertKernels(kernels), LocalDispatcher(), groups, max_step_tokens
    )


def fused_context(
    config: ModelConfig,
    device: torch.device,
    dtype: torch.dtype,
    card: str,
    groups: ParallelGroups | None = None,
    max_step_tokens: int = 0,
    deterministic: bool = False,
) -> BuildContext:
    """With the Triton kernels, and the MoE tiles that are tuned for `card`."""
    from baton_runtime.kernels.fused import FusedKernels
    from baton_runtime.kernels.launching import shared_bytes
    from baton_runtime.kernels.moe.fused import FusedExpertKernels

    groups, kernels, fused_experts = (
        groups or ParallelGroups(),
        FusedKernels(device, deterministic),
        FusedExpertKernels,
    )
    if config.quantization:
        from baton_runtime.kernels.quantized.fused import FusedQuantizedExperts, FusedQuantizedKernels

        kernels, fused_experts = FusedQuantizedKernels(device, deterministic), FusedQuantizedExperts
    experts = ExpertKernels(kernels)
    if moe := config.moe:
        shape = moe.sliced(groups.topology).expert_shape(config.hidden_size)
        experts = fused_experts(kernels, device, _tile_chooser(shape, dtype, card, shared_bytes(device)))
    if deterministic:
        groups = groups.in_fixed_order()
    return BuildContext(
        device, dtype, kernels, experts, LocalDispatcher(), groups, max_step_tokens, deterministic
    )


def _tile_chooser(
    shape: ExpertShape, dtype: torch.dtype, card: str, shared_bytes: int
) -> Callable[[int], MoETiles]:
    table = read_table(card, str(dtype).removeprefix("torch."), shape)
    measured = {row.tokens: row for row in table.rows} if table else {}

    @cache
    def tiles_for(tokens: int) -> MoETiles:
        if row := measured.get(tokens):
            if max(tile.shared_bytes(dtype.itemsize) for tile in (row.up, row.down)) <= shared_bytes:
                return row
            log.warning(
                "ignoring the tuning table's row for %d tokens: it needs too much shared memory", tokens
            )
        return fallback(shape, tokens, dtype.itemsize, shared_bytes)

    return tiles_for


def choose_attention(
    name: str, config: ModelConfig, limits: EngineLimits, ctx: BuildContext
) -> GroupedAttention:
    if ctx.device.type != "cuda" and name not in ("auto", "torch"):
        raise ConfigurationError(f"--attention-backend {name} needs a GPU")
    return build_attention(name if ctx.device.type == "cuda" else "torch", config, limits, ctx)


def checked_attention(
    backend: GroupedAttention, name: str, config: ModelConfig, limits: EngineLimits, ctx: BuildContext
) -> GroupedAttention:
    """The backend that was chosen by `name` if it agrees with torch, or else the next best."""
    reference, shapes = build_attention("torch", config, limits, ctx), _group_shapes(config, limits, ctx)
    try:
        check_attention(KernelComparison(ctx), backend, reference, shapes, limits, config.fp8_kv)
    except FaultyKernel as error:
        if name != "auto" or "flashinfer" not in backend.name:
            raise FaultyKernel(f"{error}. Try another --attention-backend") from None
        log.warning("prompts attend with Triton, which is slower, because of a %s", error)
        return checked_attention(
            build_attention("triton", config, limits, ctx), "triton", config, limits, ctx
        )
    return backend


def build_attention(
    name: str, config: ModelConfig, limits: EngineLimits, ctx: BuildContext
) -> GroupedAttention:
    if config.fp8_kv and name != "torch":
        if name == "flashinfer":
            raise ConfigurationError(
                "--attention-backend flashinfer cannot be used with --kv-cache-dtype fp8_e4m3; use triton"
            )
        name = "triton"
    shapes = _group_shapes(config, limits, ctx)
    return GroupedAttention(
        [_mla(name, shape, shape.mla, ctx) if shape.mla else _per_head(name, shape, ctx) for shape in shapes]
    )


def verify_attention(
    config: ModelConfig, limits: EngineLimits, ctx: BuildContext, fused: bool
) -> list[PlanVerify]:
    """For each cache group, the attention of the steps that propose or verify draft tokens."""
    shapes = _group_shapes(config, limits, ctx)
    if not fused:
        return [partial(plan_reference, shape, shape.mla) for shape in shapes]
    from baton_runtime.layers.attention.triton_verify import TritonVerify

    return [TritonVerify(shape, ctx.dtype, ctx.device) for shape in shapes]


def build_recurrence(
    config: ModelConfig, limits: EngineLimits, ctx: BuildContext, fused: bool
) -> RecurrentBackend | None:
    """None for a model without recurrent layers."""
    shapes = {shape for shape in _layer_shapes(config, limits, ctx) if isinstance(shape, RecurrentShape)}
    if len(shapes) > 1:
        raise UnsupportedModel("unsupported model: its recurrent layers differ in their shape")
    if not shapes or not fused:
        return TorchRecurrence(*shapes) if shapes else None
    from baton_runtime.layers.recurrent.triton import TritonRecurrence

    tokens = limits.chunk_tokens + limits.max_running
    return TritonRecurrence(shapes.pop(), limits.max_running, tokens, ctx.dtype, ctx.device)


def _layer_shapes(
    config: ModelConfig, limits: EngineLimits, ctx: BuildContext
) -> list[AttentionShape | RecurrentShape]:
    sizes = AttentionLimits(limits.page_size, limits.max_running, limits.chunk_tokens, config.context_length)
    return [mixer.attention_shape(ctx.groups.attn_tp, sizes) for mixer in config.mixers]


def _group_shapes(config: ModelConfig, limits: EngineLimits, ctx: BuildContext) -> list[AttentionShape]:
    """The attention layers of a cache group share one backend, so they must agree on its shape."""
    shapes: dict[int, AttentionShape] = {}
    layers = zip(_layer_shapes(config, limits, ctx), config.cache_layout(ctx).layers, strict=True)
    for shape, (group, _) in layers:
        if isinstance(shape, AttentionShape) and shapes.setdefault(group, shape) != shape:
            raise UnsupportedModel(
                "unsupported model: layers with the same KV cache differ in their heads, scale, cap or sinks"
            )
    return [
        replace(shapes[group], fp8_kv=config.fp8_kv, deterministic=ctx.deterministic)
        for group in range(len(shapes))
    ]


def _per_head(name: str, shape: AttentionShape, ctx: BuildContext) -> AttentionBackend:
    """`auto` is Triton. Where the kernel for Hopper does not apply, FlashInfer is faster for prompts."""
    if name == "torch":
        return TorchAttention(shape)
    from baton_runtime.layers.attention.hopper import suits_hopper
    from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend

    given, is_plain = (shape, ctx.dtype, ctx.device), not (shape.window or shape.cap or shape.sinks)
    if name == "flashinfer" and not is_plain:
        log.warning("layers with a window, sinks or a cap on their scores attend with Triton, not FlashInfer")
    is_own = name == "triton" or (name == "auto" and (ctx.deterministic or suits_hopper(*given)))
    if is_own or not is_plain:
        return SplitAttention(TritonExtend(*given), TritonDecode(*given))
    try:
        from baton_runtime.layers.attention.flashinfer import FlashInferDecode, FlashInferExtend

        extend = FlashInferExtend(*given)
    except Exception as error:  # it is absent, does not suit the model, or could not compile its kernel
        if name == "flashinfer":
            raise ConfigurationError(
                f"--attention-backend flashinfer cannot be used: {_brief(error)}"
            ) from None
        log.warning(
            "prompts attend with Triton, which is slower, because FlashInfer failed: %s", _brief(error)
        )
        return _per_head("triton", shape, ctx)
    return SplitAttention(extend, FlashInferDecode(*given) if name == "flashinfer" else TritonDecode(*given))


def _mla(name: str, shape: AttentionShape, widths: MLAShape, ctx: BuildContext) -> AttentionBackend:
    """`auto` is Triton, with which steps that have prompts can be graphs too."""
    if name == "torch":
        return TorchMLA(shape, widths)
    from baton_runtime.layers.attention.triton_mla import AbsorbedMLA, TritonAbsorbed, TritonMLA

    given = shape, widths, ctx.dtype, ctx.device
    if ctx.deterministic:
        return AbsorbedMLA(*given)
    if name != "flashinfer":
        return TritonMLA(*given, TritonAbsorbed(shape, ctx.dtype, ctx.device))
    try:
        from baton_runtime.layers.attention.flashinfer_mla import FlashInferAbsorbed

        return TritonMLA(*given, FlashInferAbsorbed(shape, ctx.dtype, ctx.device))
    except Exception as error:
        raise ConfigurationError(f"--attention-backend flashinfer cannot be used: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
