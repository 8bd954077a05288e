"""Triton kernels for draft tokens. They read every position from the device, unseen by the host."""

import triton
import triton.language as tl

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention.softmax import SMALLEST_SEGMENT, earliest_key


@triton.jit(
    do_not_specialize=["count", "queries", "fair_items", "most_parts", "rows", "first"],
    do_not_specialize_on_alignment=["positions", "page_starts", "table", "items"],
)
def divide(
    positions: tl.tensor,
    page_starts: tl.tensor,
    segments: tl.tensor,
    boundaries: tl.tensor,
    spans: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    count: int,
    queries: int,
    fair_items: int,
    most_parts: int,
    rows: int,
    first: int,
    GROUP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one sequence's part of the work for `paged.attend`, divided much as `work.divide_decodes` would.

    positions: [count, queries]. `segments` has the number of the one that each smallest segment lies in. A
    sequence's queries are the rows of the same tiles, so its keys are read once.
    """
    sequence, every = tl.program_id(0), tl.arange(0, BLOCK)
    exists, tiles = every < count, tl.cdiv(queries * GROUP, rows)
    lowest = tl.load(positions + every * queries, exists, 0)
    ends = tl.load(positions + every * queries + queries - 1, exists, -1) + 1
    begins = tl.maximum(tl.minimum(lowest, first), earliest_key(lowest, WINDOW, CHUNKED))
    total = tl.sum(ends - begins)
    fair = total // fair_items * tiles
    fair_ends = begins + tl.where(4 * tl.sum(tl.maximum(ends - begins - fair, 0)) > total, fair // 4, fair)
    lasts = tl.load(segments + (ends - 1) // SMALLEST_SEGMENT, exists, 0)
    leads = tl.load(segments + fair_ends // SMALLEST_SEGMENT, fair_ends < ends, 0) - 1
    leads = tl.where(
        fair_ends < ends, tl.maximum(leads, tl.load(segments + begins // SMALLEST_SEGMENT)), lasts
    )
    if tl.sum(tl.where(exists, lasts - leads + 1, 0)) * queries > most_parts:
        leads = tl.maximum(leads, lasts + 1 - most_parts // (count * queries))
    counts, own = lasts - leads + 1, every == sequence
    earlier, parts = tl.sum(tl.where(every < sequence, counts, 0)), tl.sum(tl.where(own, counts, 0))
    lead, begin, end = (
        tl.sum(tl.where(own, leads, 0)),
        tl.sum(tl.where(own, begins, 0)),
        tl.sum(tl.where(own, ends, 0)),
    )
    if sequence == count - 1:
        tl.store(spans + every, tl.where(every > 0, (earlier + parts) * tiles, 0), every < 3)

    tokens, capacity, is_query = sequence * queries + every, count * queries, every < queries
    tl.store(table + col.TOKEN * capacity + tokens, tokens, is_query)
    tl.store(table + col.OUTPUT * capacity + tokens, tokens, is_query)
    tl.store(table + col.POSITION * capacity + tokens, tl.load(positions + tokens, is_query), is_query)
    tl.store(table + col.PARTS * capacity + tokens, tl.where(parts > 1, parts, 0), is_query)
    tl.store(table + col.FIRST_PART * capacity + tokens, earlier * queries + every * parts, is_query)
    tl.store(table + col.LEAD * capacity + tokens, lead, is_query)

    for start in range(0, parts * tiles, BLOCK):
        index = start + every
        item, inside = items + (earlier * tiles + index) * col.ITEM_COLUMNS, index < parts * tiles
        segment, first_row = lead + index // tiles, sequence * queries * GROUP + index % tiles * rows
        tl.store(item + col.FIRST_ROW, first_row, inside)
        tl.store(item + col.END_ROW, tl.minimum(first_row + rows, (sequence + 1) * queries * GROUP), inside)
        tl.store(item + col.PAGE_START, tl.load(page_starts + sequence), inside)
        tl.store(
            item + col.BEGIN, tl.where(segment == lead, begin, tl.load(boundaries + segment, inside)), inside
        )
        tl.store(item + col.END, tl.minimum(tl.load(boundaries + segment + 1, inside), end), inside)
        tl.store(item + col.SEGMENT, segment, inside)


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
