"""The matmul in Triton, for any GPU, fused with the gate or addition after it."""

import triton
import triton.language as tl

from baton_runtime.kernels.gates import silu_gate
from baton_runtime.kernels.launching import await_inputs

BAND = tl.constexpr(8)  # tiles of tokens that go through the weights together, and so share them in L2


@triton.jit
def banded(index: tl.tensor, token_tiles: tl.tensor, output_tiles: tl.tensor) -> tl.tuple:
    """The tile of tokens and the tile of outputs that come `index`-th."""
    band, within = index // (BAND * output_tiles) * BAND, index % (BAND * output_tiles)
    size = tl.minimum(token_tiles - band, BAND)
    return band + within % size, within // size


@triton.jit
def weight_rows(rows: tl.tensor, height: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """Eight gates alternate with their eight values, which puts each pair in one thread."""
    if GATED:
        rows = tl.minimum(rows // 16 * 8 + rows % 8, height // 2 - 1) + rows // 8 % 2 * (height // 2)
    else:
        rows = tl.minimum(rows, height - 1)
    return rows


@triton.jit
def gated_rows(sums: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """sums: [outputs, tokens], in the order of `weight_rows`."""
    OUTPUTS: tl.constexpr = sums.shape[0]
    pairs = tl.permute(tl.reshape(sums, (OUTPUTS // 16, 2, 8, sums.shape[1])), (0, 2, 3, 1))
    gate, value = tl.split(tl.reshape(pairs, (OUTPUTS // 2, sums.shape[1], 2)))
    return silu_gate(gate, value, DTYPE)


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: int,
    height: int,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weights are the left operand, since tensor cores want many rows of that one."""
    down, across = banded(tl.program_id(0), tl.cdiv(tokens, BLOCK_TOKENS), tl.cdiv(height, BLOCK_OUTPUTS))
    own, inputs = down * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK_INPUTS)[None, :]
    rows = weight_rows(across * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), height, GATED)
    ws, xs = (
        weight + rows[:, None].to(tl.int64) * INPUTS + inputs,
        source + own[:, None].to(tl.int64) * INPUTS + inputs,
    )
    await_inputs(EARLY)
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_TOKENS), tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inside = start + inputs < INPUTS if INPUTS % BLOCK_INPUTS else inputs >= 0
        w, x = tl.load(ws + start, inside, 0.0), tl.load(xs + start, (own[:, None] < tokens) & inside, 0.0)
        sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows)[:, None].to(tl.float32)
    if GATED:
        sums = gated_rows(sums, source.dtype.element_ty)
    outputs, width = (
        across * sums.shape[0] + tl.arange(0, sums.shape[0])[:, None],
        height // 2 if GATED else height,
    )
    out, stored = (
        out + own[None, :].to(tl.int64) * width + outputs,
        (own[None, :] < tokens) & (outputs < width),
    )
    if ADD:
        sums += tl.load(out, stored).to(tl.float32)
    tl.store(out, sums, stored)
