"""The matmul on Hopper, in Gluon. It gives the same bits as the portable one.

A program stays on its processor. One warp fetches tiles, and runs ahead while the others finish an output.
The first weights are on their way before the previous kernel has ended.

Tiles lie in shared memory as boxes of 64 inputs. Tensor cores take 64 tokens at a time, so where a box has
fewer they read on into the next boxes, and those rows of the result are dropped.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from baton_runtime.kernels.gates import silu_gate
from baton_runtime.kernels.launching import await_inputs
from baton_runtime.kernels.matmul.portable import banded
from baton_runtime.kernels.matmul.tiles import MatmulTile
from baton_runtime.kernels.norms import LANES, normed, scale_of
from baton_runtime.kernels.rings import BOX, SWIZZLED, barriers, release
from baton_runtime.kernels.sums import halves, slices

LEAST_ROWS = gl.constexpr(64)


def registers(tile: MatmulTile) -> int:
    """For each thread at launch. The fetching warps then pass most of theirs to the others."""
    return 168 if tile.tokens > 64 else 128 if tile.outputs >= 128 or tile.norms else 80


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    BOXES: gl.constexpr,
    GATED: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """Without a `source`, only the weights."""
    xs, ws, ready, free = ring
    token_tiles, output_tiles, steps, width = sizes
    STAGES: gl.constexpr = ready.shape[0]
    BYTES: gl.constexpr = (ws.shape[1] + (0 if source is None else xs.shape[1])) * BOXES * BOX * 2
    stage, phase, ahead = 0, 1, gl.minimum(steps, STAGES)
    _, first_across = banded(gl.program_id(0), token_tiles, output_tiles)
    for step in range(ahead):
        mbarrier.expect(ready.index(step), BYTES)
        _fetch_weights(weight, ws, ready, step, step, first_across, width, BOXES, GATED)
    if source is not None:
        await_inputs(EARLY)
    for tile in range(gl.program_id(0), token_tiles * output_tiles, gl.num_programs(0)):
        down, across = banded(tile, token_tiles, output_tiles)
        for step in range(steps):
            if step >= ahead:
                mbarrier.wait(free.index(stage), phase)
                mbarrier.expect(ready.index(stage), BYTES)
                _fetch_weights(weight, ws, ready, stage, step, across, width, BOXES, GATED)
            if source is not None:
                for box in gl.static_range(BOXES):
                    at = [down * xs.shape[1], (step * BOXES + box) * BOX]
                    tma.async_copy_global_to_shared(
                        source, at, ready.index(stage), xs.index(stage * BOXES + box)
                    )
            stage, phase = _next(stage, phase, STAGES)
        ahead = 0


@gluon.jit
def _fetch_weights(
    weight: tma.tensor_descriptor,
    ws: gl.shared_memory_descriptor,
    ready: gl.shared_memory_descriptor,
    stage: gl.tensor,
    step: gl.tensor,
    across: gl.tensor,
    width: gl.tensor,
    BOXES: gl.constexpr,
    GATED: gl.constexpr,
) -> None:
    """If GATED, a box's first half of rows are gates, and the second their values."""
    RUNS: gl.constexpr = 2 if GATED else 1
    KEPT: gl.constexpr = ws.shape[1] // RUNS
    runs = ws._reinterpret(weight.dtype, [ws.shape[0] * RUNS, KEPT, BOX], SWIZZLED)
    for run in gl.static_range(BOXES * RUNS):
        at = [across * KEPT + run % RUNS * width, (step * BOXES + run // RUNS) * BOX]
        tma.async_copy_global_to_shared(
            weight, at, ready.index(stage), runs.index(stage * (BOXES * RUNS) + run)
        )


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _previous(stage: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return gl.where(stage == 0, STAGES, stage) - 1


@gluon.jit
def _hold_normed(
    xs: gl.shared_memory_descriptor,
    norm: gl.tuple,
    tokens: gl.tensor,
    WIDTH: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """Put all of a few tokens' inputs in shared memory, normed as by `norms.rms_norm`."""
    unnormed, kept, gain, eps = norm
    TOKENS: gl.constexpr = xs.shape[1]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0])
    rows = gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))[:, None]
    lanes, sums = (
        gl.arange(0, LANES, gl.SliceLayout(0, LAYOUT))[None, :],
        gl.zeros([TOKENS, LANES], gl.float32, LAYOUT),
    )
    gains = _load_pieces(gain + lanes, lanes >= 0, lanes, WIDTH, WIDTH)
    await_inputs(EARLY)
    pieces = _load_pieces(unnormed + rows * WIDTH + lanes, rows < tokens, lanes, WIDTH, WIDTH)
    for index in gl.static_range(len(pieces)):
        sums = gl.fma(pieces[index].to(gl.float32), pieces[index].to(gl.float32), sums)
    scale = scale_of(sums, eps, WIDTH)
    # Loading them again takes fewer registers than keeping them.
    pieces = _load_pieces(unnormed + rows * WIDTH + lanes, rows < tokens, lanes, WIDTH, WIDTH)
    tiles = xs._reinterpret(xs.dtype, [xs.shape[0] * BOX // LANES, TOKENS, LANES], SWIZZLED)
    for index in gl.static_range(len(pieces)):
        piece, columns = normed(pieces[index], scale, gains[index]), index * LANES + lanes
        tiles.index(index).store(piece)
        if kept is not None:
            gl.store(
                kept + rows * WIDTH + columns,
                piece,
                (rows < tokens) & (columns < WIDTH) & (gl.program_id(0) == 0),
            )
    fence_async_shared()
    tl.debug_barrier()


@gluon.jit
def _multiply(
    bias: gl.tensor,
    out: gl.tensor,
    norm: gl.tuple,
    ring: gl.tuple,
    sizes: gl.tuple,
    tokens: gl.tensor,
    NORMED_WIDTH: gl.constexpr,
    BOXES: gl.constexpr,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    xs, ws, ready, free = ring
    token_tiles, output_tiles, steps, width = sizes
    TOKENS: gl.constexpr = xs.shape[1]
    OUTPUTS: gl.constexpr = ws.shape[1]
    ROWS: gl.constexpr = TOKENS if TOKENS > LEAST_ROWS else LEAST_ROWS
    KEPT: gl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    PIECE: gl.constexpr = 64 if KEPT > 64 else KEPT
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, OUTPUTS, 16])
    if NORMED_WIDTH:
        _hold_normed(xs, norm, tokens, NORMED_WIDTH, EARLY)
    stage, phase = 0, 0
    for tile in range(gl.program_id(0), token_tiles * output_tiles, gl.num_programs(0)):
        down, across = banded(tile, token_tiles, output_tiles)
        await_inputs(EARLY)
        if KEPT <= 64:  # a larger tile has no registers for this yet
            targets, valid, columns, before = _outputs(out, tokens, width, down, across, TOKENS, KEPT, ADD)
        pending = warpgroup_mma_init(gl.zeros([ROWS, OUTPUTS], gl.float32, SUMS))
        for step in range(steps):
            mbarrier.wait(ready.index(stage), phase)
            for box in gl.static_range(BOXES):
                x = xs.index((step if NORMED_WIDTH else stage) * BOXES + box)._reinterpret(
                    xs.dtype, [ROWS, BOX], SWIZZLED
                )
                pending = warpgroup_mma(
                    x, ws.index(stage * BOXES + box).permute((1, 0)), pending, is_async=True
                )
            pending = warpgroup_mma_init(warpgroup_mma_wait(BOXES, (pending,)))
            release(free.index(_previous(stage, ready.shape[0])), step > 0)
            stage, phase = _next(stage, phase, ready.shape[0])
        if KEPT > 64:
            targets, valid, columns, before = _outputs(out, tokens, width, down, across, TOKENS, KEPT, ADD)
        sums = warpgroup_mma_wait(0, (pending,))
        release(free.index(_previous(stage, ready.shape[0])))
        if bias is not None:
            members = gl.arange(0, OUTPUTS, gl.SliceLayout(0, SUMS))
            biased = gl.minimum(across * KEPT + members % KEPT, width - 1) + members // KEPT * width
            sums += gl.load(bias + biased).to(gl.float32)[None, :]
        if GATED:
            gate, value = halves(sums)
            sums = silu_gate(gate, value, xs.dtype)
        pieces = slices(sums, PIECE)
        for index in gl.static_range(len(pieces)):
            piece = pieces[index]
            if ADD:
                piece += gl.convert_layout(before[index], piece.type.layout).to(gl.float32)
            result = gl.convert_layout(piece.to(out.dtype.element_ty), targets.type.layout)
            gl.store(targets + index * PIECE, result, valid & (columns + index * PIECE < width))


@gluon.jit
def _outputs(
    out: gl.tensor,
    tokens: gl.tensor,
    width: gl.tensor,
    down: gl.tensor,
    across: gl.tensor,
    TOKENS: gl.constexpr,
    KEPT: gl.constexpr,
    ADD: gl.constexpr,
) -> gl.tuple:
    """Where a tile's first piece goes, its valid rows, its columns, and what is there if ADD."""
    ROWS: gl.constexpr = 16 * gl.num_warps()
    PIECE: gl.constexpr = 64 if KEPT > 64 else KEPT
    # A small tile goes straight from its registers, which is sooner. A large one goes in whole sectors.
    MEMORY: gl.constexpr = (
        gl.BlockedLayout([1, 8], [4, 8], [ROWS // 16, 1], [1, 0])
        if KEPT >= 64 and TOKENS >= LEAST_ROWS
        else gl.NVMMADistributedLayout([3, 0], [ROWS // 16, 1], [16, PIECE, 16])
    )
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, MEMORY))[:, None]
    columns = across * KEPT + gl.arange(0, PIECE, gl.SliceLayout(0, MEMORY))[None, :]
    targets = out + (down * TOKENS + rows).to(gl.int64) * width + columns
    valid = rows < gl.minimum(TOKENS, tokens - down * TOKENS)
    return targets, valid, columns, _load_pieces(targets, valid, columns, width, KEPT if ADD else 0)


@gluon.jit
def _load_pieces(
    targets: gl.tensor, valid: gl.tensor, columns: gl.tensor, width: gl.tensor, COLUMNS: gl.constexpr
) -> gl.tuple:
    pieces: gl.tuple = ()
    for start in gl.static_range(0, COLUMNS, targets.shape[1]):
        pieces += (gl.load(targets + start, valid & (columns + start < width), 0.0),)
    return pieces


@gluon.jit(do_not_specialize=["tokens", "steps"])
def matmul(
    source: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    bias: gl.tensor,
    out: gl.tensor,
    unnormed: gl.tensor,
    kept: gl.tensor,
    gain: gl.tensor,
    eps: float,
    tokens: int,
    width: int,
    steps: int,
    NORMED_WIDTH: gl.constexpr,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    BLOCK_TOKENS: gl.constexpr,
    BLOCK_OUTPUTS: gl.constexpr,
    BOXES: gl.constexpr,
    STAGES: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """out: [tokens, width]. A tile goes through the inputs in `steps` of so many BOXES.

    One tile of `unnormed` tokens, NORMED_WIDTH wide, may take the place of `source`. If `kept` is given, it
    receives them normed.
    """
    HELD: gl.constexpr = (
        (NORMED_WIDTH + LANES - 1) // LANES * (LANES // BOX) if NORMED_WIDTH else STAGES * BOXES
    )
    SPARE: gl.constexpr = LEAST_ROWS // BLOCK_TOKENS if BLOCK_TOKENS < LEAST_ROWS else 0
    xs = gl.allocate_shared_memory(weight.dtype, [HELD + SPARE, BLOCK_TOKENS, BOX], SWIZZLED)
    ws = gl.allocate_shared_memory(weight.dtype, [STAGES * BOXES, BLOCK_OUTPUTS, BOX], SWIZZLED)
    ring, norm = (xs, ws, barriers(STAGES, 1), barriers(STAGES, 1)), (unnormed, kept, gain, eps)
    fence_async_shared()
    sizes = (
        gl.cdiv(tokens, BLOCK_TOKENS),
        gl.cdiv(width, BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS),
        steps,
        width,
    )
    gl.warp_specialize(
        [
            (_multiply, (bias, out, norm, ring, sizes, tokens, NORMED_WIDTH, BOXES, GATED, ADD, EARLY)),
            (_fetch, (source, weight, ring, sizes, BOXES, GATED, EARLY)),
        ],
        [1],
        [40],
    )
