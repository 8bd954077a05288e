"""The Triton kernel for MLA in its expanded form, in the terms of `MLAShape`. Scores are in base 2.

`latents` is [rows, RANK + ROTARY]. `queries` is [tokens, HEADS, NOPE + ROTARY], with STRIDE between tokens.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.attention.paged import load_rows
from baton_runtime.kernels.attention.softmax import LOG2_E, NO_SCORE

TILE_COLUMNS = tl.constexpr(6)


@triton.jit
def _accumulate(
    q: tl.tensor,
    q_rotary: tl.tensor,
    own_rows: tl.tensor,
    state: tl.tuple,
    keys: tl.tensor,
    rotary_keys: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the rows [begin, end) into the running softmax of queries that see no row after `own_rows`."""
    sums, peak, weight = state
    for start in range(begin, end, BLOCK_KEYS):
        key_rows = start + tl.arange(0, BLOCK_KEYS)
        valid = key_rows < end if MASKED else tl.full((BLOCK_KEYS,), 1, tl.int1)
        rows = keys + key_rows.to(tl.int64) * (HEADS * (NOPE + VALUE))
        k, v = load_rows(rows, valid, NOPE), load_rows(rows + NOPE, valid, VALUE)
        k_rotary = load_rows(rotary_keys + key_rows * (RANK + ROTARY), valid, ROTARY)
        scores = tl.dot(q_rotary, tl.trans(k_rotary), input_precision="ieee")
        scores = tl.dot(q, tl.trans(k), scores, input_precision="ieee")
        if MASKED:
            scores = tl.where(
                valid[None, :] & (key_rows[None, :] <= own_rows[:, None]), scores, float("-inf")
            )
        new_peak = tl.maximum(peak, tl.max(scores, 1) * (LOG2_E * SCALE))
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores * (LOG2_E * SCALE) - new_peak[:, None])
        sums = tl.dot(shares.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
    return sums, peak, weight


@triton.jit
def expanded(
    queries: tl.tensor,
    keys: tl.tensor,
    latents: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    tiles: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """One head and tile of queries, over rows of `latents` and their `keys`: [rows, HEADS, NOPE + VALUE].

    A row of `tiles` is the first token, the number of queries, the first and end row, the row that the first
    query's own key has or would have, and whether `out` and `totals` already hold what earlier keys gave.
    """
    tile, head = tiles + tl.program_id(0) // HEADS * TILE_COLUMNS, tl.program_id(0) % HEADS
    count, begin, end, own = tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4)
    if count > 0:
        members = tl.arange(0, BLOCK_QUERIES)
        tokens, valid = (tl.load(tile) + members).to(tl.int64), members < count
        rows = queries + tokens * STRIDE + head * (NOPE + ROTARY)
        q, q_rotary = load_rows(rows, valid, NOPE), load_rows(rows + NOPE, valid, ROTARY)
        outs, resumed = out + (tokens * HEADS + head) * VALUE, valid & (tl.load(tile + 5) > 0)
        peak = tl.load(totals + tokens * HEADS + head, resumed, NO_SCORE)
        state = load_rows(outs, resumed, VALUE).to(tl.float32), peak, resumed.to(tl.float32)
        keys += head * (NOPE + VALUE)
        masked_from = begin + (tl.minimum(own, end) - begin) // BLOCK_KEYS * BLOCK_KEYS
        state = _accumulate(
            q, q_rotary, own + members, state, keys, latents + RANK, begin, masked_from,
            HEADS, RANK, NOPE, ROTARY, VALUE, SCALE, BLOCK_KEYS, False,
        )  # fmt: skip
        sums, peak, weight = _accumulate(
            q, q_rotary, own + members, state, keys, latents + RANK, masked_from, end,
            HEADS, RANK, NOPE, ROTARY, VALUE, SCALE, BLOCK_KEYS, True,
        )  # fmt: skip
        columns = tl.arange(0, sums.shape[1])[None, :]
        tl.store(outs[:, None] + columns, sums / weight[:, None], valid[:, None] & (columns < VALUE))
        tl.store(totals + tokens * HEADS + head, peak + tl.log2(weight), valid)
