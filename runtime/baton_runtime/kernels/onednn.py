"""CPU matmuls on oneDNN, which torch bundles but does not use for float32.

Torch's default, MKL, leaves the wide vector units of AMD processors idle and takes about twice as long.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.reference import Kernels, NormWeights

# oneDNN builds and keeps half a megabyte of code for each shape that it sees. A small matmul does not repay
# that, and the number of tokens is rounded up so that a large one has a few dozen shapes.
SIGNIFICANT_BITS = 3
MIN_WEIGHTS = 1 << 16
# Where oneDNN has no bfloat16, torch multiplies it a token at a time. Converting the weights is then quicker.
MIN_WIDENED_TOKENS = 4
WIDENED_WEIGHTS = 1 << 20  # at a time, so that they stay in the cache


def is_available() -> bool:
    return bool(torch.backends.mkldnn.is_available()) and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class OneDnnKernels(Kernels):
    def __init__(self) -> None:
        self._widens = not torch.ops.mkldnn._is_mkldnn_bf16_supported()

    def linear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: NormWeights | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if self._widens and x.dtype == torch.bfloat16 and len(x) >= MIN_WIDENED_TOKENS:
            return self._widened(x, weight, bias, norm, gated, add_to)
        if x.dtype != torch.float32 or weight.numel() < MIN_WEIGHTS:
            return super().linear(x, weight, bias, norm=norm, gated=gated, add_to=add_to)
        x = self.rms_norm(x, norm) if norm else x
        tokens = len(x)
        if padding := -tokens % (1 << max(0, tokens.bit_length() - SIGNIFICANT_BITS)):
            x = F.pad(x, (0, 0, 0, padding))
        x = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")[:tokens]
        if add_to is not None:
            return add_to.add_(x)
        return self.silu_gate(x) if gated else x

    def _widened(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm: NormWeights | None,
        gated: bool,
        add_to: Tensor | None,
    ) -> Tensor:
        wide = (self.rms_norm(x, norm) if norm else x).float()
        chunks = weight.split(max(1, WIDENED_WEIGHTS // weight.shape[1]))
        out = torch.cat([self.linear(wide, chunk.float()) for chunk in chunks], dim=1)
        if bias is not None:
            out += bias
        if add_to is not None:
            return add_to.add_(out)
        return (self.silu_gate(out) if gated else out).to(x.dtype)
