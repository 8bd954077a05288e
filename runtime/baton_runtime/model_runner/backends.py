"""Choosing the kernels for a device. Triton, which torch's CUDA builds bring, is imported only for a GPU."""

import logging
from dataclasses import replace
from functools import cache

import torch
from msgspec import structs

from baton_runtime.kernels import onednn
from baton_runtime.kernels.moe.reference import ExpertKernels
from baton_runtime.kernels.moe.tiles import ExpertShape, MoETiles, fallback
from baton_runtime.kernels.reference import Kernels
from baton_runtime.kernels.tuning_tables import read_table
from baton_runtime.kv_cache.spec import ChunkedAttention, FullAttention
from baton_runtime.layers.attention.interface import (
    AttentionBackend,
    AttentionShape,
    GroupedAttention,
    MLAShape,
    SplitAttention,
)
from baton_runtime.layers.attention.reference import TorchAttention
from baton_runtime.layers.attention.reference_mla import TorchMLA
from baton_runtime.layers.blocks import kv_heads_of
from baton_runtime.layers.config import ModelConfig, MoEConfig
from baton_runtime.layers.linear import BuildContext
from baton_runtime.layers.moe.dispatchers.interface import LocalDispatcher
from baton_runtime.model_runner.kernel_checks.attention import check_attention
from baton_runtime.model_runner.kernel_checks.comparison import Comparison
from baton_runtime.models.decoder import cache_layout_of
from baton_runtime.options import ConfigurationError, FaultyKernel
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.topology import Topology

log = logging.getLogger(__name__)


def place(
    config: ModelConfig, device: torch.device, dtype: torch.dtype, groups: ParallelGroups
) -> BuildContext:
    if device.type == "cuda":
        sliced, card = with_sliced_experts(config, groups.topology), torch.cuda.get_device_name(device)
        return replace(fused_placement(sliced, device, dtype, card), groups=groups)
    kernels = onednn.OneDnnKernels() if onednn.is_available() else Kernels()
    return BuildContext(device, dtype, kernels, ExpertKernels(kernels), LocalDispatcher(), groups)


