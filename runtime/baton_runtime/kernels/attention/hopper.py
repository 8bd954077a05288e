"""What Hopper's two attention kernels share: the dealing of jobs, the warps that fetch KV, and masks.

A program stays on its processor. A job is an item, a KV head, and one of SPLITS runs of the values' columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.rings import BOX, SWIZZLED, barriers
from baton_runtime.kernels.sums import slices

ROWS = gl.constexpr(64)  # that one warpgroup takes
LANES = gl.constexpr(16)
STAGES = gl.constexpr(2)  # more were no faster
MOST_DRAFTS = gl.constexpr(16)


@gluon.jit
def job_of(turn: gl.tensor) -> gl.tensor:
    """Items come longest first. Every other turn deals them in reverse, which evens out the programs."""
    programs, own = gl.num_programs(0), gl.program_id(0)
    return turn * programs + gl.where(turn % 2 == 0, own, programs - 1 - own)


@gluon.jit
def turns_of(jobs: gl.tensor) -> gl.tensor:
    whole = jobs // gl.num_programs(0)
    return whole + (job_of(whole) < jobs).to(gl.int32)


@gluon.jit
def fetch(
    cache: tma.tensor_descriptor,
    ring: gl.tuple,
    jobs: gl.tensor,
    positions: gl.tensor,
    items: gl.tensor,
    pages: gl.tensor,
    HEADS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
    SPLITS: gl.constexpr,
    PAGE_SIZE: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """Fill the ring's tiles with keys or values. Beyond an item's keys, the nearest page stands in.

    Given the queries' `positions`, it fetches keys of earlier steps before the previous kernel has ended.
    An item may begin at a sequence's last draft, and this step also writes the keys of those before it.
    """
    tiles, ready, free = ring
    KEYS: gl.constexpr = tiles.shape[1]
    COLUMNS: gl.constexpr = tiles.shape[2]
    RUN: gl.constexpr = cache.block_type.shape[0]
    BOXES: gl.constexpr = KEYS * COLUMNS // (RUN * BOX)
    boxes = tiles._reinterpret(cache.dtype, [STAGES * BOXES, RUN, BOX], cache.layout)
    step = 0
    for turn in range(turns_of(jobs)):
        job = job_of(turn)
        item = items + job // (KV_HEADS * SPLITS) * col.ITEM_COLUMNS
        own_pages, begin, end = (
            pages + gl.load(item + col.PAGE_START),
            gl.load(item + col.BEGIN),
            gl.load(item + col.END),
        )
        column = job // SPLITS % KV_HEADS * WIDTH + job % SPLITS * COLUMNS % WIDTH
        first_query = gl.load(item + col.FIRST_ROW) // (HEADS // KV_HEADS)
        cached_before = 0 if positions is None else gl.load(positions + first_query) - MOST_DRAFTS
        for start in range(begin // KEYS * KEYS, end, KEYS):
            slots: gl.tuple = ()
            for box in gl.static_range(KEYS // RUN):
                key = gl.minimum(gl.maximum(start + box * RUN, begin), end - 1).to(gl.uint32) // RUN * RUN
                slots += (gl.load(own_pages + key // PAGE_SIZE) * PAGE_SIZE + (key % PAGE_SIZE).to(gl.int32),)
            if start + KEYS > cached_before:
                await_inputs(EARLY)
            stage = step % STAGES
            mbarrier.wait(free.index(stage), (step // STAGES & 1) ^ 1)
            mbarrier.expect(ready.index(stage), KEYS * COLUMNS * 2)
            for box in gl.static_range(KEYS // RUN):
                for across in gl.static_range(COLUMNS // BOX):
                    target = boxes.index(stage * BOXES + across * (KEYS // RUN) + box)
                    at = [slots[box], column + across * BOX]
                    tma.async_copy_global_to_shared(cache, at, ready.index(stage), target)
            step += 1


@gluon.jit
def new_ring(
    dtype: gl.constexpr,
    READERS: gl.constexpr,
    KEYS: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> gl.tuple:
    tiles = gl.allocate_shared_memory(dtype, [STAGES, KEYS, COLUMNS], SWIZZLED)
    return tiles, barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def visible_only(scores: gl.tensor, start: gl.tensor, earliest: gl.tensor, positions: gl.tensor) -> gl.tensor:
    """scores: [rows, keys from `start` on]. A row sees those from `earliest`, if given, to its position."""
    members = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    # Bits 1 and 2 of a key tell its thread. Without them it is a constant, which takes no register.
    constant, moved = members & ~6, start + (members & 6)
    visible = constant <= positions[:, None] - moved
    if earliest is not None:
        visible &= constant >= earliest[:, None] - moved
    return gl.where(visible, scores, float("-inf"))


@gluon.jit
def add_shares(weights: gl.tensor, shares: gl.tensor) -> gl.tensor:
    """As `softmax.add_to_lanes`."""
    pieces = slices(shares, LANES)
    for index in gl.static_range(len(pieces)):
        weights += gl.convert_layout(pieces[index], weights.type.layout, assert_trivial=True)
    return weights
