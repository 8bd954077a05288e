"""Attention for decodes and drafts on Hopper, in Gluon, with the items and the bits of `paged.attend`.

The fetching warps run on into the next item, so memory stays busy however short the items are. Tensor cores
take 64 rows anyway, so items that several sequences share cost no more than others, and need no launch of
their own.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention.hopper import (
    LANES,
    ROWS,
    STAGES,
    add_shares,
    fetch,
    job_of,
    new_ring,
    turns_of,
    visible_only,
)
from baton_runtime.kernels.attention.softmax import (
    NO_SCORE,
    capped,
    earliest_key,
    ends_segment,
    normalizer,
    score_factor,
    shares_of,
    with_sinks,
)
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.rings import SWIZZLED, release

KEYS = gl.constexpr(64)
MEMORY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _zero_outside(tile: gl.shared_memory_descriptor, begin: gl.tensor, end: gl.tensor) -> None:
    """The rest of a page may hold another request's NaN, which no share of zero removes."""
    members = gl.arange(0, KEYS, gl.SliceLayout(1, MEMORY))[:, None]
    tile.store(gl.where((members >= begin) & (members < end), tile.load(MEMORY), 0.0))
    fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def _fold(total: gl.tuple, sums: gl.tensor, weights: gl.tensor, peak: gl.tensor) -> gl.tuple:
    fade = gl.exp2(total[2] - peak)
    return total[0] * _column(fade, sums) + sums, total[1] * _column(fade, weights) + weights, peak


