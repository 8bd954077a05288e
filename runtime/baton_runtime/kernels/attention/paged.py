"""Paged causal attention in Triton. Scores are kept in base 2.

A sequence's keys lie in `pages[page_starts[sequence]:]`; `keys` and `values` are [slots, KV_HEADS, WIDTH].
A WINDOW or a CAP of 0 is none. A CHUNKED window begins at a multiple of its size.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row that sees nothing in a tile gives no NaN.
NO_SCORE = tl.constexpr(-1e30)


@triton.jit
def _earliest(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first key that a query sees."""
    return position // WINDOW * WINDOW if CHUNKED else tl.maximum(position - WINDOW + 1, 0)


@triton.jit
def _accumulate(
    q: tl.tensor,
    positions: tl.tensor,
    state: tl.tuple,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Fold the keys [begin, end) into the running softmax of the queries at `positions`."""
    sums, peak, weight = state
    columns = tl.arange(0, q.shape[1])[None, :]
    for start in range(begin, end, BLOCK_KEYS):
        key_rows = start + tl.arange(0, BLOCK_KEYS)
        clamped = tl.minimum(key_rows, end - 1)
        slots = tl.load(pages + clamped // PAGE_SIZE).to(tl.int64) * PAGE_SIZE + clamped % PAGE_SIZE
        offsets = slots[:, None] * (KV_HEADS * WIDTH) + columns
        k = tl.load(keys + offsets, columns < WIDTH, 0.0).to(q.dtype)
        v = tl.load(values + offsets, columns < WIDTH, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if CAP > 0:
            scores = CAP * LOG2_E * (2 * tl.sigmoid(scores * (2 * SCALE / CAP)) - 1)
        else:
            scores *= LOG2_E * SCALE
        if MASKED:
            visible = (key_rows[None, :] <= positions[:, None]) & (key_rows[None, :] < end)
            if WINDOW:
                visible &= key_rows[None, :] >= _earliest(positions, WINDOW, CHUNKED)[:, None]
            scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
        sums = tl.dot(shares.to(v.dtype), v, sums * fade[:, None], input_precision="ieee")
        peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
    return sums, peak, weight


@triton.jit
def _nothing_seen(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((QUERIES,), tl.float32)
    return tl.zeros((QUERIES, WIDTH), tl.float32), zeros + NO_SCORE, zeros


@triton.jit
def decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    part_outs: tl.tensor,
    part_scores: tl.tensor,
    parts: tl.tensor,
    page_starts: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One part of one sequence's keys, for the heads that share a KV head.

    A row of `parts` is the sequence, the part's first and end key, and whether it is the sequence's only one.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, begin = tl.load(parts + 4 * part), tl.load(parts + 4 * part + 1)
    end, alone = tl.load(parts + 4 * part + 2), tl.load(parts + 4 * part + 3)
    pages += tl.load(page_starts + sequence)
    positions = tl.zeros((BLOCK_HEADS,), tl.int32) + tl.load(lengths + sequence) - 1
    await_inputs(EARLY)
    if begin < end:
        members, columns = tl.arange(0, BLOCK_HEADS), tl.arange(0, BLOCK_WIDTH)[None, :]
        heads = kv_head * GROUP + members
        inside, offsets = (members[:, None] < GROUP) & (columns < WIDTH), heads[:, None] * WIDTH + columns
        q = tl.load(queries + sequence * STRIDE + offsets, inside, 0.0)
        sums, peak, weight = _accumulate(
            q, positions, _nothing_seen(BLOCK_HEADS, BLOCK_WIDTH), keys + kv_head * WIDTH,
            values + kv_head * WIDTH, pages, begin, end,
            KV_HEADS, WIDTH, PAGE_SIZE, WINDOW, CHUNKED, SCALE, CAP, BLOCK_KEYS, True,
        )  # fmt: skip
        result = sums / weight[:, None]
        if alone:
            tl.store(out + sequence * (HEADS * WIDTH) + offsets, result, inside)
        else:
            tl.store(part_outs + part * (HEADS * WIDTH) + offsets, result, inside)
            tl.store(part_scores + part * HEADS + heads, peak + tl.log2(weight), members < GROUP)


@triton.jit
def merge(
    out: tl.tensor,
    part_outs: tl.tensor,
    part_scores: tl.tensor,
    part_starts: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Join the parts of one sequence, if it has several."""
    sequence = tl.program_id(0)
    first, end = tl.load(part_starts + sequence), tl.load(part_starts + sequence + 1)
    await_inputs(EARLY)
    if end - first > 1:
        heads = tl.minimum(tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), HEADS - 1)
        columns = tl.arange(0, BLOCK_WIDTH)
        sums, peak, weight = _nothing_seen(BLOCK_HEADS, BLOCK_WIDTH)
        for start in range(first, end, BLOCK_PARTS):
            parts = start + tl.arange(0, BLOCK_PARTS)[None, :]
            rows = tl.minimum(parts, end - 1) * HEADS + heads[:, None]
            scores = tl.where(parts < end, tl.load(part_scores + rows), float("-inf"))
            outs = tl.load(
                part_outs + rows[:, :, None] * WIDTH + columns, columns[None, None, :] < WIDTH, 0.0
            )
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            fade, shares = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
            sums = sums * fade[:, None] + tl.sum(outs * shares[:, :, None], 1)
            peak, weight = new_peak, weight * fade + tl.sum(shares, 1)
        offsets = (sequence * HEADS + heads[:, None]) * WIDTH + columns[None, :]
        tl.store(out + offsets, sums / weight[:, None], columns[None, :] < WIDTH)


