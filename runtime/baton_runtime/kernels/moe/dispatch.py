"""The operations of `DispatchKernels` in Triton. None waits for the device, so all can be captured."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.launching import processors
from baton_runtime.kernels.moe import dispatch_reference
from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels, ExpertMap, UnpackedTokens
from baton_runtime.kernels.moe.reference import NO_EXPERT
from baton_runtime.kernels.moe.tiles import power_of_two

GROUP = tl.constexpr(dispatch_reference.FP8_GROUP)
MAX = tl.constexpr(dispatch_reference.FP8_MAX)
FLOOR = tl.constexpr(dispatch_reference.FP8_FLOOR)
PAIRS, GROUPS = 256, 16  # that one program takes


@triton.jit(do_not_specialize=["pairs", "first_copy"])
def assign(
    experts: tl.tensor,
    slots: tl.tensor,
    copies: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    pairs: int,
    first_copy: int,
    TOP_K: tl.constexpr,
    MOST_COPIES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + pair, pair < pairs, -1)
    valid = expert >= 0
    copy = (pair // TOP_K + first_copy) % tl.load(copies + expert, valid, 1)
    slot = tl.load(slots + expert * MOST_COPIES + copy, valid, -1)
    tl.atomic_add(tokens + slot, tl.full((BLOCK,), 1, tl.int64), valid, sem="relaxed")
    tl.store(out + pair, slot, pair < pairs)


@triton.jit(do_not_specialize=["count"])
def compress(source: tl.tensor, out: tl.tensor, scales: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    groups = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    offsets, inside = groups * GROUP + tl.arange(0, GROUP)[None, :], groups < count
    x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    peaks = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), FLOOR)
    tl.store(out + offsets, (x * (MAX / peaks)).to(tl.float8e4nv), inside)
    tl.store(scales + groups, peaks / MAX, inside)


@triton.jit(do_not_specialize=["count"])
def expand(source: tl.tensor, scales: tl.tensor, out: tl.tensor, count: int, BLOCK: tl.constexpr) -> None:
    groups = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    offsets, inside = groups * GROUP + tl.arange(0, GROUP)[None, :], groups < count
    x = tl.load(source + offsets, inside).to(tl.float32)
    tl.store(out + offsets, x * tl.load(scales + groups, inside), inside)


@triton.jit
def _span(counts: tl.tensor, BLOCK_SLOTS: tl.constexpr) -> tl.tuple:
    """This program's slot, the rows of the slots before it, and its own."""
    slot, every = tl.program_id(0), tl.arange(0, BLOCK_SLOTS)
    before = tl.sum(tl.load(counts + every, every < slot, 0))
    return slot.to(tl.int64), before.to(tl.int64), tl.load(counts + slot)


@triton.jit
def unpack(
    packed: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    CAPACITY: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """A slot's programs take its rows in turn, so its unused capacity costs nothing."""
    slot, before, count = _span(counts, BLOCK_SLOTS)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    columns, inside = groups * GROUP + tl.arange(0, GROUP)[None, :], groups < HIDDEN // GROUP
    for row in range(tl.program_id(1), count, tl.num_programs(1)):
        x = tl.load(packed + (slot * CAPACITY + row) * HIDDEN + columns, inside).to(tl.float32)
        if scales is not None:
            x *= tl.load(scales + slot * SLOT_STRIDE + row * ROW_STRIDE + groups * GROUP_STRIDE, inside)
        tl.store(out + (before + row) * HIDDEN + columns, x, inside)
        tl.store(sums + (before + row) * HIDDEN + columns, tl.zeros_like(x), inside)
        tl.store(slots + before + row, slot)


@triton.jit
def pack(
    source: tl.tensor,
    counts: tl.tensor,
    packed: tl.tensor,
    CAPACITY: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    slot, before, count = _span(counts, BLOCK_SLOTS)
    columns = tl.arange(0, BLOCK)
    for row in range(tl.program_id(1), count, tl.num_programs(1)):
        x = tl.load(source + (before + row) * HIDDEN + columns, columns < HIDDEN)
        tl.store(packed + (slot * CAPACITY + row) * HIDDEN + columns, x, columns < HIDDEN)


class FusedDispatchKernels(DispatchKernels):
    def __init__(self, device: torch.device) -> None:
        self._programs = 4 * processors(device)

    def assign(self, experts: Tensor, expert_map: ExpertMap, first_copy: int) -> Tensor:
        out, pairs = torch.empty_like(experts), experts.numel()
        assign[(triton.cdiv(pairs, PAIRS),)](
            experts, *expert_map, out, pairs, first_copy, experts.shape[1], expert_map.slots.shape[1], PAIRS
        )
        return out

    def compress(self, x: Tensor) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(len(x), x.shape[1] // GROUP.value, dtype=torch.float32)
        if count := scales.numel():
            compress[(triton.cdiv(count, GROUPS),)](x, out, scales, count, GROUPS)
        return out, scales

    def expand(self, x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        out = torch.empty_like(x, dtype=dtype)
        if count := scales.numel():
            expand[(triton.cdiv(count, GROUPS),)](x, scales, out, count, GROUPS)
        return out

    def unpack(
        self, packed: Tensor, scales: Tensor | None, counts: Tensor, rows: int, dtype: torch.dtype
    ) -> UnpackedTokens:
        slots, capacity, hidden = packed.shape
        x = packed.new_empty(rows, hidden, dtype=dtype)
        out = UnpackedTokens(x, counts.new_full((rows, 1), NO_EXPERT), torch.empty_like(x))
        strides = (0, 0, 0) if scales is None else scales.stride()
        unpack[(slots, triton.cdiv(self._programs, slots))](
            packed, scales, counts, *out, *strides, capacity, hidden, power_of_two(slots),
            power_of_two(hidden // GROUP.value), num_warps=8,
        )  # fmt: skip
        return out

    def pack(self, x: Tensor, counts: Tensor, packed: Tensor) -> None:
        slots, capacity, hidden = packed.shape
        pack[(slots, triton.cdiv(self._programs, slots))](
            x, counts, packed, capacity, hidden, power_of_two(slots), power_of_two(hidden), num_warps=8
        )