@gluon.jit
def _column(by_row: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(by_row, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _store_rows(rows: gl.tensor, x: gl.tensor, valid: gl.tensor) -> None:
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    gl.store(_column(rows, x) + columns, x, _column(valid, x))


@gluon.jit
def _attend(
    given: gl.tuple,
    sinks: gl.tensor,
    q_tile: gl.shared_memory_descriptor,
    key_ring: gl.tuple,
    value_ring: gl.tuple,
    STRIDE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WINDOW: gl.constexpr,
    CHUNKED: gl.constexpr,
    SCALE: gl.constexpr,
    CAP: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    queries, out, parts, jobs, table, items, capacity = given
    key_tiles, keys_ready, keys_free = key_ring
    value_tiles, values_ready, values_free = value_ring
    GROUP: gl.constexpr = HEADS // KV_HEADS
    WIDTH: gl.constexpr = q_tile.shape[1]
    FACTOR: gl.constexpr = score_factor(SCALE, CAP)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    WEIGHTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, LANES, 16])
    step = 0
    for turn in range(turns_of(jobs)):
        item, kv_head = items + job_of(turn) // KV_HEADS * col.ITEM_COLUMNS, job_of(turn) % KV_HEADS
        first_row, end_row = gl.load(item + col.FIRST_ROW), gl.load(item + col.END_ROW)
        begin, end, segment = gl.load(item + col.BEGIN), gl.load(item + col.END), gl.load(item + col.SEGMENT)
        loaded = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))
        sources = queries + gl.load(table + loaded // GROUP, loaded < end_row, 0).to(gl.int64) * STRIDE
        sources += (kv_head * GROUP + loaded % GROUP) * WIDTH
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))
        own = table + gl.minimum(rows, end_row - 1) // GROUP
        positions, outputs = gl.load(own + col.POSITION * capacity), gl.load(own + col.OUTPUT * capacity)
        part_rows = gl.load(own + col.FIRST_PART * capacity) + segment - gl.load(own + col.LEAD * capacity)
        part_rows = gl.where(gl.load(own + col.PARTS * capacity) > 0, part_rows, -1)
        await_inputs(EARLY)
        columns = gl.arange(0, WIDTH, gl.SliceLayout(0, MEMORY))[None, :]
        q_tile.store(gl.load(sources[:, None] + columns, (loaded < end_row)[:, None], 0.0))
        fence_async_shared()
        tl.debug_barrier()

        sums, weights = (
            gl.zeros([ROWS, WIDTH], gl.float32, SUMS),
            gl.zeros([ROWS, LANES], gl.float32, WEIGHTS),
        )
        peak = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, SCORES))
        total = sums, weights, peak
        for start in range(begin // KEYS * KEYS, end, KEYS):
            stage, phase = step % STAGES, step // STAGES & 1
            if (start < begin) | (start + KEYS > end):
                mbarrier.wait(values_ready.index(stage), phase)
                _zero_outside(value_tiles.index(stage), begin - start, end - start)
            if ends_segment(start):
                total = _fold(total, sums, weights, peak)
                sums, weights = gl.zeros_like(sums), gl.zeros_like(weights)
            mbarrier.wait(keys_ready.index(stage), phase)
            scores, transposed = (
                gl.zeros([ROWS, KEYS], gl.float32, SCORES),
                key_tiles.index(stage).permute((1, 0)),
            )
            scores = warpgroup_mma(q_tile, transposed, scores, use_acc=False, is_async=True)
            scores = capped(warpgroup_mma_wait(0, (scores,)), SCALE, CAP)
            release(keys_free.index(stage))
            earliest = gl.maximum(earliest_key(positions, WINDOW, CHUNKED), begin)
            scores = visible_only(scores, start, earliest, gl.minimum(positions, end - 1))
            new_peak = gl.maximum(peak, gl.ceil(gl.max(scores, 1) * FACTOR))
            fade, shares = gl.exp2(peak - new_peak), shares_of(scores, new_peak, FACTOR, q_tile.dtype)
            operand = gl.convert_layout(shares.to(q_tile.dtype), gl.DotOperandLayout(0, SUMS, 2))
            weights, peak = add_shares(weights * _column(fade, weights), shares), new_peak
            mbarrier.wait(values_ready.index(stage), phase)
            sums = warpgroup_mma(operand, value_tiles.index(stage), sums * _column(fade, sums), is_async=True)
            sums, operand = warpgroup_mma_wait(0, (sums, operand))
            release(values_free.index(stage))
            step += 1

        sums, weights, peak = _fold(total, sums, weights, peak)
        heads, partial = kv_head * GROUP + rows % GROUP, (rows < end_row) & (part_rows >= 0)
        part = parts + (part_rows * HEADS + heads) * (WIDTH + LANES + col.PEAK_COLUMNS)
        _store_rows(part, sums, partial)
        _store_rows(part + WIDTH, weights, partial)
        gl.store(part + WIDTH + LANES, peak, partial)
        factor = normalizer(weights)
        if sinks is not None:
            factor = gl.convert_layout(factor, peak.type.layout, assert_trivial=True)
            factor = with_sinks(factor, peak, gl.load(sinks + heads))
        result = (sums * _column(factor, sums)).to(q_tile.dtype)
        _store_rows(out + (outputs.to(gl.int64) * HEADS + heads) * WIDTH, result, (rows < end_row) & ~partial)


@gluon.jit(
    do_not_specialize=["capacity"], do_not_specialize_on_alignment=["spans", "table", "items", "pages"]
)
def attend_decodes(
    queries: gl.tensor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    out: gl.tensor,
    sinks: gl.tensor,
    parts: gl.tensor,
    spans: gl.tensor,
    table: gl.tensor,
    items: gl.tensor,
    pages: gl.tensor,
    capacity: int,
    STRIDE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
    CHUNKED: gl.constexpr,
    SCALE: gl.constexpr,
    CAP: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """All the items, shared or not. Programs without a job end at once."""
    q_tile = gl.allocate_shared_memory(keys.dtype, [ROWS, WIDTH], SWIZZLED)
    key_ring, value_ring = (
        new_ring(keys.dtype, 1, KEYS, WIDTH),
        new_ring(keys.dtype, 1, KEYS, WIDTH),
    )
    jobs, positions = gl.load(spans + 2) * KV_HEADS, table + col.POSITION * capacity
    fence_async_shared()
    if jobs == 0:
        await_inputs(EARLY)
    given = queries, out, parts, jobs, table, items, capacity
    gl.warp_specialize(
        [
            (_attend, (given, sinks, q_tile, key_ring, value_ring,
                       STRIDE, HEADS, KV_HEADS, WINDOW, CHUNKED, SCALE, CAP, EARLY)),
            (fetch, (keys, key_ring, jobs, positions, items, pages,
                     HEADS, KV_HEADS, WIDTH, 1, PAGE_SIZE, EARLY)),
            (fetch, (values, value_ring, jobs, positions, items, pages,
                     HEADS, KV_HEADS, WIDTH, 1, PAGE_SIZE, EARLY)),
        ],
        [1, 1],
        [24, 24],
    )  # fmt: skip
