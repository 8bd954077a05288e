"""Triton kernels for an MLP's gate, RoPE and KV copies. They compute in float32 and round once."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.quantized.matrix import LARGEST

HEADS_PER_PROGRAM = 8
GELU_SLOPE = tl.constexpr(1.5957691216057308)  # 2 * sqrt(2 / pi), as (1 + tanh(x)) / 2 is sigmoid(2 * x)
LARGEST_FP8 = tl.constexpr(LARGEST["fp8"])


@triton.jit
def apply_gate(
    source: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64) * WIDTH, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    await_inputs(EARLY)
    gate = tl.load(source + 2 * row + columns, inside).to(tl.float32)
    value = tl.load(source + 2 * row + WIDTH + columns, inside).to(tl.float32)
    opening = tl.sigmoid((gate + 0.044715 * gate * gate * gate) * GELU_SLOPE if GELU else gate)
    tl.store(out + row + columns, gate * opening * value, inside)


@triton.jit
def _cached(x: tl.tensor, scale: float | None) -> tl.tensor:
    """What is stored for `x`. Only an FP8 cache has a scale."""
    if scale is not None:
        x = tl.clamp(x.to(tl.float32) * (1 / scale), -LARGEST_FP8, LARGEST_FP8, tl.PropagateNan.ALL)
    return x


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: float,
    key_scale: float | None,
    value_scale: float | None,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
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
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ROTARY + columns
    if ROTARY == WIDTH and not INTERLEAVED:
        cos, sin = tl.load(angles, in_half), tl.load(angles + HALF, in_half)
        apart: tl.constexpr = HALF
    else:  # the values past ROTARY are paired up too, and rotated by no angle
        rotates = columns < ROTARY // 2
        cos, sin = tl.load(angles, rotates, 1.0), tl.load(angles + ROTARY // 2, rotates, 0.0)
        if INTERLEAVED:
            columns, apart = 2 * columns, 1
        else:
            columns = tl.where(rotates, columns, columns + ROTARY // 2)
            apart = tl.where(rotates, ROTARY // 2, HALF - ROTARY // 2)
    cached = (tl.load(slots + token).to(tl.int64) * KV_HEADS + heads - HEADS) * WIDTH + columns
    if q_gain is not None:
        low_gain = tl.where(is_query, tl.load(q_gain + columns, in_half), tl.load(k_gain + columns, in_half))
        upper = apart + columns
        high_gain = tl.where(is_query, tl.load(q_gain + upper, in_half), tl.load(k_gain + upper, in_half))

    await_inputs(EARLY)
    source = qkv + token * STRIDE + heads * WIDTH + columns
    low, high = (
        tl.load(source, inside, 0.0).to(tl.float32),
        tl.load(source + apart, inside, 0.0).to(tl.float32),
    )
    value = source + KV_HEADS * WIDTH
    value_low, value_high = tl.load(value, is_key), tl.load(value + apart, is_key)
    if q_gain is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + eps)
        low, high = low * scale * low_gain.to(tl.float32), high * scale * high_gain.to(tl.float32)
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(source, low, is_query)
    tl.store(source + apart, high, is_query)
    tl.store(keys + cached, _cached(low, key_scale), is_key)
    tl.store(keys + cached + apart, _cached(high, key_scale), is_key)
    tl.store(values + cached, _cached(value_low, value_scale), is_key)
    tl.store(values + cached + apart, _cached(value_high, value_scale), is_key)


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


@triton.jit
def _rotate(
    source: tl.tensor,
    target: tl.tensor,
    valid: tl.tensor,
    angles: tl.tensor,
    scale: float | None,
    ROTARY: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """`source`, `target` and `valid` are [rows, 1]."""
    HALF: tl.constexpr = ROTARY // 2
    half = tl.arange(0, BLOCK_HALF)[None, :]
    cos, sin = tl.load(angles + half, half < HALF), tl.load(angles + HALF + half, half < HALF)
    if INTERLEAVED:
        columns = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        x = tl.load(source + columns, valid & (columns < ROTARY)).to(tl.float32)
        low, high = tl.split(tl.reshape(x, (x.shape[0], BLOCK_HALF, 2)))
        rotated = tl.interleave(low * cos - high * sin, high * cos + low * sin)
        tl.store(target + columns, _cached(rotated, scale), valid & (columns < ROTARY))
    else:
        inside = valid & (half < HALF)
        low = tl.load(source + half, inside).to(tl.float32)
        high = tl.load(source + HALF + half, inside).to(tl.float32)
        tl.store(target + half, _cached(low * cos - high * sin, scale), inside)
        tl.store(target + HALF + half, _cached(high * cos + low * sin, scale), inside)


@triton.jit
def rotate_and_store_mla(
    queries: tl.tensor,
    latents: tl.tensor,
    gain: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    eps: float,
    scale: float | None,
    QUERY_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    ANGLE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A token's first program takes its latent, and the others some query heads each."""
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token).to(tl.int64) * ANGLE_STRIDE
    cache += tl.load(slots + token).to(tl.int64) * (RANK + ROTARY)
    await_inputs(EARLY)
    if tl.program_id(1) == 0:
        source, columns = latents + token * LATENT_STRIDE, tl.arange(0, BLOCK_RANK)
        x = tl.load(source + columns, columns < RANK, 0.0).to(tl.float32)
        gains = tl.load(gain + columns, columns < RANK).to(tl.float32)
        key = tl.full((1, 1), RANK, tl.int32)
        _rotate(source + key, cache + key, key > 0, angles, scale, ROTARY, BLOCK_HALF, INTERLEAVED)
        tl.store(
            cache + columns, _cached(x * tl.rsqrt(tl.sum(x * x) / RANK + eps) * gains, scale), columns < RANK
        )
    else:
        heads = (tl.program_id(1) - 1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
        ends = queries + token * QUERY_STRIDE + heads * WIDTH + (WIDTH - ROTARY)
        _rotate(ends, ends, heads < HEADS, angles, None, ROTARY, BLOCK_HALF, INTERLEAVED)
