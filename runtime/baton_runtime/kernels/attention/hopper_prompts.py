"""Attention for prompts on Hopper, in Gluon. It gives the same bits as `paged.attend`, and takes its items.

Two warpgroups take half of an item's rows each. While one computes its softmax, the other has the tensor
cores.

Any peak gives the same result, so a row keeps the one that its first tile suggests, and nothing is rescaled.
That fails if later scores are far larger, or if the unused end of a page holds a NaN. The kernel then flags
the item in `redo`, for `paged.attend` to compute again.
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
from baton_runtime.kernels.attention.paged import REDO_FLAGS
from baton_runtime.kernels.attention.softmax import (
    capped,
    earliest_key,
    ends_segment,
    normalizer,
    score_factor,
    shares_of,
    with_sinks,
)
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.rings import SWIZZLED, barriers, release

# The exponential scales exactly only between negative exponents, so the peak lies this far above the scores.
HEADROOM = gl.constexpr(56)
# Between these, no exponent was positive, and the shares that underflowed are too small to change a bit.
LEAST_WEIGHT, MOST_WEIGHT = gl.constexpr(2.0**-75), gl.constexpr(0.5)


@gluon.jit
def _attend(
    given: gl.tuple,
    sinks: gl.tensor,
    q_tile: gl.shared_memory_descriptor,
    key_ring: gl.tuple,
    value_ring: gl.tuple,
    softmax_turns: gl.shared_memory_descriptor,
    HALF: gl.constexpr,
    STRIDE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WINDOW: gl.constexpr,
    CHUNKED: gl.constexpr,
    SCALE: gl.constexpr,
    CAP: gl.constexpr,
) -> None:
    queries, out, redo, jobs, table, items = given
    key_tiles, keys_ready, keys_free = key_ring
    value_tiles, values_ready, values_free = value_ring
    GROUP: gl.constexpr = HEADS // KV_HEADS
    KEYS: gl.constexpr = key_tiles.shape[1]
    WIDTH: gl.constexpr = key_tiles.shape[2]
    COLUMNS: gl.constexpr = value_tiles.shape[2]
    SPLITS: gl.constexpr = WIDTH // COLUMNS
    DTYPE: gl.constexpr = q_tile.dtype
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16])
    WEIGHTS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, LANES, 16])
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    step = 0
    for turn in range(turns_of(jobs)):
        job = job_of(turn)
        item, kv_head = items + job // (KV_HEADS * SPLITS) * col.ITEM_COLUMNS, job // SPLITS % KV_HEADS
        first_row, end_row = gl.load(item + col.FIRST_ROW) + HALF * ROWS, gl.load(item + col.END_ROW)
        begin, end = gl.load(item + col.BEGIN), gl.load(item + col.END)
        # An item's queries follow each other, as tokens and as positions.
        last_query = (end_row - 1) // GROUP
        token_shift, shift = gl.load(table + last_query) - last_query, end - 1 - last_query
        rows = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY)), end_row - 1)
        sources = (
            queries
            + (rows // GROUP + token_shift).to(gl.int64) * STRIDE
            + (kv_head * GROUP + rows % GROUP) * WIDTH
        )
        q_tile.store(gl.load(sources[:, None] + gl.arange(0, WIDTH, gl.SliceLayout(0, MEMORY))[None, :]))
        fence_async_shared()
        tl.debug_barrier()
        lowest = gl.minimum(first_row // GROUP, last_query) + shift
        latest_begin = earliest_key(end - 1, WINDOW, CHUNKED)

        sums, total = (
            gl.zeros([ROWS, COLUMNS], gl.float32, SUMS),
            gl.zeros([ROWS, COLUMNS], gl.float32, SUMS),
        )
        weights, total_weights = (
            gl.zeros([ROWS, LANES], gl.float32, WEIGHTS),
            gl.zeros([ROWS, LANES], gl.float32, WEIGHTS),
        )
        peak = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, SCORES))
        for start in range(begin // KEYS * KEYS, end, KEYS):
            stage, phase = step % STAGES, step // STAGES & 1
            mbarrier.wait(keys_ready.index(stage), phase)
            scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
            scores = warpgroup_mma(
                q_tile, key_tiles.index(stage).permute((1, 0)), scores, use_acc=False, is_async=True
            )
            scores = capped(warpgroup_mma_wait(0, (scores,)), SCALE, CAP)
            release(keys_free.index(stage))
            if start <= begin:
                peak = gl.ceil(gl.max(scores, 1) * score_factor(SCALE, CAP)) + HEADROOM
            if (start + KEYS > lowest + 1) | (start < latest_begin):
                own = gl.minimum(first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), end_row - 1)
                positions = own // GROUP + shift
                scores = visible_only(
                    scores, start, earliest_key(positions, WINDOW, CHUNKED) if WINDOW else None, positions
                )
            mbarrier.wait(softmax_turns.index(HALF), (step & 1) ^ (1 - HALF))
            shares = shares_of(scores, peak, score_factor(SCALE, CAP), DTYPE)
            weights = add_shares(weights, shares)
            shares = gl.convert_layout(shares.to(DTYPE), gl.DotOperandLayout(0, SUMS, 2))
            mbarrier.wait(values_ready.index(stage), phase)
            sums = warpgroup_mma(shares, value_tiles.index(stage), sums, is_async=True)
            mbarrier.arrive(softmax_turns.index(1 - HALF))
            sums, shares = warpgroup_mma_wait(0, (sums, shares))
            release(values_free.index(stage))
            if ends_segment(start + KEYS):
                total, total_weights = total + sums, total_weights + weights
                sums, weights = gl.zeros_like(sums), gl.zeros_like(weights)
            step += 1

        factor = gl.convert_layout(normalizer(total_weights + weights), gl.SliceLayout(1, SUMS))
        scale = factor
        if sinks is not None:
            heads = kv_head * GROUP + (first_row + gl.arange(0, ROWS, factor.type.layout)) % GROUP
            scale = with_sinks(factor, gl.convert_layout(peak, factor.type.layout), gl.load(sinks + heads))
        result = (total + sums) * scale[:, None]
        sound = (
            (factor > 1 / MOST_WEIGHT)
            & (factor < 1 / LEAST_WEIGHT)
            & (gl.sum(gl.abs(result), 1) < float("inf"))
        )
        flags = redo + job // SPLITS * REDO_FLAGS + HALF * 2 + job % SPLITS
        flag = gl.max((~sound).to(gl.int32), 0)
        gl.store(flags, flag)
        if SPLITS == 1:
            gl.store(flags + 1, flag)
        staged = q_tile.slice(0, COLUMNS, 1)
        staged.store(result.to(DTYPE))
        rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))
        targets = (
            out
            + ((rows // GROUP + token_shift).to(gl.int64) * HEADS + kv_head * GROUP + rows % GROUP) * WIDTH
        )
        columns = job % SPLITS * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, MEMORY))
        gl.store(targets[:, None] + columns[None, :], staged.load(MEMORY), (rows < end_row)[:, None])


@gluon.jit(do_not_specialize_on_alignment=["span", "table", "items", "pages"])
def attend_prompts(
    queries: gl.tensor,
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    out: gl.tensor,
    sinks: gl.tensor,
    redo: gl.tensor,
    span: gl.tensor,
    table: gl.tensor,
    items: gl.tensor,
    pages: gl.tensor,
    STRIDE: gl.constexpr,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    WINDOW: gl.constexpr,
    CHUNKED: gl.constexpr,
    SCALE: gl.constexpr,
    CAP: gl.constexpr,
    BLOCK_KEYS: gl.constexpr,
    COLUMNS: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """The items [0, span[1]). A job takes as many COLUMNS of the values as fit the registers."""
    SPLITS: gl.constexpr = WIDTH // COLUMNS
    low_tile = gl.allocate_shared_memory(keys.dtype, [ROWS, WIDTH], SWIZZLED)
    high_tile = gl.allocate_shared_memory(keys.dtype, [ROWS, WIDTH], SWIZZLED)
    key_ring, value_ring = (
        new_ring(keys.dtype, 2, BLOCK_KEYS, WIDTH),
        new_ring(keys.dtype, 2, BLOCK_KEYS, COLUMNS),
    )
    softmax_turns, jobs = barriers(2, 1), gl.load(span + 1) * (KV_HEADS * SPLITS)
    fence_async_shared()
    given = queries, out, redo, jobs, table, items
    await_inputs(EARLY)
    gl.warp_specialize(
        [
            (_attend, (given, sinks, low_tile, key_ring, value_ring, softmax_turns, 0,
                       STRIDE, HEADS, KV_HEADS, WINDOW, CHUNKED, SCALE, CAP)),
            (_attend, (given, sinks, high_tile, key_ring, value_ring, softmax_turns, 1,
                       STRIDE, HEADS, KV_HEADS, WINDOW, CHUNKED, SCALE, CAP)),
            (fetch, (keys, key_ring, jobs, None, items, pages,
                     HEADS, KV_HEADS, WIDTH, SPLITS, PAGE_SIZE, False)),
            (fetch, (values, value_ring, jobs, None, items, pages,
                     HEADS, KV_HEADS, WIDTH, SPLITS, PAGE_SIZE, False)),
        ],
        [4, 1, 1],
        [240, 24, 24],
    )  # fmt: skip
