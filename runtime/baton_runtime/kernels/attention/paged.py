"""Paged causal attention in Triton, for decodes, drafts and prompts alike. `columns` describes its work.

`keys` and `values` are [slots, KV_HEADS, WIDTH]. MLA in its absorbed form has no `values`: a slot of `keys`
is WIDTH values, which serve as both, and then a ROTARY key.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention.softmax import (
    NO_SCORE,
    add_to_lanes,
    capped,
    earliest_key,
    ends_segment,
    normalizer,
    score_factor,
    shares_of,
    with_sinks,
)
from baton_runtime.kernels.launching import await_inputs, finish_after_previous, let_next_start

REDO_FLAGS = tl.constexpr(4)  # for each item and KV head


@triton.constexpr_function
def padded(width: int) -> int:
    """As a matmul needs it."""
    return max(16, 1 << (width - 1).bit_length())


@triton.jit
def load_rows(rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The first WIDTH values at each of the pointers `rows`, padded with zeros."""
    columns = tl.arange(0, padded(WIDTH))[None, :]
    return tl.load(rows[:, None] + columns, valid[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def _load_cached(
    rows: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr, DETERMINISTIC: tl.constexpr
) -> tl.tensor:
    x = load_rows(rows, valid, WIDTH)
    if DETERMINISTIC and x.dtype.is_fp8() and tl.bfloat16 == DTYPE:
        # A matmul that sees that its operand came from 8 bits may add in another order. This hides it.
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x.to(DTYPE)], tl.bfloat16, False, 2)
    return x.to(DTYPE)


@triton.jit
def _store_rows(rows: tl.tensor, x: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + columns, x, valid[:, None] & (columns < WIDTH))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Hopper's tensor cores want 64 rows. If `a` has few, the transposed product may have them."""
    if TRANSPOSED:
        sums = tl.trans(tl.dot(tl.trans(b), tl.trans(a), tl.trans(sums), input_precision="ieee"))
    else:
        sums = tl.dot(a, b, sums, input_precision="ieee")
    return sums


@triton.jit
def _fold(total: tl.tuple, part: tl.tuple) -> tl.tuple:
    """Each is sums, weights and their peak. The products are exact, so only the additions round."""
    peak = tl.maximum(total[2], part[2])
    old, new = tl.exp2(total[2] - peak)[:, None], tl.exp2(part[2] - peak)[:, None]
    return total[0] * old + part[0] * new, total[1] * old + part[1] * new, peak


