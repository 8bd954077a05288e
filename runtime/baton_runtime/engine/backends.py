"""Choosing the kernels for a device. Triton, which torch's CUDA builds bring, is imported only for a GPU."""

import logging

import torch

from baton_runtime.kernels import onednn
from baton_runtime.kernels.plain import Kernels
from baton_runtime.layers.attention.interface import (
    AttentionBackend,
    AttentionShape,
    LatentShape,
    SplitAttention,
)
from baton_runtime.layers.attention.plain import TorchAttention
from baton_runtime.layers.attention.plain_latent import TorchLatentAttention
from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Placement
from baton_runtime.options import ConfigurationError
from baton_runtime.scheduler.limits import Limits

log = logging.getLogger(__name__)


def choose_kernels(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return onednn.OneDnnKernels() if onednn.is_available() else Kernels()
    from baton_runtime.kernels.fused import FusedKernels

    return FusedKernels(device)


def choose_attention(name: str, config: ModelConfig, limits: Limits, at: Placement) -> AttentionBackend:
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    shape = AttentionShape(
        *heads, limits.page_size, limits.max_running, limits.chunk_tokens, config.score_scale
    )
    if at.device.type != "cuda":
        if name not in ("auto", "torch"):
            raise ConfigurationError(f"--attention-backend {name} needs a GPU")
        name = "torch"
    if latent := config.latent:
        widths = LatentShape(
            latent.kv_lora_rank, latent.qk_nope_head_dim, config.rotary_dim, latent.v_head_dim
        )
        return TorchLatentAttention(shape, widths)
    return _per_head(name, shape, at)


def _per_head(name: str, shape: AttentionShape, at: Placement) -> AttentionBackend:
    """On a GPU, `auto` takes the faster kernel for each half: FlashInfer's extend and Triton's decode."""
    if name == "torch":
        return TorchAttention(shape)
    from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend

    given = shape, at.dtype, at.device
    if name == "triton":
        return SplitAttention(TritonExtend(*given), TritonDecode(*given))
    try:
        from baton_runtime.layers.attention.flashinfer import FlashInferDecode, FlashInferExtend

        extend = FlashInferExtend(*given)
    except Exception as error:  # it is absent, does not suit the model, or could not compile its kernel
        reason = " ".join(str(error).split())[:300]
        if name == "flashinfer":
            raise ConfigurationError(f"--attention-backend flashinfer cannot be used: {reason}") from None
        log.warning("prompts attend with Triton, which is slower, because FlashInfer failed: %s", reason)
        return _per_head("triton", shape, at)
    return SplitAttention(extend, FlashInferDecode(*given) if name == "flashinfer" else TritonDecode(*given))
