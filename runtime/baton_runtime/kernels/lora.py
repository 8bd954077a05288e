"""Two Triton kernels that add each token's own LoRA update to a matmul's result.

A grid depends only on the number of tokens, and the adapters' places and ranks are read from a table. So
steps with any mix of adapters share a CUDA graph. A tile of tokens reads only the adapters that it has.

A token's sums are made in one order, whatever its batch and its adapter's slot. The matmul's sizes are not
constants, so that a model's layers share their compiled kernels.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor, float32

from baton_runtime.kernels import lora_table
from baton_runtime.kernels.gates import silu_gate
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.lora_table import LoRAUpdate

MOST_TOKENS_IN_SMALL_TILES = 512
LANES = tl.constexpr(8)  # the programs among which a tile's adapters, and the blocks of their ranks, divide
BLOCK_RANK = tl.constexpr(16)  # the least that a tensor core multiplies
MAX_RANK, SLOTS = tl.constexpr(lora_table.MAX_RANK), tl.constexpr(lora_table.SLOTS)
RANK_BITS, RANK_MASK = tl.constexpr(lora_table.RANK_BITS), tl.constexpr((1 << lora_table.RANK_BITS) - 1)
ALIGNMENT = tl.constexpr(lora_table.ALIGNMENT)


def add_low_rank(
    y: Tensor, x: Tensor, update: LoRAUpdate, slots: Tensor, gated: bool, launch: dict[str, Any]
) -> Tensor:
    """As `Kernels.add_low_rank`. Few tokens make few programs, so there each split of the inputs has one.

    The kernels mostly wait for memory, so a processor must have the registers for several programs at once.
    """
    (tokens, inputs), parts = x.shape, len(update.heights)
    small, splits, depth = tokens <= MOST_TOKENS_IN_SMALL_TILES, 8 if inputs > 8192 else 4, 256 // x.itemsize
    split_inputs = triton.cdiv(inputs, splits * depth) * depth
    side, apart, stages = (16, splits, 5) if small else (32, 1, 4)
    inner = x.new_empty(tokens, parts, apart, lora_table.MAX_RANK, dtype=float32 if small else x.dtype)
    _shrink[(triton.cdiv(tokens, side) * apart, LANES.value, parts)](
        x, update.weights, update.table, slots, inner, tokens, inputs, split_inputs, apart, side, depth,
        num_stages=stages, **launch,
    )  # fmt: skip

    out = y.new_empty(tokens, y.shape[1] // 2) if gated else y
    side, columns, warps = (32, 64, 4) if small else (64, 128, 8)
    heights = update.heights[:1] if gated else update.heights
    first, second, third = (*heights, 0, 0)[:3]
    _expand[(sum(triton.cdiv(height, columns) for height in heights), triton.cdiv(tokens, side))](
        y, out, inner, update.weights, update.table, slots, tokens, parts, inputs, y.shape[1], first, second,
        third, apart, gated, side, columns, num_warps=warps, num_stages=3 if small else 1,
        maxnreg=128 if gated else None, **launch,
    )  # fmt: skip
    return out


@triton.jit
def _rank(entry: tl.tensor) -> tl.tensor:
    return (entry & RANK_MASK).to(tl.int32)


@triton.jit
def _offset(entry: tl.tensor) -> tl.tensor:
    return (entry >> RANK_BITS) * ALIGNMENT


@triton.jit(do_not_specialize=["tokens"])
def _shrink(
    source: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    inner: tl.tensor,
    tokens: int,
    inputs: int,
    split_inputs: int,
    APART: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile of tokens times one part's first matrices, over one of APART splits of the inputs, or over all.

    Block b of the rank of the adapter in slot s belongs to lane (s + b) % LANES.
    """
    split, lane, part = tl.program_id(0) % APART, tl.program_id(1), tl.program_id(2)
    rows = (tl.program_id(0) // APART * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    x_offsets = rows[:, None] * inputs + tl.arange(0, DEPTH)[None, :]
    inner += ((rows[:, None] * tl.num_programs(2) + part) * APART + split) * MAX_RANK
    begin, end = split * split_inputs, inputs
    if APART > 1:
        end = tl.minimum(begin + split_inputs, inputs)
    await_inputs(EARLY)
    chosen = tl.load(slots + rows, rows < tokens, 0)
    entries, blocks = tl.load(table + part * SLOTS + chosen), (lane + SLOTS - chosen) % LANES
    jobs = tl.where(blocks * BLOCK_RANK < _rank(entries), entries * LANES + blocks, 0)
    job = tl.max(jobs)
    while job > 0:
        own, rank, down = (jobs == job)[:, None], _rank(job // LANES), weights + _offset(job // LANES)
        for first in range((job % LANES).to(tl.int32) * BLOCK_RANK, rank, LANES * BLOCK_RANK):
            ranks = first + tl.arange(0, BLOCK_RANK)[None, :]
            w_offsets = ranks * inputs + tl.arange(0, DEPTH)[:, None]
            sums = tl.zeros((BLOCK_TOKENS, BLOCK_RANK), tl.float32)
            earlier = tl.zeros((BLOCK_TOKENS, BLOCK_RANK), tl.float32)
            for start in range(begin, end, DEPTH):
                across = start + tl.arange(0, DEPTH)
                x = tl.load(source + start + x_offsets, own & (across[None, :] < inputs), 0.0)
                w = tl.load(down + start + w_offsets, (ranks < rank) & (across[:, None] < inputs), 0.0)
                sums = tl.dot(x, w, sums, input_precision="ieee")
                if APART == 1:  # each split is summed from zero, as where they are apart
                    is_last = (start + DEPTH) % split_inputs == 0
                    earlier, sums = tl.where(is_last, earlier + sums, earlier), tl.where(is_last, 0.0, sums)
            tl.store(inner + ranks, earlier + sums, own)
        job = tl.max(tl.where(jobs < job, jobs, 0))


@triton.jit
def _add_part(
    sums: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    entries: tl.tensor,
    columns: tl.tensor,
    inputs: int,
    height: int,
    APART: tl.constexpr,
) -> tl.tensor:
    """A token gains exact zeros from the other tokens' adapters, whose weights are finite."""
    turns, count, highest = tl.full(entries.shape, -1, tl.int32), 0, tl.max(entries)
    while highest > 0:  # a loop with a count can load the next adapter while it multiplies
        turns = tl.where(entries == highest, count, turns)
        count += 1
        highest = tl.max(tl.where(entries < highest, entries, 0))
    for first in range(0, tl.max(_rank(entries)), BLOCK_RANK):
        ranks, reached = first + tl.arange(0, BLOCK_RANK), first < _rank(entries)[:, None]
        own_inner = inner + ranks[None, :]
        summed = tl.load(own_inner, reached, 0.0)
        for split in tl.static_range(1, APART):
            summed += tl.load(own_inner + split * MAX_RANK, reached, 0.0)
        # Without this sum of one term, the compiler takes each split through shared memory in turn.
        low = tl.sum(summed[None, :, :], 0).to(weights.dtype.element_ty)
        for turn in range(count):
            own = turns == turn
            entry = tl.max(tl.where(own, entries, 0))
            up = weights + (_offset(entry) + _rank(entry) * inputs) + (ranks[:, None] * height + columns)
            w = tl.load(up, (ranks[:, None] < _rank(entry)) & (columns < height), 0.0)
            sums = tl.dot(tl.where(own[:, None], low, 0.0).to(w.dtype), w, sums, input_precision="ieee")
    return sums


@triton.jit(do_not_specialize=["tokens", "parts"])
def _expand(
    base: tl.tensor,
    out: tl.tensor,
    inner: tl.tensor,
    weights: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    tokens: int,
    parts: int,
    inputs: int,
    outputs: int,
    first: int,
    second: int,
    third: int,
    APART: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile of one part's outputs or, if GATED, of both the gate's and the value's.

    `first`, `second` and `third` are the heights of the parts.
    """
    tile, first_tiles, second_tiles = tl.program_id(0), tl.cdiv(first, COLUMNS), tl.cdiv(second, COLUMNS)
    past_first = (tile >= first_tiles).to(tl.int32)
    past_second = (tile >= first_tiles + second_tiles).to(tl.int32)
    tile -= past_first * first_tiles + past_second * second_tiles
    part, height = past_first + past_second, first + past_first * (second - first)
    height += past_second * (third - second)
    columns = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = (tl.program_id(1) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)
    inside = (rows[:, None] < tokens) & (columns < height)
    base += rows[:, None] * outputs + (past_first * first + past_second * second) + columns
    inner += (rows[:, None] * parts + part) * (APART * MAX_RANK)

    await_inputs(EARLY)
    table += part * SLOTS + tl.load(slots + rows, rows < tokens, 0)
    entries, sums = tl.load(table), tl.load(base, inside, 0.0).to(tl.float32)
    if GATED:
        value_entries, values = tl.load(table + SLOTS), tl.load(base + first, inside, 0.0).to(tl.float32)
    sums = _add_part(sums, inner, weights, entries, columns, inputs, height, APART)
    if GATED:
        inner += APART * MAX_RANK
        values = _add_part(values, inner, weights, value_entries, columns, inputs, height, APART)
        tl.store(out + rows[:, None] * first + columns, silu_gate(sums, values, out.dtype.element_ty), inside)
    else:
        tl.store(base, sums, inside & (entries[:, None] > 0))