@triton.jit
def _nothing_seen(ROWS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    sums, weights = tl.zeros((ROWS, padded(WIDTH)), tl.float32), tl.zeros((ROWS, LANES), tl.float32)
    return sums, weights, tl.full((ROWS,), NO_SCORE, tl.float32)


@triton.jit
def _result(total: tl.tuple, sinks: tl.tensor, heads: tl.tensor) -> tl.tensor:
    factor = normalizer(total[1])
    if sinks is not None:
        factor = with_sinks(factor, total[2], tl.load(sinks + heads))
    return total[0] * factor[:, None]


@triton.jit(
    do_not_specialize=["capacity"], do_not_specialize_on_alignment=["span", "table", "items", "pages"]
)
def attend(
    queries: tl.tensor,
    absorbed: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    redo: tl.tensor,
    span: tl.tensor,
    table: tl.tensor,
    items: tl.tensor,
    pages: tl.tensor,
    capacity: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    NOPE: tl.constexpr,
    ROTARY: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    DETERMINISTIC: tl.constexpr,
    BESIDE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The programs take the items [span[0], span[1]) in turn. Given `redo`, only those flagged there.

    `queries` has STRIDE between tokens.
    BESIDE runs it at the same time as the launch before it, which must have the same inputs.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    SLOT: tl.constexpr = WIDTH + ROTARY
    FACTOR: tl.constexpr = score_factor(SCALE, CAP)
    if BESIDE:
        let_next_start(EARLY)
    if redo is not None:
        await_inputs(EARLY)
    first, last = tl.load(span) * KV_HEADS, tl.load(span + 1) * KV_HEADS
    for index in range(first + tl.program_id(0), last, tl.num_programs(0)):
        wanted = True
        if redo is not None:
            wanted = tl.max(tl.load(redo + index * REDO_FLAGS + tl.arange(0, REDO_FLAGS))) > 0
        if wanted:
            item, kv_head = items + index // KV_HEADS * col.ITEM_COLUMNS, index % KV_HEADS
            first_row, end_row = tl.load(item + col.FIRST_ROW), tl.load(item + col.END_ROW)
            begin, end = tl.load(item + col.BEGIN), tl.load(item + col.END)
            own_pages, rows = pages + tl.load(item + col.PAGE_START), first_row + tl.arange(0, BLOCK_ROWS)
            valid, query = rows < end_row, tl.minimum(rows, end_row - 1) // GROUP
            heads, tokens = kv_head * GROUP + rows % GROUP, tl.load(table + query).to(tl.int64)
            outputs = tl.load(table + col.OUTPUT * capacity + query).to(tl.int64)
            positions = tl.load(table + col.POSITION * capacity + query)
            earliest = tl.maximum(earliest_key(positions, WINDOW, CHUNKED), begin)
            latest = tl.minimum(positions, end - 1)
            # Pages are looked up a tile ahead, or the compiler spends half of the stages on that.
            aligned, members = begin // BLOCK_KEYS * BLOCK_KEYS, tl.arange(0, BLOCK_KEYS)
            held = tl.load(own_pages + (aligned + members) // PAGE_SIZE, aligned + members < end, 0)
            if not BESIDE:
                await_inputs(EARLY)
            if absorbed is None:
                q = load_rows(queries + tokens * STRIDE + heads * WIDTH, valid, WIDTH)
            else:
                q = load_rows(absorbed + (outputs * HEADS + heads) * WIDTH, valid, WIDTH)
                q_rotary = load_rows(
                    queries + tokens * STRIDE + heads * (NOPE + ROTARY) + NOPE, valid, ROTARY
                )
            total = _nothing_seen(BLOCK_ROWS, WIDTH, LANES)
            sums, weights, peak = _nothing_seen(BLOCK_ROWS, WIDTH, LANES)
            for start in range(aligned, end, BLOCK_KEYS):
                key_rows, following = start + members, start + BLOCK_KEYS
                within = (key_rows if BLOCK_KEYS % PAGE_SIZE else members) % PAGE_SIZE
                # Scaled before the sum, or the compiler takes every row to be aligned like a page.
                offsets = (
                    held.to(tl.int64) * (PAGE_SIZE * KV_HEADS * SLOT) + (within * KV_HEADS + kv_head) * SLOT
                )
                held = tl.load(own_pages + (following + members) // PAGE_SIZE, following + members < end, 0)
                inside = (key_rows - begin).to(tl.uint32) < (end - begin).to(tl.uint32)
                k = _load_cached(keys + offsets, inside, WIDTH, q.dtype, DETERMINISTIC)
                scores = tl.zeros((BLOCK_ROWS, BLOCK_KEYS), tl.float32)
                if absorbed is None:
                    v = _load_cached(values + offsets, inside, WIDTH, q.dtype, DETERMINISTIC)
                else:
                    v, k_rotary = (
                        k,
                        _load_cached(keys + offsets + WIDTH, inside, ROTARY, q.dtype, DETERMINISTIC),
                    )
                    scores = _dot(q_rotary, tl.trans(k_rotary), scores, TRANSPOSED)
                scores = capped(_dot(q, tl.trans(k), scores, TRANSPOSED), SCALE, CAP)
                # Only here is the last tile's product sure to have ended.
                if DETERMINISTIC and ends_segment(start):
                    total = _fold(total, (sums, weights, peak))
                    sums, weights = tl.zeros_like(sums), tl.zeros_like(weights)
                visible = members[None, :] <= (latest - start)[:, None]
                visible &= members[None, :] >= (earliest - start)[:, None]
                scores = tl.where(visible, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.ceil(tl.max(scores, 1) * FACTOR))
                fade, shares = tl.exp2(peak - new_peak)[:, None], shares_of(scores, new_peak, FACTOR, q.dtype)
                sums = _dot(shares.to(q.dtype), v, sums * fade, TRANSPOSED)
                weights, peak = add_to_lanes(weights * fade, shares), new_peak
            if DETERMINISTIC:
                sums, weights, peak = _fold(total, (sums, weights, peak))
            finished = valid
            if parts is not None:
                PART: tl.constexpr = WIDTH + LANES + col.PEAK_COLUMNS
                finished &= tl.load(table + col.PARTS * capacity + query) == 0
                later = tl.load(item + col.SEGMENT) - tl.load(table + col.LEAD * capacity + query)
                part_rows = tl.load(table + col.FIRST_PART * capacity + query) + later
                part, partial = parts + (part_rows * HEADS + heads) * PART, valid & ~finished
                _store_rows(part, sums, partial, WIDTH)
                _store_rows(part + WIDTH, weights, partial, LANES)
                tl.store(part + WIDTH + LANES, peak, partial)
            targets = out + (outputs * HEADS + heads) * WIDTH
            _store_rows(targets, _result((sums, weights, peak), sinks, heads), finished, WIDTH)
    if BESIDE:
        finish_after_previous(EARLY)
    else:
        await_inputs(EARLY)


@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=["table"])
def merge(
    out: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    table: tl.tensor,
    capacity: int,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    AT_ONCE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Add up the parts of one query in order, if it has any."""
    PART: tl.constexpr = WIDTH + LANES + col.PEAK_COLUMNS
    query, heads = tl.program_id(0), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    heads = tl.minimum(heads, HEADS - 1)
    count, first = (
        tl.load(table + col.PARTS * capacity + query),
        tl.load(table + col.FIRST_PART * capacity + query),
    )
    output = tl.load(table + col.OUTPUT * capacity + query).to(tl.int64)
    await_inputs(EARLY)
    if count > 0:
        total = _nothing_seen(BLOCK_HEADS, WIDTH, LANES)
        for start in range(0, count, AT_ONCE):
            loaded: tl.tuple = ()
            for index in tl.static_range(AT_ONCE):  # all loads first, so that they wait together
                part = parts + ((first + start + index) * HEADS + heads) * PART
                valid = (heads < HEADS) & (start + index < count)
                peak = tl.load(part + WIDTH + LANES, valid, NO_SCORE)
                loaded += ((load_rows(part, valid, WIDTH), load_rows(part + WIDTH, valid, LANES), peak),)
            for index in tl.static_range(AT_ONCE):
                total = _fold(total, loaded[index])
        targets = out + (output * HEADS + heads) * WIDTH
        _store_rows(targets, _result(total, sinks, heads), heads < HEADS, WIDTH)
