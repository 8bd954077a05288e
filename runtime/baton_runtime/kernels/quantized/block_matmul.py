"""An 8-bit matrix with a scale for each block, times enough tokens that applying the scales is a cost."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.moe.experts import find_expert, find_tile


@triton.jit(do_not_specialize=["tokens"])
def block_matmul(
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
    EARLY: tl.constexpr,
) -> None:
    """As `matmul.matmul`, for a matrix of whole tiles, each within one block of outputs.

    The tokens are the left operand here. A thread then has few of them, so scaling a sum and adding it is
    one instruction, where `matmul` takes two and a scale for nearly every register.
    """
    OUTPUTS: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    KEPT: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    BLOCKS: tl.constexpr = INPUTS // BLOCK_INPUTS
    await_inputs(EARLY)
    expert, index = find_expert(counts, OUTPUTS // KEPT, EXPERTS, BLOCK_EXPERTS, BLOCK_TOKENS)
    if expert >= EXPERTS:
        return
    pairs, valid, across = find_tile(members, counts, expert, index, tokens, OUTPUTS // KEPT, BLOCK_TOKENS)
    lanes, inputs = tl.arange(0, BLOCK_OUTPUTS), tl.arange(0, BLOCK_INPUTS)
    rows = across * KEPT + (lanes // 2 + lanes % 2 * OUTPUTS if GATED else lanes)
    read = (pairs // SHARERS).to(tl.int64)
    source += read[:, None] * INPUTS + inputs[None, :]
    source_scales += read * BLOCKS
    values += tl.cast(expert, tl.int64) * (HEIGHT * INPUTS) + (rows[None, :] * INPUTS + inputs[:, None])
    scales += (expert * HEIGHT + across * KEPT) // SCALE_ROWS * BLOCKS
    sums = tl.zeros((BLOCK_TOKENS, BLOCK_OUTPUTS), tl.float32)
    for step in tl.range(BLOCKS // SPLITS, num_stages=STAGES):
        block = step if SPLITS == 1 else tl.program_id(1) * (BLOCKS // SPLITS) + step
        x = tl.load(source + block * BLOCK_INPUTS, valid[:, None], 0.0)
        part = tl.dot(x, tl.load(values + block * BLOCK_INPUTS))
        by_token = tl.load(source_scales + block, valid, 0.0)[:, None]
        scale = by_token * tl.load(scales + block)
        if GATED:  # a gate's value lies in another block
            of_values = by_token * tl.load(scales + OUTPUTS // SCALE_ROWS * BLOCKS + block)
            scale = tl.where(lanes[None, :] % 2 == 1, of_values, scale)
        sums += part.to(tl.float32) * scale
    if bias is not None:
        sums += tl.where(tl.program_id(1) == 0, tl.load(bias + rows).to(tl.float32), 0.0)[None, :]
    if GATED:
        gate, value = tl.split(tl.reshape(sums, (BLOCK_TOKENS, KEPT, 2)))
        sums = gate * tl.sigmoid(gate) * value
    out += (tl.program_id(1) * tokens + pairs).to(tl.int64)[:, None] * OUTPUTS
    out += across * KEPT + tl.arange(0, KEPT)[None, :]
    result = sums.to(out.dtype.element_ty)
    tl.store(out, result + tl.load(out, valid[:, None]) if ADD else result, valid[:, None])