def with_sliced_experts(config: ModelConfig, topology: Topology) -> ModelConfig:
    """What tiles are chosen for: a rank's slice of each expert."""
    if not (moe := config.moe):
        return config
    sliced = structs.replace(moe, width=moe.width // topology.expert_slices)
    return structs.replace(config, moe=sliced)


def fused_placement(config: ModelConfig, device: torch.device, dtype: torch.dtype, card: str) -> BuildContext:
    from baton_runtime.kernels.fused import FusedKernels
    from baton_runtime.kernels.launching import shared_bytes
    from baton_runtime.kernels.moe.fused import FusedExpertKernels

    kernels, experts = FusedKernels(device), FusedExpertKernels
    if config.quantization:
        from baton_runtime.kernels.quantized.fused import FusedQuantizedExperts, FusedQuantizedKernels

        kernels, experts = FusedQuantizedKernels(device), FusedQuantizedExperts
    if not config.moe:
        return BuildContext(device, dtype, kernels, ExpertKernels(kernels), LocalDispatcher())
    shape, room = expert_shape(config, config.moe), shared_bytes(device)
    table = read_table(card, str(dtype).removeprefix("torch."), shape)
    measured = {row.tokens: row for row in table.rows} if table else {}

    @cache
    def setting(tokens: int) -> MoETiles:
        if row := measured.get(tokens):
            if max(tile.shared_bytes(dtype.itemsize) for tile in (row.up, row.down)) <= room:
                return row
            log.warning(
                "ignoring the tuning table's row for %d tokens: it needs too much shared memory", tokens
            )
        return fallback(shape, tokens, dtype.itemsize, room)

    return BuildContext(device, dtype, kernels, experts(kernels, device, setting), LocalDispatcher())


def expert_shape(config: ModelConfig, moe: MoEConfig) -> ExpertShape:
    rule = moe.rule
    return ExpertShape(rule.experts, rule.top_k, config.hidden_size, moe.width, moe.shared_width)


def choose_attention(
    name: str, config: ModelConfig, limits: EngineLimits, at: BuildContext
) -> GroupedAttention:
    if at.device.type != "cuda" and name not in ("auto", "torch"):
        raise ConfigurationError(f"--attention-backend {name} needs a GPU")
    return build_attention(name if at.device.type == "cuda" else "torch", config, limits, at)


def checked_attention(
    backend: GroupedAttention, name: str, config: ModelConfig, limits: EngineLimits, at: BuildContext
) -> GroupedAttention:
    """The backend that was chosen by `name` if it agrees with torch, or else the next best."""
    reference, shapes = build_attention("torch", config, limits, at), attention_shapes(config, limits, at)
    try:
        check_attention(Comparison(at), backend, reference, shapes, limits, config.fp8_kv)
    except FaultyKernel as error:
        if name != "auto" or "flashinfer" not in backend.name:
            raise FaultyKernel(f"{error}. Try another --attention-backend") from None
        log.warning("prompts attend with Triton, which is slower, because of a %s", error)
        return checked_attention(build_attention("triton", config, limits, at), "triton", config, limits, at)
    return backend


def build_attention(
    name: str, config: ModelConfig, limits: EngineLimits, at: BuildContext
) -> GroupedAttention:
    if config.fp8_kv and name != "torch":
        if name == "flashinfer":
            raise ConfigurationError(
                "--attention-backend flashinfer cannot be used with --kv-cache-dtype fp8_e4m3; use triton"
            )
        name = "triton"
    shape, latent = attention_shapes(config, limits, at)
    if latent:
        return GroupedAttention([_latent(name, shape, latent, at)])
    return GroupedAttention([_per_head(name, each, at) for each in group_shapes(shape, config, at)])


def group_shapes(shape: AttentionShape, config: ModelConfig, at: BuildContext) -> list[AttentionShape]:
    """`shape` with each cache group's window. A window that holds the whole context is none."""
    return [
        shape
        if isinstance(kind, FullAttention) or kind.size >= config.context_length
        else replace(shape, window=kind.size, chunked=isinstance(kind, ChunkedAttention))
        for kind in cache_layout_of(config, at).kinds
    ]


def attention_shapes(
    config: ModelConfig, limits: EngineLimits, at: BuildContext
) -> tuple[AttentionShape, MLAShape | None]:
    """Of a layer without a window."""
    attn_tp = at.groups.attn_tp
    heads = attn_tp.cut(config.num_attention_heads).size, kv_heads_of(config, attn_tp).size, config.head_dim
    shape = AttentionShape(
        *heads,
        limits.page_size,
        limits.max_running,
        limits.chunk_tokens,
        config.score_scale,
        cap=config.score_cap,
    )
    if not (latent := config.mla):
        return shape, None
    return shape, MLAShape(latent.kv_lora_rank, latent.qk_nope_head_dim, config.rotary_dim, latent.v_head_dim)


def _per_head(name: str, shape: AttentionShape, at: BuildContext) -> AttentionBackend:
    """`auto` takes the faster kernel for each half: FlashInfer's extend and Triton's decode."""
    if name == "torch":
        return TorchAttention(shape)
    from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend

    given = shape, at.dtype, at.device
    if name == "flashinfer" and (shape.window or shape.cap):
        log.warning("layers with a window or a cap on their scores attend with Triton, not FlashInfer")
    if name == "triton" or shape.window or shape.cap:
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
        return _per_head("triton", shape, at)
    return SplitAttention(extend, FlashInferDecode(*given) if name == "flashinfer" else TritonDecode(*given))


def _latent(name: str, shape: AttentionShape, widths: MLAShape, at: BuildContext) -> AttentionBackend:
    """`auto` is Triton, with which steps that have prompts can be graphs too."""
    if name == "torch":
        return TorchMLA(shape, widths)
    from baton_runtime.layers.attention.triton_mla import TritonAbsorbed, TritonMLA

    given = shape, widths, at.dtype, at.device
    if name != "flashinfer":
        return TritonMLA(*given, TritonAbsorbed(*given))
    try:
        from baton_runtime.layers.attention.flashinfer_mla import FlashInferAbsorbed

        return TritonMLA(*given, FlashInferAbsorbed(*given))
    except Exception as error:
        raise ConfigurationError(f"--attention-backend flashinfer cannot be used: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
