"""The experts' two matmuls in Triton. A pair is `token * TOP_K + choice`, and has a row between the two.

`weight` is [experts, HEIGHT, INPUTS]. Every grid depends on the number of tokens alone, not on their routing.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.gates import silu_gate, squared_positive
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.matmul.portable import banded, gated_rows, weight_rows

LEAST_COLUMNS = tl.constexpr(8)  # that a tensor core multiplies


@triton.jit
def _beside_its_gate(rows: tl.tensor, HEIGHT: tl.constexpr) -> tl.tensor:
    return rows // 2 + rows % 2 * (HEIGHT // 2)


@triton.jit
def find_expert(
    counts: tl.tensor,
    ACROSS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's expert, and its index among that one's programs. Spare ones are past the last expert."""
    expert, index = 0, tl.program_id(0)
    if counts is not None:
        every = tl.arange(0, BLOCK_EXPERTS)
        programs = tl.cdiv(tl.load(counts + every, every < EXPERTS, 0), BLOCK_TOKENS) * ACROSS
        passed = tl.cumsum(programs) <= index
        expert, index = tl.sum(passed.to(tl.int32)), index - tl.sum(tl.where(passed, programs, 0))
    return expert, index


@triton.jit
def find_tile(
    members: tl.tensor,
    counts: tl.tensor,
    expert: tl.tensor,
    index: tl.tensor,
    tokens: int,
    ACROSS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The rows of `out` that a program has, which of them are valid, and its run of the outputs."""
    count = tokens if counts is None else tl.load(counts + expert)
    down, across = banded(index, tl.cdiv(count, BLOCK_TOKENS), ACROSS)
    pairs = down * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    valid = pairs < count
    if members is not None:
        pairs = tl.load(members + expert * tokens + pairs, valid, 0)
    return pairs, valid, across


@triton.jit(do_not_specialize=["tokens"])
def grouped(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    UP: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A tile of one expert's pairs. `UP` reads tokens instead of pairs, and applies the activation.

    Each program finds its own tile from the counts. Those past the last tile do nothing.
    """
    ACROSS: tl.constexpr = (HEIGHT + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    await_inputs(EARLY)
    expert, index = find_expert(counts, ACROSS, EXPERTS, BLOCK_EXPERTS, BLOCK_TOKENS)
    if expert < EXPERTS:
        pairs, valid, across = find_tile(members, counts, expert, index, tokens, ACROSS, BLOCK_TOKENS)
        pairs, valid, inputs = pairs.to(tl.int64)[:, None], valid[:, None], tl.arange(0, BLOCK_INPUTS)
        outputs = tl.minimum(across * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS), HEIGHT - 1)
        if GATED:
            outputs = _beside_its_gate(outputs, HEIGHT)
        xs = source + (pairs // TOP_K if UP else pairs) * INPUTS + inputs[None, :]
        ws = weight + expert.to(tl.int64) * (HEIGHT * INPUTS) + (outputs[None, :] * INPUTS + inputs[:, None])
        sums = tl.zeros((BLOCK_TOKENS, BLOCK_OUTPUTS), tl.float32)
        for start in range(0, INPUTS, BLOCK_INPUTS):
            if INPUTS % BLOCK_INPUTS:
                x = tl.load(xs + start, valid & (inputs[None, :] < INPUTS - start), 0.0)
                w = tl.load(ws + start, inputs[:, None] < INPUTS - start, 0.0)
            else:
                x, w = tl.load(xs + start, valid, 0.0), tl.load(ws + start)
            sums = tl.dot(x, w, sums, input_precision="ieee")
        if GATED:
            gate, value = tl.split(tl.reshape(sums, (BLOCK_TOKENS, BLOCK_OUTPUTS // 2, 2)))
            sums = silu_gate(gate, value, source.dtype.element_ty)
        elif UP:
            sums = squared_positive(sums)
        WIDTH: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
        columns = across * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :]
        tl.store(out + pairs * WIDTH + columns, sums, valid & (columns < WIDTH))


@triton.jit
def combine(
    source: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add a token's pairs to it by their weights. The row of a pair with no expert was never written."""
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    await_inputs(EARLY)
    if TOP_K == 1:  # as after a low-latency dispatch, where most rows are empty
        inside &= tl.load(experts + token) >= 0
    sums = tl.load(out + token * HIDDEN + columns, inside).to(tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        row = tl.load(source + pair * HIDDEN + columns, inside & (tl.load(experts + pair) >= 0), 0.0)
        sums = tl.fma(row.to(tl.float32), tl.load(shares + pair), sums)
    tl.store(out + token * HIDDEN + columns, sums, inside)


@triton.jit
def up_by_pair(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    GATED: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """For so few tokens that they share no expert: a few rows of one pair, with no grouping before it."""
    pair, rows = tl.program_id(1), tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    rows, columns = weight_rows(rows, HEIGHT, GATED), tl.arange(0, BLOCK_INPUTS)[None, :]
    await_inputs(EARLY)
    expert = tl.load(experts + pair).to(tl.int64)
    if expert >= 0:
        ws = weight + (expert * HEIGHT + rows[:, None]) * INPUTS + columns
        only = tl.arange(0, LEAST_COLUMNS)[:, None] == 0
        xs = source + pair // TOP_K * INPUTS + columns + tl.zeros((LEAST_COLUMNS, 1), tl.int32)
        sums = tl.zeros((BLOCK_OUTPUTS, LEAST_COLUMNS), tl.float32)
        for start in range(0, INPUTS, BLOCK_INPUTS):
            inside = start + columns < INPUTS
            w, x = tl.load(ws + start, inside, 0.0), tl.load(xs + start, only & inside, 0.0)
            sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
        inner = gated_rows(sums, source.dtype.element_ty) if GATED else squared_positive(sums)
        WIDTH: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
        outputs = tl.program_id(0) * inner.shape[0] + tl.arange(0, inner.shape[0])[:, None]
        spare = tl.arange(0, LEAST_COLUMNS)[None, :]
        tl.store(out + pair * WIDTH + outputs + spare, inner, (outputs < WIDTH) & (spare == 0))


@triton.jit
def down_by_token(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    shares: tl.tensor,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The same few rows of all of one token's experts, which are then added to the token as by `combine`.

    One product takes every expert's rows times every pair, since tensor cores have the columns to spare.
    """
    token, first = tl.program_id(1), tl.program_id(0) * BLOCK_OUTPUTS
    stacked, choices = tl.arange(0, BLOCK_K * BLOCK_OUTPUTS)[:, None], tl.arange(0, BLOCK_K)
    owners, rows = stacked // BLOCK_OUTPUTS, tl.minimum(first + stacked % BLOCK_OUTPUTS, HEIGHT - 1)
    columns, outputs = tl.arange(0, BLOCK_INPUTS)[None, :], first + tl.arange(0, BLOCK_OUTPUTS)
    await_inputs(EARLY)
    chosen = tl.load(experts + token * TOP_K + owners, owners < TOP_K, -1)
    out += token * HEIGHT + outputs
    total = tl.load(out, outputs < HEIGHT).to(tl.float32)
    ws = weight + (chosen.to(tl.int64) * HEIGHT + rows) * INPUTS + columns
    xs = source + (token * TOP_K + choices[:, None]) * INPUTS + columns
    sums = tl.zeros((BLOCK_K * BLOCK_OUTPUTS, BLOCK_K), tl.float32)
    for start in range(0, INPUTS, BLOCK_INPUTS):
        inside = start + columns < INPUTS
        w = tl.load(ws + start, (chosen >= 0) & inside, 0.0)
        x = tl.load(xs + start, (choices[:, None] < TOP_K) & inside, 0.0)
        sums = tl.dot(w, tl.trans(x), sums, input_precision="ieee")
    own = tl.where((owners == choices[None, :]) & (chosen >= 0), sums, 0.0).to(source.dtype.element_ty)
    by_choice = tl.sum(tl.reshape(own.to(tl.float32), (BLOCK_K, BLOCK_OUTPUTS, BLOCK_K)), 0)
    for choice in tl.static_range(TOP_K):
        row = tl.sum(tl.where(choices[None, :] == choice, by_choice, 0.0), 1)
        total = tl.fma(row, tl.load(shares + token * TOP_K + choice), total)
    tl.store(out, total, outputs < HEIGHT)
