"""Triton kernels for draft tokens. They read every position from the device, unseen by the host."""

import triton
import triton.language as tl

from baton_runtime.kernels.attention.paged import _accumulate, _earliest, _nothing_seen
from baton_runtime.kernels.launching import await_inputs


@triton.jit(do_not_specialize=["parts"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    part_outs: tl.tensor,
    part_scores: tl.tensor,
    positions: tl.tensor,
    page_starts: tl.tensor,
    pages: tl.tensor,
    parts: int,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    FIRST: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """One of `parts` equal parts of a sequence's keys from FIRST on. `paged.merge` joins them.

    All of its queries, times the heads that share a KV head, are the rows of one tile, so keys are read once.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    part, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    sequence, rows = tl.program_id(1), tl.program_id(2) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    valid, columns = rows < QUERIES * GROUP, tl.arange(0, BLOCK_WIDTH)[None, :]
    tokens, heads = (
        sequence * QUERIES + tl.minimum(rows // GROUP, QUERIES - 1),
        kv_head * GROUP + rows % GROUP,
    )
    inside = valid[:, None] & (columns < WIDTH)
    pages += tl.load(page_starts + sequence)
    await_inputs(EARLY)
    at = tl.load(positions + tokens)
    low, high = tl.minimum(tl.min(at), FIRST), tl.max(at) + 1
    if WINDOW:
        low = tl.maximum(low, _earliest(tl.min(at), WINDOW, CHUNKED))
    size = tl.cdiv(high - low, parts * BLOCK_KEYS) * BLOCK_KEYS
    begin = low + part * size
    q = tl.load(queries + (tokens * STRIDE + heads * WIDTH)[:, None] + columns, inside, 0.0)
    sums, peak, weight = _accumulate(
        q, at, _nothing_seen(BLOCK_ROWS, BLOCK_WIDTH), keys + kv_head * WIDTH, values + kv_head * WIDTH,
        pages, begin, tl.minimum(begin + size, high),
        KV_HEADS, WIDTH, PAGE_SIZE, WINDOW, CHUNKED, SCALE, CAP, BLOCK_KEYS, True,
    )  # fmt: skip
    weight = tl.maximum(weight, 1.0)  # it is less only for a row that saw no key
    out = (tokens * parts + part) * HEADS + heads
    tl.store(part_outs + out[:, None] * WIDTH + columns, sums / weight[:, None], inside)
    tl.store(part_scores + out, peak + tl.log2(weight), valid)


@triton.jit
def look_up(
    history: tl.tensor,
    rows: tl.tensor,
    lasts: tl.tensor,
    out: tl.tensor,
    STRIDE: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """As `spec_decode.ngram.find_matches`, with one program a sequence."""
    sequence = tl.program_id(0)
    tokens, last = history + tl.load(rows + sequence).to(tl.int64) * STRIDE, tl.load(lasts + sequence)
    best = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, last, BLOCK):
        ends = start + tl.arange(0, BLOCK)
        matching, length = ends < last, tl.zeros((BLOCK,), tl.int32)
        for back in tl.static_range(LONGEST):
            earlier = tl.load(tokens + ends - back, (ends >= back) & (ends < last), -1)
            matching &= earlier == tl.load(tokens + last - back, last >= back, -2)
            length += matching.to(tl.int32)
        best = tl.maximum(best, tl.where(ends < last, length * STRIDE + ends, 0))
    tl.store(out + sequence, tl.max(best) % STRIDE)
