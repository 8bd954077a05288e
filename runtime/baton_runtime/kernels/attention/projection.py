"""A Triton kernel for small matmuls with a matrix for each head, between strided tensors of any types."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from baton_runtime.kernels.launching import await_inputs

MOST_TOKENS_IN_SMALL_TILES = 256


def project(
    source: Tensor,
    weight: Tensor,
    out: Tensor,
    launch: dict[str, Any],
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
) -> Tensor:
    """source: [tokens, heads, inputs]; weight: [heads, outputs, inputs]; out: [tokens, heads, outputs].

    `gather` has the row of `source` for each row of `out`, or `scatter` the reverse. -1 skips a row.
    """
    tokens, (heads, outputs, inputs) = len(source if gather is None else gather), weight.shape
    side, depth, stages = (16, 512, 4) if tokens <= MOST_TOKENS_IN_SMALL_TILES else (64, 128, 4)
    depth = max(16, min(depth // source.itemsize, triton.next_power_of_2(inputs)))
    _project[(triton.cdiv(outputs, side), triton.cdiv(tokens, side), heads)](
        source, weight, out, gather, scatter, tokens,
        *source.stride()[:2], *weight.stride(), *out.stride()[:2],
        outputs, inputs, side, depth, num_stages=stages, **launch,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _project(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    gather: tl.tensor,
    scatter: tl.tensor,
    tokens: int,
    SOURCE_TOKEN: tl.constexpr,
    SOURCE_HEAD: tl.constexpr,
    WEIGHT_HEAD: tl.constexpr,
    WEIGHT_OUTPUT: tl.constexpr,
    WEIGHT_INPUT: tl.constexpr,
    OUT_TOKEN: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    outputs, head = tl.program_id(0) * SIDE + tl.arange(0, SIDE)[None, :], tl.program_id(2)
    rows = tl.program_id(1) * SIDE + tl.arange(0, SIDE)[:, None]
    read = tl.where(rows < tokens, rows, -1)
    written = read
    if gather is not None:
        read = tl.load(gather + rows, rows < tokens, -1)
    if scatter is not None:
        written = tl.load(scatter + rows, rows < tokens, -1)
    valid = (read >= 0) & (written >= 0)
    source += read.to(tl.int64) * SOURCE_TOKEN + head * SOURCE_HEAD
    weight += head * WEIGHT_HEAD + outputs * WEIGHT_OUTPUT
    await_inputs(EARLY)
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        x = tl.load(source + inputs[None, :], valid & (inputs[None, :] < INPUTS), 0.0)
        w = tl.load(
            weight + inputs[:, None] * WEIGHT_INPUT, (inputs[:, None] < INPUTS) & (outputs < OUTPUTS), 0.0
        )
        sums = tl.dot(x, w, sums, input_precision="ieee")
    tl.store(
        out + written.to(tl.int64) * OUT_TOKEN + head * OUT_HEAD + outputs, sums, valid & (outputs < OUTPUTS)
    )
