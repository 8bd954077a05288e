"""Choosing the kernels for a device. Triton, which torch's CUDA builds bring, is imported only for a GPU."""

import logging
from importlib.util import find_spec

import torch

from baton_runtime.kernels import onednn
from baton_runtime.kernels.plain import Kernels
from baton_runtime.layers.attention.interface import AttentionBackend, AttentionShape, SplitAttention
from baton_runtime.layers.attention.plain import TorchAttention
from baton_runtime.layers.linear import Placement
from baton_runtime.options import ConfigurationError

log = logging.getLogger(__name__)


def choose_kernels(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return onednn.OneDnnKernels() if onednn.is_available() else Kernels()
    from baton_runtime.kernels.fused import FusedKernels

    return FusedKernels(device)


def choose_attention(name: str, shape: AttentionShape, at: Placement) -> AttentionBackend:
    """On a GPU, `auto` takes the faster kernel for each half: FlashInfer's extend and Triton's decode."""
    if name == "torch" or (name == "auto" and at.device.type != "cuda"):
        return TorchAttention(shape)
    if at.device.type != "cuda":
        raise ConfigurationError(f"--attention-backend {name} needs a GPU")
    from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend

    given = shape, at.dtype, at.device
    if name != "triton":
        if not (obstacle := _flashinfer_obstacle(shape, at.dtype)):
            from baton_runtime.layers.attention.flashinfer import FlashInferDecode, FlashInferExtend

            decode = FlashInferDecode(*given) if name == "flashinfer" else TritonDecode(*given)
            return SplitAttention(FlashInferExtend(*given), decode)
        if name == "flashinfer":
            raise ConfigurationError(f"--attention-backend flashinfer {obstacle}")
        log.info("FlashInfer %s", obstacle)
    return SplitAttention(TritonExtend(*given), TritonDecode(*given))


def _flashinfer_obstacle(shape: AttentionShape, dtype: torch.dtype) -> str | None:
    if dtype == torch.float32:
        return "does not support float32"
    if shape.width not in (64, 128, 256):
        return f"does not support heads of size {shape.width}"
    if not find_spec("flashinfer"):
        return "is not installed; it comes with the `cuda` extra of baton-serving"
    return None
