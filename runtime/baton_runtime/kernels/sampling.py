"""The Triton sampling kernel: no sort, and one program a sequence. `Kernels.sample` defines the result.

Logits are compared as `_key`s: integers in the same order, so that "the next larger" is plus one.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs
from baton_runtime.protocol.non_finite import NON_FINITE_TOKEN

LOWEST = tl.constexpr(-(2**31))
HIGHEST = tl.constexpr(2**31 - 1)
NON_FINITE = tl.constexpr(NON_FINITE_TOKEN)


@triton.jit
def sample(
    logits: tl.tensor,
    settings: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    sequence = tl.program_id(0)
    row, mine = logits + sequence.to(tl.int64) * VOCAB, settings + sequence * COLUMNS
    temperature = tl.load(mine).to(tl.float32, bitcast=True)
    await_inputs(EARLY)
    floor = tl.full((), LOWEST, tl.int32)
    token = _draw(row, floor, 0.0, 1.0, None, None, VOCAB, BLOCK)
    peak = tl.load(row + token).to(tl.float32)
    sound = peak < float("inf")
    if sound & (temperature > 0):
        top_p, top_k = tl.load(mine + 1).to(tl.float32, bitcast=True), tl.load(mine + 2)
        low, high = tl.load(mine + 3).to(tl.uint32), tl.load(mine + 4).to(tl.uint32)
        first = _mix(low + _mix((tl.load(positions + sequence) + 1).to(tl.uint32)))
        second = _mix(high ^ first)
        scale = 1.0 / temperature
        if (top_k > 0) & (top_k < VOCAB):
            floor = _kth_largest(row, top_k, _key(peak), VOCAB, BLOCK)
        token = _draw(row, floor, peak, scale, first, second, VOCAB, BLOCK)
        rejected, above = top_p < 1, floor
        while rejected:
            above = _key(tl.load(row + token).to(tl.float32))
            total, likelier = _weigh(row, floor, above, peak, scale, VOCAB, BLOCK)
            rejected = (likelier > 0) & (likelier >= top_p * total)
            if rejected:
                token = _draw(row, above + 1, peak, scale, first, second, VOCAB, BLOCK)
    tl.store(out + sequence, tl.where(sound, token, NON_FINITE))


@triton.jit
def _key(x: tl.tensor) -> tl.tensor:
    bits = x.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & HIGHEST)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def _load(row: tl.tensor, tokens: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    return tl.load(row + tokens, tokens < VOCAB, float("-inf")).to(tl.float32)


@triton.jit
def _draw(
    row: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The best token from `floor` up, with noise if its two seeds are given. Ties go to the lowest id."""
    best, where = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        tokens = start + tl.arange(0, BLOCK)
        score = _load(row, tokens, VOCAB)
        if first is None:
            score = tl.where(score == score, score, float("inf"))  # so that the caller sees a NaN
        else:
            bits = _mix(_mix(tokens.to(tl.uint32) ^ first) + second)
            noise = -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) / 8388608))
            score = tl.where(_key(score) >= floor, (score - peak) * scale + noise, float("-inf"))
        where = tl.where(score > best, tokens, where)
        best = tl.where(score > best, score, best)
    return tl.min(tl.where(best == tl.max(best), where, VOCAB - 1))


@triton.jit
def _weigh(
    row: tl.tensor,
    floor: tl.tensor,
    above: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The weight of the tokens from `floor` up, and of those over `above`."""
    total, likelier = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
        x = _load(row, start + tl.arange(0, BLOCK), VOCAB)
        weight, key = tl.exp((x - peak) * scale), _key(x)
        total += tl.where(key >= floor, weight, 0.0)
        likelier += tl.where(key > above, weight, 0.0)
    # As integers, since the order of `tl.sum` follows the logits' type, which other requests can change.
    total, likelier = tl.sum((total * 2.0**40).to(tl.int64)), tl.sum((likelier * 2.0**40).to(tl.int64))
    return total.to(tl.float32), likelier.to(tl.float32)


@triton.jit
def _kth_largest(
    row: tl.tensor, k: tl.tensor, high: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Bisection that moves its bounds to keys that occur, so it needs fewer passes than a key has bits."""
    low = tl.full((), LOWEST, tl.int32)
    while low < high:
        middle = ((low.to(tl.int64) + high.to(tl.int64) + 1) >> 1).to(tl.int32)
        count = tl.zeros((BLOCK,), tl.int32)
        least_over, most_under = tl.full((BLOCK,), HIGHEST, tl.int32), tl.full((BLOCK,), LOWEST, tl.int32)
        for start in tl.range(0, VOCAB, BLOCK, num_stages=3):
            key = _key(_load(row, start + tl.arange(0, BLOCK), VOCAB))
            over = key >= middle
            count += over.to(tl.int32)
            least_over = tl.minimum(least_over, tl.where(over, key, HIGHEST))
            most_under = tl.maximum(most_under, tl.where(over, LOWEST, key))
        found = tl.sum(count)
        low = tl.where(found >= k, tl.min(least_over), low)
        high = tl.where(found > k, high, tl.where(found == k, low, tl.max(most_under)))
    return low