@triton.jit
def extend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    tiles: tl.tensor,
    query_starts: tl.tensor,
    page_starts: tl.tensor,
    lengths: tl.tensor,
    pages: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    """One head and one tile of queries, over their sequence's prefix and themselves.

    A row of `tiles` is the sequence, and the tile's first and end query within it.
    """
    tile, head = tiles + tl.program_id(0) // HEADS * 3, tl.program_id(0) % HEADS
    sequence, row = tl.load(tile), tl.load(tile + 1)
    if row < tl.load(tile + 2):
        start = tl.load(query_starts + sequence)
        count, length = tl.load(query_starts + sequence + 1) - start, tl.load(lengths + sequence)
        rows, columns = row + tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK_WIDTH)[None, :]
        tokens, inside = (start + rows[:, None]).to(tl.int64), (rows[:, None] < count) & (columns < WIDTH)
        q = tl.load(queries + tokens * STRIDE + head * WIDTH + columns, inside, 0.0)
        positions, lowest = tl.minimum(length - count + rows, length - 1), length - count + row
        shift = head // (HEADS // KV_HEADS) * WIDTH
        pages += tl.load(page_starts + sequence)
        state = _nothing_seen(BLOCK_QUERIES, BLOCK_WIDTH)
        if WINDOW:
            masked_from = _earliest(lowest, WINDOW, CHUNKED)
        else:
            masked_from = lowest // BLOCK_KEYS * BLOCK_KEYS
            state = _accumulate(
                q, positions, state, keys + shift, values + shift, pages, 0, masked_from,
                KV_HEADS, WIDTH, PAGE_SIZE, WINDOW, CHUNKED, SCALE, CAP, BLOCK_KEYS, False,
            )  # fmt: skip
        sums, _, weight = _accumulate(
            q, positions, state, keys + shift, values + shift, pages,
            masked_from, tl.minimum(lowest + BLOCK_QUERIES, length),
            KV_HEADS, WIDTH, PAGE_SIZE, WINDOW, CHUNKED, SCALE, CAP, BLOCK_KEYS, True,
        )  # fmt: skip
        tl.store(out + (tokens * HEADS + head) * WIDTH + columns, sums / weight[:, None], inside)
