"""Two Triton kernels that add each token's own LoRA update to a matmul's result.

A grid depends only on the number of tokens, so steps with any mix of adapters share a CUDA graph. A tile
of tokens reads only the weights of the adapters that it has.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.reference import LoRAUpdate

MOST_TOKENS_IN_SMALL_TILES = 512
MOST_BLOCK_RANK = 64


def add_low_rank(
    y: Tensor, x: Tensor, update: LoRAUpdate, adapters: Tensor, gated: bool, launch: dict[str, Any]
) -> Tensor:
    """As `Kernels.add_low_rank`. Few tokens make few programs, so those split the inputs further."""
    tokens, (count, parts, rank, inputs) = len(x), update.down.shape
    small, block_rank = tokens <= MOST_TOKENS_IN_SMALL_TILES, min(MOST_BLOCK_RANK, rank & -rank)
    side, splits = (16, 8 if inputs > 8192 else 4) if small else (32, 2)
    depth = min(512 // x.itemsize, max(16, triton.next_power_of_2(triton.cdiv(inputs, splits))))
    inner = x.new_empty(tokens, splits, parts * rank, dtype=float32)
    _shrink[(triton.cdiv(tokens, side) * splits, parts * rank // block_rank, count)](
        x, update.down, inner, adapters, tokens, inputs, parts * rank, splits,
        triton.cdiv(inputs, splits * depth) * depth, side, block_rank, depth, num_stages=3, **launch,
    )  # fmt: skip

    out = y.new_empty(tokens, y.shape[1] // 2) if gated else y
    side, columns, warps = (32, 64, 4) if small else (64, 128, 8)
    heights = update.heights[:1] if gated else update.heights
    first, second, _ = (*heights, 0, 0)[:3]
    _expand[(sum(triton.cdiv(height, columns) for height in heights), triton.cdiv(tokens, side))](
        y, out, inner, update.up, adapters, tokens, y.shape[1], first, second, parts, rank, splits, gated,
        side, block_rank, columns, num_warps=warps, num_stages=3 if small else 1, **launch,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    source: tl.tensor,
    down: tl.tensor,
    inner: tl.tensor,
    adapters: tl.tensor,
    tokens: int,
    INPUTS: tl.constexpr,
    RANKS: tl.constexpr,
    SPLITS: tl.constexpr,
    SPLIT_INPUTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One adapter's tokens in a tile, times some rows of its first matrices, over one split of the inputs."""
    split, adapter = tl.program_id(0) % SPLITS, tl.program_id(2)
    rows = (tl.program_id(0) // SPLITS * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    ranks = tl.program_id(1) * BLOCK_RANK + tl.arange(0, BLOCK_RANK)[None, :]
    await_inputs(EARLY)
    own = tl.load(adapters + rows, rows < tokens, 0) == adapter + 1
    source += rows[:, None] * INPUTS
    down += (adapter.to(tl.int64) * RANKS + ranks) * INPUTS
    if tl.max(own.to(tl.int32)) > 0:
        sums = tl.zeros((BLOCK_TOKENS, BLOCK_RANK), tl.float32)
        for start in range(0, SPLIT_INPUTS, DEPTH):
            inputs = split * SPLIT_INPUTS + start + tl.arange(0, DEPTH)
            x = tl.load(source + inputs[None, :], own[:, None] & (inputs[None, :] < INPUTS), 0.0)
            w = tl.load(down + inputs[:, None], inputs[:, None] < INPUTS, 0.0)
            sums = tl.dot(x, w, sums, input_precision="ieee")
        tl.store(inner + (rows[:, None] * SPLITS + split) * RANKS + ranks, sums, own[:, None])


@triton.jit
def _summed(inner: tl.tensor, mask: tl.tensor, SPLITS: tl.constexpr, RANKS: tl.constexpr) -> tl.tensor:
    sums = tl.load(inner, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        sums += tl.load(inner + split * RANKS, mask, 0.0)
    return sums


@triton.jit(do_not_specialize=["tokens"])
def _expand(
    base: tl.tensor,
    out: tl.tensor,
    inner: tl.tensor,
    up: tl.tensor,
    adapters: tl.tensor,
    tokens: int,
    OUTPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile of one part's outputs or, if GATED, of both the gate's and the value's.

    FIRST and SECOND are the heights of those parts, and a third has the rest.
    """
    FIRST_TILES: tl.constexpr = (FIRST + COLUMNS - 1) // COLUMNS
    SECOND_TILES: tl.constexpr = (SECOND + COLUMNS - 1) // COLUMNS
    tile = tl.program_id(0)
    past_first, past_second = (
        (tile >= FIRST_TILES).to(tl.int32),
        (tile >= FIRST_TILES + SECOND_TILES).to(tl.int32),
    )
    tile -= past_first * FIRST_TILES + past_second * SECOND_TILES
    columns = past_first * FIRST + past_second * SECOND + tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_part = columns < past_first * SECOND + past_second * (OUTPUTS - FIRST - SECOND) + FIRST
    rows = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    inside, ranks = (rows[:, None] < tokens) & in_part, tl.arange(0, BLOCK_RANK)
    base += rows[:, None] * OUTPUTS + columns
    inner += rows[:, None] * (SPLITS * PARTS * RANK) + (past_first + past_second) * RANK + ranks[None, :]
    up += columns * RANK + ranks[:, None]

    await_inputs(EARLY)
    chosen = tl.load(adapters + rows, rows < tokens, 0)
    lowest, highest = tl.min(tl.where(chosen > 0, chosen, 1 << 30)), tl.max(chosen)
    sums = tl.load(base, inside, 0.0).to(tl.float32)
    if GATED:
        values = tl.load(base + FIRST, inside, 0.0).to(tl.float32)
    for start in range(0, RANK, BLOCK_RANK):
        low = _summed(inner + start, chosen[:, None] > 0, SPLITS, PARTS * RANK).to(up.dtype.element_ty)
        if GATED:
            other = _summed(inner + start + RANK, chosen[:, None] > 0, SPLITS, PARTS * RANK).to(low.dtype)
        for adapter in range(lowest, highest + 1):
            own = chosen == adapter
            needed = in_part & (tl.max(own.to(tl.int32)) > 0)
            matrix = up + (adapter - 1) * (OUTPUTS * RANK) + start
            w = tl.load(matrix, needed, 0.0)
            sums = tl.dot(tl.where(own[:, None], low, 0.0).to(w.dtype), w, sums, input_precision="ieee")
            if GATED:
                w = tl.load(matrix + FIRST * RANK, needed, 0.0)
                values = tl.dot(
                    tl.where(own[:, None], other, 0.0).to(w.dtype), w, values, input_precision="ieee"
                )
    if GATED:
        tl.store(out + rows[:, None] * FIRST + columns, sums * tl.sigmoid(sums) * values, inside)
    else:
        tl.store(base, sums, inside)
