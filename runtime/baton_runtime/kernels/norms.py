"""RMSNorm in Triton, and its arithmetic for the matmul that norms its own input."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.sums import orderless_sum

LANES = tl.constexpr(256)  # running sums of the squares: one warp's worth of 16-byte loads


def launch_rms_norm(
    x: Tensor, norm: NormWeights, options: dict[str, Any], out: Tensor | None = None
) -> Tensor:
    out, width = torch.empty_like(x) if out is None else out, x.shape[-1]
    block = triton.next_power_of_2(width)
    rms_norm[(x.numel() // width,)](
        x, norm.weight, out, norm.eps, width, block, num_warps=max(1, block // 2048), **options
    )
    return out


@triton.jit
def scale_of(sums: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """sums: [rows, LANES] -> [rows, 1]"""
    return tl.rsqrt(tl.fma(orderless_sum(sums), 1 / WIDTH, eps))[:, None]


@triton.jit
def normed(x: tl.tensor, scale: tl.tensor, gain: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * scale * gain.to(tl.float32)).to(x.dtype)


@triton.jit
def rms_norm(
    source: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, BLOCK)[None, :]
    gains = tl.load(gain + columns, columns < WIDTH)
    await_inputs(EARLY)
    x, sums = tl.load(source + row + columns, columns < WIDTH), tl.zeros((1, LANES), tl.float32)
    for start in tl.static_range(0, WIDTH, LANES):
        lanes = start + tl.arange(0, LANES)[None, :]
        piece = tl.load(source + row + lanes, lanes < WIDTH, 0.0).to(tl.float32)
        sums = tl.fma(piece, piece, sums)
    tl.store(out + row + columns, normed(x, scale_of(sums, eps, WIDTH), gains), columns < WIDTH)
