"""Triton kernels for MLA, in the terms of `MLAShape`. Scores are kept in base 2.

`cache` is [slots, RANK + ROTARY]. `queries` is [tokens, HEADS, NOPE + ROTARY], with STRIDE between tokens.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.attention.paged import LOG2_E, NO_SCORE
from baton_runtime.kernels.launching import await_inputs

PART_COLUMNS, TILE_COLUMNS = tl.constexpr(6), tl.constexpr(6)


@triton.jit
def _load(rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The first WIDTH values at each of the pointers `rows`, padded with zeros for a matmul."""
    columns = tl.arange(0, _block(WIDTH))[None, :]
    return tl.load(rows[:, None] + columns, valid[:, None] & (columns < WIDTH), 0.0)


@triton.constexpr_function
def _block(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def absorbed(
    absorbed_queries: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    part_outs: tl.tensor,
    part_scores: tl.tensor,
    parts: tl.tensor,
    pages: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    SCALE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Some heads of one query, over one part of its keys.

    A row of `parts` is the query's row in `absorbed_queries` and `out`, its token, where its pages start, the
    part's first and end key, and its row in `part_outs`, or -1 if it is the only part.
    Both matmuls are transposed: Hopper's tensor cores want 64 rows, which the keys have and the heads lack.
    """
    ACROSS: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    part = parts + tl.program_id(0) // ACROSS * PART_COLUMNS
    row, token, begin, end = tl.load(part), tl.load(part + 1), tl.load(part + 3), tl.load(part + 4)
    pages, part_row = pages + tl.load(part + 2), tl.load(part + 5)
    heads = tl.program_id(0) % ACROSS * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    await_inputs(EARLY)
    if begin < end:
        q = tl.trans(_load(absorbed_queries + (row * HEADS + heads) * RANK, heads < HEADS, RANK))
        rotated = queries + token.to(tl.int64) * STRIDE + heads * (NOPE + ROTARY) + NOPE
        q_rotary = tl.trans(_load(rotated, heads < HEADS, ROTARY))
        sums, weights = tl.zeros(q.shape, tl.float32), tl.zeros((BLOCK_KEYS, BLOCK_HEADS), tl.float32)
        peak = tl.full((BLOCK_HEADS,), NO_SCORE, tl.float32)
        # Pages are looked up a tile ahead, or the compiler spends half of the stages on that.
        first = begin + tl.arange(0, BLOCK_KEYS)
        held = tl.load(pages + first // PAGE_SIZE, first < end, 0)
        for start in range(begin, end, BLOCK_KEYS):
            key_rows = start + tl.arange(0, BLOCK_KEYS)
            slots = held.to(tl.int64) * PAGE_SIZE + key_rows % PAGE_SIZE
            held = tl.load(pages + (key_rows + BLOCK_KEYS) // PAGE_SIZE, key_rows + BLOCK_KEYS < end, 0)
            latents = _load(cache + slots * (RANK + ROTARY), key_rows < end, RANK).to(q.dtype)
            k_rotary = _load(cache + slots * (RANK + ROTARY) + RANK, key_rows < end, ROTARY).to(q.dtype)
            scores = tl.dot(
                latents, q, tl.dot(k_rotary, q_rotary, input_precision="ieee"), input_precision="ieee"
            )
            scores = tl.where(key_rows[:, None] < end, scores * (LOG2_E * SCALE), float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 0))
            fade, shares = tl.exp2(peak - new_peak)[None, :], tl.exp2(scores - new_peak[None, :])
            sums = tl.dot(tl.trans(latents), shares.to(q.dtype), sums * fade, input_precision="ieee")
            peak, weights = new_peak, weights * fade + shares
        weight, columns = tl.sum(weights, 0), tl.arange(0, q.shape[0])[:, None]
        inside, offsets = (heads[None, :] < HEADS) & (columns < RANK), heads[None, :] * RANK + columns
        if part_row < 0:
            tl.store(out + row * (HEADS * RANK) + offsets, sums / weight[None, :], inside)
        else:
            tl.store(part_outs + part_row * (HEADS * RANK) + offsets, sums / weight[None, :], inside)
            tl.store(part_scores + part_row * HEADS + heads, peak + tl.log2(weight), heads < HEADS)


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
        k, v = _load(rows, valid, NOPE), _load(rows + NOPE, valid, VALUE)
        k_rotary = _load(rotary_keys + key_rows * (RANK + ROTARY), valid, ROTARY)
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
        q, q_rotary = _load(rows, valid, NOPE), _load(rows + NOPE, valid, ROTARY)
        outs, resumed = out + (tokens * HEADS + head) * VALUE, valid & (tl.load(tile + 5) > 0)
        peak = tl.load(totals + tokens * HEADS + head, resumed, NO_SCORE)
        state = _load(outs, resumed, VALUE).to(tl.float32), peak, resumed.to(tl.float32)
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
