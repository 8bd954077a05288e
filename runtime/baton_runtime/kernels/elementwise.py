"""Triton kernels for the work between the matrix products. They compute in float32 and round once."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs

HEADS_PER_PROGRAM = 8


@triton.jit
def rms_norm(
    source: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, offsets = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, inside).to(tl.float32)
    await_inputs(EARLY)
    x = tl.load(source + offsets, inside, 0.0).to(tl.float32)
    tl.store(out + offsets, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, inside)


@triton.jit
def silu_gate(
    source: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(EARLY)
    gate = tl.load(source + 2 * row + columns, inside).to(tl.float32)
    value = tl.load(source + 2 * row + WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row + columns, gate * tl.sigmoid(gate) * value, inside)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes some query or key heads of one token, and with each key head its value head."""
    HALF: tl.constexpr = WIDTH // 2
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    in_half = columns < HALF
    inside = (heads < HEADS + KV_HEADS) & in_half
    is_query, is_key = inside & (heads < HEADS), inside & (heads >= HEADS)
    angles = rotations + tl.load(positions + token).to(tl.int64) * WIDTH + columns
    cos, sin = tl.load(angles, in_half), tl.load(angles + HALF, in_half)
    cached = (tl.load(slots + token).to(tl.int64) * KV_HEADS + heads - HEADS) * WIDTH + columns
    if q_gain is not None:
        low_gain = tl.where(is_query, tl.load(q_gain + columns, in_half), tl.load(k_gain + columns, in_half))
        upper = HALF + columns
        high_gain = tl.where(is_query, tl.load(q_gain + upper, in_half), tl.load(k_gain + upper, in_half))

    await_inputs(EARLY)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * WIDTH + columns
    low, high = (
        tl.load(source, inside, 0.0).to(tl.float32),
        tl.load(source + HALF, inside, 0.0).to(tl.float32),
    )
    value = source + KV_HEADS * WIDTH
    value_low, value_high = tl.load(value, is_key), tl.load(value + HALF, is_key)
    if q_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        low, high = low * scale * low_gain.to(tl.float32), high * scale * high_gain.to(tl.float32)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(source, low, is_query)
    tl.store(source + HALF, high, is_query)
    tl.store(keys + cached, low, is_key)
    tl.store(keys + cached + HALF, high, is_key)
    tl.store(values + cached, value_low, is_key)
    tl.store(values + cached + HALF, value_high, is_key)


@triton.jit(do_not_specialize=["pool_slots"])
def copy_slots(
    pool: tl.tensor,
    slots: tl.tensor,
    packed: tl.tensor,
    pool_slots: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    INTO_POOL: tl.constexpr,
) -> None:
    token, layer = tl.program_id(0), tl.program_id(1).to(tl.int64)
    pool += (layer * pool_slots + tl.load(slots + token)) * WIDTH
    packed += (layer * tl.num_programs(0) + token) * WIDTH
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        if INTO_POOL:
            tl.store(pool + columns, tl.load(packed + columns, columns < WIDTH), columns < WIDTH)
        else:
            tl.store(packed + columns, tl.load(pool + columns, columns < WIDTH), columns < WIDTH)
