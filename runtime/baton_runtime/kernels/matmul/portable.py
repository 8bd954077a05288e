"""The matmul in Triton, for any GPU, fused with the norm before it and the gate or addition after it."""

import triton
import triton.language as tl

from baton_runtime.kernels.gates import silu_gate
from baton_runtime.kernels.launching import await_inputs, let_next_start
from baton_runtime.kernels.norms import inverse_rms, normed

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


@triton.jit
def _prefetch(rows: tl.tensor, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, MODE: tl.constexpr) -> None:
    """Ask L2 for the first COLUMNS values of each row."""
    if MODE == 1:
        starts = tl.arange(0, 8)[None, :] * (COLUMNS // 8)
        tl.inline_asm_elementwise(
            "cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r",
            [rows[:, None] + tl.minimum(starts, INPUTS - COLUMNS // 8), COLUMNS // 4], tl.int32, False, 1,
        )  # fmt: skip
    else:
        starts = tl.minimum(tl.arange(0, COLUMNS // 64)[None, :] * 64, INPUTS - 1)
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; // $0", "=r,l", [rows[:, None] + starts], tl.int32, False, 1
        )


@triton.jit(do_not_specialize=["tokens"])
def matmul(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    tokens: int,
    height: int,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    PREFETCH: tl.constexpr,
    MODE: tl.constexpr,
    SOON: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weights are the left operand, since tensor cores want more rows of that one than there are tokens."""
    if SOON:
        let_next_start(EARLY)
    down, across = banded(tl.program_id(0), tl.cdiv(tokens, BLOCK_TOKENS), tl.cdiv(height, BLOCK_OUTPUTS))
    own, inputs = down * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS), tl.arange(0, BLOCK_INPUTS)
    rows = weight_rows(across * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), height, GATED)
    ws, xs, valid = weight + rows.to(tl.int64) * INPUTS, source + own.to(tl.int64) * INPUTS, own < tokens
    if EARLY and PREFETCH:
        _prefetch(ws, INPUTS, PREFETCH, MODE)
    await_inputs(EARLY)
    KEPT: tl.constexpr = BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS
    outputs, width = across * KEPT + tl.arange(0, KEPT)[:, None], height // 2 if GATED else height
    out, inside = out + own[None, :].to(tl.int64) * width + outputs, valid[None, :] & (outputs < width)
    if ADD and BLOCK_TOKENS <= 32:
        before = tl.load(out, inside)
    if gain is not None:
        scale = inverse_rms(xs[:, None], valid[:, None], eps, INPUTS)
    sums = tl.zeros((BLOCK_OUTPUTS, BLOCK_TOKENS), tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        columns = start + inputs[None, :]
        if INPUTS % BLOCK_INPUTS:
            w = tl.load(ws[:, None] + columns, columns < INPUTS, 0.0)
            x = tl.load(xs[:, None] + columns, valid[:, None] & (columns < INPUTS), 0.0)
        else:
            w, x = tl.load(ws[:, None] + columns), tl.load(xs[:, None] + columns, valid[:, None], 0.0)
        if gain is not None:
            x = normed(x, scale, tl.load(gain + columns, columns < INPUTS, 0.0))
        sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + rows)[:, None].to(tl.float32)
    if GATED:
        sums = gated_rows(sums, source.dtype.element_ty)
    if ADD:
        if BLOCK_TOKENS > 32:
            before = tl.load(out, inside)
        sums += before.to(tl.float32)
    tl.store(out, sums, inside)
