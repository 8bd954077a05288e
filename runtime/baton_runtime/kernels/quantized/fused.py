"""Quantized linear layers and experts on a GPU, and the choice of a kernel for each matmul."""

from collections.abc import Callable, Hashable

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.fused import FusedKernels
from baton_runtime.kernels.launching import processors, shared_bytes
from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.kernels.moe.reference import AddExpertOutputs, ExpertWeights, Routing
from baton_runtime.kernels.moe.tiles import MoETiles, Tile, power_of_two
from baton_runtime.kernels.quantized import matmul
from baton_runtime.kernels.quantized import matvec as quantized_matvec
from baton_runtime.kernels.quantized.block_matmul import block_matmul
from baton_runtime.kernels.quantized.matrix import LARGEST, STORAGE, QuantizedMatrix, QuantScheme
from baton_runtime.kernels.quantized.tiles import (
    SIZES,
    expert_tile,
    in_blocks,
    matmul_tile,
    matvec_tile,
    splits_for,
)
from baton_runtime.kernels.reference import Kernels, NormWeights

# From these many tokens torch multiplies: FP8 with a scale for each row, and a 16-bit copy of 4-bit weights.
SCALED_MM_TOKENS, EXPANDING_TOKENS = 129, 513


class FusedQuantizedKernels(FusedKernels):
    """If `deterministic`, every matmul is one pass of `matmul.matmul`, whose tiles all give the same bits.

    Each other way is faster at some size, and rounds or adds differently.
    """

    def __init__(self, device: torch.device, deterministic: bool = False) -> None:
        super().__init__(device, deterministic)
        self._shared_bytes, self._processors = shared_bytes(device), processors(device)
        self._compiled: set[Hashable] = set()

    def quantized_linear(
        self,
        x: Tensor,
        weight: QuantizedMatrix,
        bias: Tensor | None = None,
        *,
        norm: NormWeights | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """The first matmul of a kind, in a worker's warm-up, compiles that kind for every size."""
        kind = weight.values.shape, weight.scheme, bias is None, norm is None, gated, add_to is None
        if x.is_cuda and kind not in self._compiled:
            self._compiled.add(kind)
            for size in SIZES:
                residual = None if add_to is None else x.new_zeros(size, len(weight))
                self._linear(x.new_zeros(size, x.shape[1]), weight, bias, norm, gated, residual)
        return self._linear(x, weight, bias, norm, gated, add_to)

    def _linear(
        self,
        x: Tensor,
        weight: QuantizedMatrix,
        bias: Tensor | None,
        norm: NormWeights | None,
        gated: bool,
        add_to: Tensor | None,
    ) -> Tensor:
        tokens, (height, inputs), scheme = len(x), weight.shape, weight.scheme
        size = min(max(16, power_of_two(tokens)), SIZES[-1])
        tile, add = matmul_tile(size, scheme, x.itemsize, self._shared_bytes), add_to is not None
        if self.deterministic:
            # The norm is apart from the rounding, as it is in a step that has an adapter.
            x = self.rms_norm(x, norm) if norm else x
            return self.matmul(x, weight, _output(x, height, gated, add_to), tile, bias, None, gated, add)
        if scheme.weights == "int4" and not scheme.activations and tokens >= EXPANDING_TOKENS:
            # By torch, since the fused matmul reads its weights before the previous kernel has ended.
            return Kernels.linear(
                self, x, self._expand(weight, x.dtype), bias, norm=norm, gated=gated, add_to=add_to
            )
        by_rows = scheme == QuantScheme("fp8", "fp8") and height % 16 == inputs % 16 == 0
        if by_rows and tokens >= SCALED_MM_TOKENS and x.is_cuda and x.dtype == torch.bfloat16:
            rounded, scales = self.round(x, scheme, norm)
            y = torch._scaled_mm(
                rounded,
                weight.values.T,
                scales,
                weight.scales.view(1, -1),
                bias,
                out_dtype=x.dtype,
                use_fast_accum=True,
            )
            return self.silu_gate(y) if gated else y if add_to is None else add_to.add_(y)
        out = _output(x, height, gated, add_to)
        if tokens == 1:
            return self.matvec(x, weight, out, bias, norm, gated, add)
        splits = 1 if gated else splits_for(size, height, inputs, tile, self._processors)
        if splits == 1:
            return self.matmul(x, weight, out, tile, bias, norm, gated, add)
        parts, block = x.new_empty(splits, tokens, height, dtype=torch.float32), 512
        self.matmul(x, weight, parts, tile, bias, norm)
        matmul.add_splits[(tokens, triton.cdiv(height, block))](
            parts, out, tokens, height, splits, add, block, **self._launch
        )
        return out

    def round(self, x: Tensor, scheme: QuantScheme, norm: NormWeights | None) -> tuple[Tensor, Tensor]:
        """Its torch reference is `quantize`."""
        assert scheme.activations
        tokens, width = x.shape
        out = torch.empty_like(x, dtype=STORAGE[scheme.activations])
        scales = x.new_empty(tokens, scheme.groups(width), dtype=torch.float32)
        block = max(scheme.group, power_of_two(width))
        matmul.round_tokens[(tokens,)](
            x, norm.weight if norm else None, out, scales, norm.eps if norm else 0.0,
            LARGEST[scheme.activations], width, scheme.group or block, block,
            num_warps=min(16, max(1, block // 512)), **self._launch,
        )  # fmt: skip
        return out, scales

    def matvec(
        self,
        x: Tensor,
        weight: QuantizedMatrix,
        out: Tensor,
        bias: Tensor | None = None,
        norm: NormWeights | None = None,
        gated: bool = False,
        add: bool = False,
        experts: Tensor | None = None,
    ) -> Tensor:
        (height, inputs), scheme = weight.shape[-2:], weight.scheme
        rows, columns, warps = matvec_tile(height, inputs, scheme)
        quantized_matvec.matvec[(triton.cdiv(height, rows), len(out))](
            x, weight.values, weight.scales, bias, norm.weight if norm else None, experts, out,
            norm.eps if norm else 0.0, len(out) // len(x), height, inputs, scheme.rows, scheme.group,
            rows, columns, gated, add, num_warps=warps, **self._launch,
        )  # fmt: skip
        return out

    def matmul(
        self,
        x: Tensor,
        weight: QuantizedMatrix,
        out: Tensor,
        tile: Tile,
        bias: Tensor | None = None,
        norm: NormWeights | None = None,
        gated: bool = False,
        add: bool = False,
        groups: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """out: [rows, outputs], or [splits, rows, outputs]. `groups` are the experts' members and counts."""
        (height, inputs), scheme, rows, scales = weight.shape[-2:], weight.scheme, out.shape[-2], None
        if scheme.activations:
            x, scales = self.round(x, scheme, norm)
        elif norm:
            x = self.rms_norm(x, norm)
        count, tokens = groups[0].shape if groups else (1, rows)
        # Each expert's last tile may be ragged.
        tiles = (rows + min(count, rows) * (tile.tokens - 1)) // tile.tokens
        splits = len(out) if out.dim() == 3 else 1
        by_blocks = not self.deterministic and in_blocks(weight, tile, gated)
        scales_first = self.deterministic or tile.tokens >= 64
        kernel, more = (block_matmul, ()) if by_blocks else (matmul.matmul, (scheme.group > 0, scales_first))
        # Left to itself, the compiler might fuse a product with a sum in one tile size, and not in another.
        kernel[(tiles * triton.cdiv(height, tile.outputs), splits)](
            x, scales, weight.values, weight.scales, bias, *groups or (None, None), out, tokens, count,
            rows // len(x), height, inputs, scheme.rows, gated, add, splits, power_of_two(count), tile.tokens,
            tile.outputs, tile.inputs, tile.stages, *more,
            num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=not self.deterministic,
            **self._launch,
        )  # fmt: skip
        return out

    def _expand(self, weight: QuantizedMatrix, dtype: torch.dtype) -> Tensor:
        out, groups = weight.scales.new_empty(weight.shape, dtype=dtype), weight.scales.numel()
        group, block = weight.scheme.group, 32
        matmul.expand[(triton.cdiv(groups, block),)](weight.values, weight.scales, out, groups, group, block)
        return out


def _output(x: Tensor, height: int, gated: bool, add_to: Tensor | None) -> Tensor:
    return x.new_empty(len(x), height // 2 if gated else height) if add_to is None else add_to


class FusedQuantizedExperts(FusedExpertKernels):
    """A tuning table's tiles are for 16-bit weights. Only its choice to overlap applies here."""

    def __init__(self, kernels: Kernels, device: torch.device, tiles_for: Callable[[int], MoETiles]) -> None:
        super().__init__(kernels, device, tiles_for)
        assert isinstance(kernels, FusedQuantizedKernels)
        self._matmuls, self._shared_bytes = kernels, shared_bytes(device)

    def run(self, x: Tensor, routed: Routing, weights: ExpertWeights) -> AddExpertOutputs:
        up, down = weights
        if isinstance(up, Tensor) or isinstance(down, Tensor):
            return super().run(x, routed, weights)
        (tokens, top_k), (count, hidden, width), matmuls = routed.experts.shape, down.shape, self._matmuls
        inner, outputs = x.new_empty(tokens * top_k, width), x.new_empty(tokens * top_k, hidden)
        expert_tokens, gated = power_of_two(tokens) * top_k / count, weights.gated
        if not matmuls.deterministic and (tokens == 1 or (tokens <= 4 and expert_tokens <= 0.25)):
            matmuls.matvec(x, up, inner, gated=gated, experts=routed.experts)
            matmuls.matvec(
                inner if gated else matmuls.relu_squared(inner), down, outputs, experts=routed.experts
            )
        else:
            groups = self._group(routed.experts, count)
            tile = expert_tile(expert_tokens, up.scheme, x.itemsize, self._shared_bytes)
            matmuls.matmul(x, up, inner, tile, gated=gated, groups=groups)
            matmuls.matmul(
                inner if gated else matmuls.relu_squared(inner), down, outputs, tile, groups=groups
            )
        return lambda add_to: self._combine(outputs, routed, add_to)
