"""Triton kernels that gate or activate a tensor in place. They compute in float32 and round once."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs


@triton.jit
def silu_gate(gate: tl.tensor, value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Both are rounded first, as they are where a LoRA update comes between the matmul and the gate."""
    gate, value = gate.to(DTYPE).to(tl.float32), value.to(DTYPE).to(tl.float32)
    return gate * tl.sigmoid(gate) * value


@triton.jit
def squared_positive(x: tl.tensor) -> tl.tensor:
    positive = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
    return positive * positive


@triton.jit
def relu_squared(x: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x += tl.program_id(0).to(tl.int64) * WIDTH + columns
    await_inputs(EARLY)
    tl.store(x, squared_positive(tl.load(x, columns < WIDTH).to(tl.float32)), columns < WIDTH)


@triton.jit
def sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    gate_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    x += token * WIDTH + columns
    await_inputs(EARLY)
    opening = tl.sigmoid(tl.load(gate + token * gate_stride + columns, inside).to(tl.float32))
    tl.store(x, tl.load(x, inside).to(tl.float32) * opening, inside)


@triton.jit
def token_gate(
    x: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token, columns, inputs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_INPUTS)
    weights = tl.load(weight + inputs, inputs < INPUTS, 0.0).to(tl.float32)
    x += token * WIDTH + columns
    await_inputs(EARLY)
    values = tl.load(x, columns < WIDTH).to(tl.float32)
    logit = tl.sum(weights * tl.load(source + token * INPUTS + inputs, inputs < INPUTS, 0.0).to(tl.float32))
    tl.store(x, values / (1 + tl.exp(-logit)), columns < WIDTH)


@triton.jit
def gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    gain: tl.tensor,
    eps: float,
    gate_stride: int,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    OWN_GAINS: tl.constexpr,
    SIGMOID: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes `ROWS` groups of one token. Without `OWN_GAINS`, all groups have the same ones."""
    token, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    starts = (tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]) * GROUP
    columns, inside = starts + within, (starts < WIDTH) & (within < GROUP)
    if OWN_GAINS:
        gains = tl.load(gain + columns, inside).to(tl.float32)
    else:
        gains = tl.load(gain + within, within < GROUP).to(tl.float32)
    x += token * WIDTH + columns
    await_inputs(EARLY)
    values = tl.load(x, inside, 0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + columns, inside, 0.0).to(tl.float32)
    opening = tl.sigmoid(gates) if SIGMOID else gates * tl.sigmoid(gates)
    gated = values * opening
    measured = gated if GATE_FIRST else values
    tl.store(
        x, gated * tl.rsqrt(tl.sum(measured * measured, 1, keep_dims=True) / GROUP + eps) * gains, inside
    )
