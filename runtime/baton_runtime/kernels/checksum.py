"""The checksum of `checksum_reference.py` in Triton: one pass over the bytes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.checksum_reference import (
    FIRST_FACTOR,
    ROW_BYTES,
    ROW_WORDS,
    SECOND_FACTOR,
    aligned,
)

ROWS = 16  # of a program
LOAD_BYTES = 16

FIRST, SECOND = tl.constexpr(FIRST_FACTOR), tl.constexpr(SECOND_FACTOR)


def fused_checksum(data: Tensor) -> Tensor:
    data, total = aligned(data, LOAD_BYTES), data.new_zeros((), dtype=torch.int64)
    programs = triton.cdiv(len(data), ROWS * ROW_BYTES)
    add_rows[(programs,)](
        data.view(torch.int32), total, len(data) // LOAD_BYTES, ROWS, ROW_WORDS, num_warps=8
    )
    return total


@triton.jit(do_not_specialize=["loads"])
def add_rows(words: tl.tensor, total: tl.tensor, loads: int, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """The length comes in fours of words, so that the compiler knows that it may load four at once."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    offsets = rows[:, None] * WIDTH + columns[None, :]
    tile = tl.load(words + offsets, offsets < 4 * loads, 0).to(tl.int64)
    products = tl.sum(tile * (_mix(columns.to(tl.int64) + 1) | 1)[None, :], 1)
    mixed = _mix(products + _mix(rows.to(tl.int64) + WIDTH + 1))
    tl.atomic_add(total, tl.sum(tl.where(rows * WIDTH < 4 * loads, mixed, 0)), sem="relaxed")


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 32 & 0xFFFFFFFF)) * FIRST
    x = (x ^ (x >> 32 & 0xFFFFFFFF)) * SECOND
    return x ^ (x >> 32 & 0xFFFFFFFF)
