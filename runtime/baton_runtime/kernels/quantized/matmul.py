"""A quantized matrix times many tokens, on tensor cores, for any scheme, linears and experts."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.matmul.portable import gated_rows
from baton_runtime.kernels.moe.experts import find_expert, find_tile
from baton_runtime.kernels.quantized import matrix

LEAST_RANGE = tl.constexpr(matrix.LEAST_RANGE)


@triton.jit
def round_tokens(
    source: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: float,
    LARGEST: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Norm a token if there is a `gain`, and quantize it.

    The norm goes into the scales, so that its last bits decide no rounding.
    """
    GROUPS: tl.constexpr = (WIDTH + GROUP - 1) // GROUP
    token, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK // GROUP)
    columns = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    await_inputs(EARLY)
    x = tl.load(source + token * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)
    norm = 1.0
    if gain is not None:
        norm = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x *= tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x), 1), LEAST_RANGE) * (1 / LARGEST)
    x *= tl.div_rn(1.0, scale)[:, None]
    if out.dtype.element_ty == tl.int8:
        x = tl.floor(x + 0.5)
    tl.store(out + token * WIDTH + columns, x, columns < WIDTH)
    tl.store(scales + token * GROUPS + groups, scale * norm, groups < GROUPS)


@triton.jit
def _nibbles(words: tl.tensor, zeros: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """Converting integers is slow. Under the right exponent a nibble is a float32's units where it lies."""
    EXPONENT: tl.constexpr = (150 - SHIFT) << 23
    zero = (zeros << SHIFT | EXPONENT).to(tl.float32, bitcast=True)
    low = (words & (15 << SHIFT) | EXPONENT).to(tl.float32, bitcast=True)
    high = (words >> 16 & (15 << SHIFT) | EXPONENT).to(tl.float32, bitcast=True)
    return tl.join(low - zero, high - zero)


@triton.jit
def _unpack(words: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """words: [rows, group / 8]; scale: [rows]. Returns the group's whole numbers as float32, and its scale.

    Joined, the nibbles stay in the registers that the matmul reads. Broadcast, they would be exchanged.
    """
    words, bits = words.to(tl.uint32), scale.to(tl.int32, bitcast=True)
    zeros = (bits & 15)[:, None]
    even = tl.join(_nibbles(words, zeros, 0), _nibbles(words, zeros, 8))
    odd = tl.join(_nibbles(words, zeros, 4), _nibbles(words, zeros, 12))
    numbers = tl.reshape(
        tl.permute(tl.join(even, odd), (0, 2, 3, 4, 1)), (words.shape[0], 8 * words.shape[1])
    )
    return numbers, (bits & -16).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    source: tl.tensor,
    source_scales: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    SHARERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    GROUPED: tl.constexpr,
    SCALES_FIRST: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """`members` and `counts` are as in `experts.grouped`, and `SHARERS` rows of `out` have one of `source`.

    The weights are the left operand: Hopper wants 64 rows of that one, and takes only it from registers.
    If `GROUPED`, a block of inputs is a group. Each of `SPLITS` runs of the inputs has its own `out`.
    With `SCALES_FIRST`, 4-bit weights are scaled before they meet 16-bit tokens, so a group needs no sums.
    """
    PACKING: tl.constexpr = 8 if values.dtype.element_ty == tl.int32 else 1
    OUTPUTS: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    KEPT: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    ACROSS: tl.constexpr = (OUTPUTS + KEPT - 1) // KEPT
    BLOCKS: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    await_inputs(EARLY)
    expert, index = find_expert(counts, ACROSS, EXPERTS, BLOCK_EXPERTS, BLOCK_TOKENS)
    if expert >= EXPERTS:
        return
    pairs, valid, across = find_tile(members, counts, expert, index, tokens, ACROSS, BLOCK_TOKENS)
    lanes, inputs = tl.arange(0, BLOCK_OUTPUTS), tl.arange(0, BLOCK_INPUTS)[None, :]
    if GATED:  # a thread holds rows that are eight apart, and so both a gate and its value
        rows = tl.minimum(across * KEPT + lanes // 16 * 8 + lanes % 8, OUTPUTS - 1) + lanes // 8 % 2 * OUTPUTS
    else:
        rows = tl.minimum(across * KEPT + lanes, OUTPUTS - 1)
    stacked, read = (expert * HEIGHT + rows).to(tl.int64), (pairs // SHARERS).to(tl.int64)
    source += read[:, None] * INPUTS + inputs
    values += stacked[:, None] * (INPUTS // PACKING) + tl.arange(0, BLOCK_INPUTS // PACKING)[None, :]
    scales += stacked // SCALE_ROWS * (BLOCKS if GROUPED else 1)
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_TOKENS), tl.float32)
    for step in tl.range(BLOCKS // SPLITS, num_stages=STAGES):  # naming the stages prefetches scales too
        block = tl.program_id(1) * (BLOCKS // SPLITS) + step
        start = block * BLOCK_INPUTS
        if INPUTS % BLOCK_INPUTS:
            x = tl.load(source + start, valid[:, None] & (inputs < INPUTS - start), 0.0)
            w = tl.load(values + start, inputs < INPUTS - start, 0.0)
        else:
            x = tl.load(source + start, valid[:, None], 0.0)
            w = tl.load(values + block * (BLOCK_INPUTS // PACKING))
        if PACKING == 8 and source_scales is None and SCALES_FIRST:
            w, scale = _unpack(w, tl.load(scales + block))
            sums = tl.dot((w * scale[:, None]).to(x.dtype), x.T, sums, input_precision="ieee")
        elif GROUPED:
            scale = tl.load(scales + block)
            if PACKING == 8:
                w, scale = _unpack(w, scale)
            part = tl.dot(w.to(x.dtype), x.T, input_precision="ieee").to(tl.float32)
            if source_scales is not None:
                part *= tl.load(source_scales + read * BLOCKS + block, valid, 0.0)[None, :]
            sums = tl.fma(part, scale[:, None], sums)
        else:
            sums = tl.dot(w.to(x.dtype), x.T, sums, input_precision="ieee")
    if not GROUPED:
        sums *= tl.load(scales)[:, None]
        if source_scales is not None:
            sums *= tl.load(source_scales + read, valid, 0.0)[None, :]
    if bias is not None:
        sums += tl.where(tl.program_id(1) == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    if GATED:
        sums = gated_rows(sums, out.dtype.element_ty)
    outputs = across * KEPT + tl.arange(0, KEPT)[:, None]
    out += (tl.program_id(1) * tokens + pairs).to(tl.int64)[None, :] * OUTPUTS + outputs
    inside = valid[None, :] & (outputs < OUTPUTS)
    result = sums.to(out.dtype.element_ty)
    tl.store(out, result + tl.load(out, inside) if ADD else result, inside)


@triton.jit(do_not_specialize=["tokens"])
def add_splits(
    source: tl.tensor,
    out: tl.tensor,
    tokens: int,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0) * WIDTH + columns
    await_inputs(EARLY)
    sums = tl.load(out + offsets, inside).to(tl.float32) if ADD else tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(source + split * tokens * WIDTH + offsets, inside)
    tl.store(out + offsets, sums, inside)


@triton.jit
def expand(
    values: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Dequantize `BLOCK` of all the `GROUPS` of a 4-bit matrix."""
    groups = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), GROUPS - 1).to(tl.int64)
    words = tl.load(values + groups[:, None] * (GROUP // 8) + tl.arange(0, GROUP // 8)[None, :])
    numbers, scale = _unpack(words, tl.load(scales + groups))
    tl.store(out + groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], numbers * scale[:, None])
