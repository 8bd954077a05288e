"""RMSNorm's arithmetic, for the kernel of its own and for the matmuls that norm their input."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.kernels.sums import orderless_sum

LANES = tl.constexpr(256)  # running sums of the squares: one warp's worth of 16-byte loads


def launch_rms_norm(x: Tensor, norm: NormWeights, options: dict[str, Any]) -> Tensor:
    out, width = torch.empty_like(x), x.shape[-1]
    block = triton.next_power_of_2(width)
    rms_norm[(x.numel() // width,)](
        x, norm.weight, out, norm.eps, width, block, num_warps=max(1, block // 2048), **options
    )
    return out


@triton.jit
def inverse_rms(rows: tl.tensor, valid: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """`rows`, `valid` and the result are [rows, 1]. The first points to WIDTH values each."""
    sums = tl.zeros((rows.shape[0], LANES), tl.float32)
    for start in tl.static_range(0, WIDTH, LANES):
        columns = start + tl.arange(0, LANES)[None, :]
        x = tl.load(rows + columns, valid & (columns < WIDTH), 0.0).to(tl.float32)
        sums = tl.fma(x, x, sums)
    return scale_of(sums, eps, WIDTH)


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
    """Every warp sums all the squares for itself, so none waits for another."""
    row, columns = (
        tl.program_id(0).to(tl.int64) * WIDTH + tl.zeros((1, 1), tl.int64),
        tl.arange(0, BLOCK)[None, :],
    )
    gains = tl.load(gain + columns, columns < WIDTH)
    await_inputs(EARLY)
    x = tl.load(source + row + columns, columns < WIDTH)
    tl.store(
        out + row + columns,
        normed(x, inverse_rms(source + row, row >= 0, eps, WIDTH), gains),
        columns < WIDTH,
    )
