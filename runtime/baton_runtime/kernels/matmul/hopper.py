"""The matmul on Hopper, in Gluon. It gives the same bits as the portable one.

A program stays on its processor. One warp fetches tiles, and runs ahead while the others finish an output. The
first weights are on their way before the previous kernel has ended.
"""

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

from baton_runtime.kernels.launching import await_inputs, let_next_start
from baton_runtime.kernels.matmul.portable import banded, silu_gate
from baton_runtime.kernels.rings import barriers, release
from baton_runtime.kernels.sums import halves, slices

BOX_INPUTS = gl.constexpr(64)  # the 128 bytes that one copy can swizzle


@gluon.jit
def _fetch(
    source: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    ring: gl.tuple,
    sizes: gl.tuple,
    GATED: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    xs, ws, ready, free = ring
    token_tiles, output_tiles, steps, width = sizes
    STAGES: gl.constexpr = xs.shape[0]
    stage, phase = 0, 1
    ahead = gl.minimum(steps, STAGES)
    _, across = banded(gl.program_id(0), token_tiles, output_tiles)
    for step in range(ahead):
        _fetch_weights(weight, ring, step, step, across, width, GATED)
    await_inputs(EARLY)
    for tile in range(gl.program_id(0), token_tiles * output_tiles, gl.num_programs(0)):
        down, across = banded(tile, token_tiles, output_tiles)
        for step in range(steps):
            if step >= ahead:
                mbarrier.wait(free.index(stage), phase)
                _fetch_weights(weight, ring, stage, step, across, width, GATED)
            at = [down * xs.shape[1], step * xs.shape[2]]
            tma.async_copy_global_to_shared(source, at, ready.index(stage), xs.index(stage))
            stage, phase = _next(stage, phase, STAGES)
        ahead = 0


@gluon.jit
def _fetch_weights(
    weight: tma.tensor_descriptor,
    ring: gl.tuple,
    stage: gl.tensor,
    step: gl.tensor,
    across: gl.tensor,
    width: gl.tensor,
    GATED: gl.constexpr,
) -> None:
    """A tile's first half of rows are gates, and the second their values."""
    xs, ws, ready, _ = ring
    OUTPUTS: gl.constexpr = ws.shape[1]
    INPUTS: gl.constexpr = ws.shape[2]
    mbarrier.expect(ready.index(stage), (xs.shape[1] + OUTPUTS) * INPUTS * 2)
    if GATED:
        BOXES: gl.constexpr = 2 * INPUTS // BOX_INPUTS
        boxes = ws._reinterpret(weight.dtype, [ws.shape[0] * BOXES, OUTPUTS // 2, BOX_INPUTS], weight.layout)
        for box in gl.static_range(BOXES):
            at = [across * (OUTPUTS // 2) + box % 2 * width, step * INPUTS + box // 2 * BOX_INPUTS]
            tma.async_copy_global_to_shared(weight, at, ready.index(stage), boxes.index(stage * BOXES + box))
    else:
        tma.async_copy_global_to_shared(
            weight, [across * OUTPUTS, step * INPUTS], ready.index(stage), ws.index(stage)
        )


@gluon.jit
def _next(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _multiply(
    bias: gl.tensor,
    out: gl.tensor,
    ring: gl.tuple,
    sizes: gl.tuple,
    tokens: gl.tensor,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    SWAPPED: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    xs, ws, ready, free = ring
    token_tiles, output_tiles, steps, width = sizes
    TOKENS: gl.constexpr = xs.shape[1]
    OUTPUTS: gl.constexpr = ws.shape[1]
    KEPT: gl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    ROWS: gl.constexpr = OUTPUTS if SWAPPED else TOKENS
    COLUMNS: gl.constexpr = TOKENS if SWAPPED else OUTPUTS
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, COLUMNS, 16])
    PIECE: gl.constexpr = 64 if KEPT > 64 else KEPT
    MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [256 // PIECE, PIECE // 8], [gl.num_warps(), 1], [1, 0])
    stage, phase = 0, 0
    await_inputs(EARLY)
    for tile in range(gl.program_id(0), token_tiles * output_tiles, gl.num_programs(0)):
        down, across = banded(tile, token_tiles, output_tiles)
        rows = down * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, MEMORY))[:, None]
        columns = across * KEPT + gl.arange(0, PIECE, gl.SliceLayout(0, MEMORY))[None, :]
        targets = out + rows.to(gl.int64) * width + columns
        pending, last = warpgroup_mma_init(gl.zeros([ROWS, COLUMNS], gl.float32, SUMS)), stage
        for step in range(steps):
            mbarrier.wait(ready.index(stage), phase)
            if SWAPPED:
                pending = warpgroup_mma(
                    ws.index(stage), xs.index(stage).permute((1, 0)), pending, is_async=True
                )
            else:
                pending = warpgroup_mma(
                    xs.index(stage), ws.index(stage).permute((1, 0)), pending, is_async=True
                )
            pending = warpgroup_mma_init(warpgroup_mma_wait(1, (pending,)))
            release(free.index(last), step > 0)
            last = stage
            stage, phase = _next(stage, phase, xs.shape[0])
        if ADD:
            before = ()
            for index in gl.static_range(KEPT // PIECE):
                before += (
                    gl.load(targets + index * PIECE, (rows < tokens) & (columns + index * PIECE < width)),
                )
        sums = warpgroup_mma_wait(0, (pending,))
        release(free.index(last))
        if SWAPPED:
            sums = gl.permute(sums, (1, 0))
        if bias is not None:
            members = gl.arange(0, OUTPUTS, gl.SliceLayout(0, sums.type.layout))
            biased = gl.minimum(across * KEPT + members % KEPT, width - 1) + members // KEPT * width
            sums += gl.load(bias + biased).to(gl.float32)[None, :]
        if GATED:
            if SWAPPED:
                sums = gl.convert_layout(
                    sums, gl.BlockedLayout([1, 8], [256 // PIECE, PIECE // 8], [gl.num_warps(), 1], [1, 0])
                )
            gate, value = halves(sums)
            sums = silu_gate(gate, value, xs.dtype)
        pieces = slices(sums, PIECE)
        for index in gl.static_range(len(pieces)):
            piece = pieces[index]
            if ADD:
                piece += gl.convert_layout(before[index], piece.type.layout).to(gl.float32)
            result = gl.convert_layout(piece.to(out.dtype.element_ty), MEMORY)
            gl.store(targets + index * PIECE, result, (rows < tokens) & (columns + index * PIECE < width))


@gluon.jit(do_not_specialize=["tokens"])
def matmul(
    source: tma.tensor_descriptor,
    weight: tma.tensor_descriptor,
    bias: gl.tensor,
    out: gl.tensor,
    tokens: int,
    width: int,
    steps: int,
    GATED: gl.constexpr,
    ADD: gl.constexpr,
    BLOCK_OUTPUTS: gl.constexpr,
    STAGES: gl.constexpr,
    SWAPPED: gl.constexpr,
    SOON: gl.constexpr,
    EARLY: gl.constexpr,
) -> None:
    """out: [tokens, width]. A tile takes so many `steps` through the inputs."""
    if SOON:
        let_next_start(EARLY)
    TOKENS: gl.constexpr = source.block_type.shape[0]
    INPUTS: gl.constexpr = source.block_type.shape[1]
    xs = gl.allocate_shared_memory(source.dtype, [STAGES, TOKENS, INPUTS], source.layout)
    ws = gl.allocate_shared_memory(source.dtype, [STAGES, BLOCK_OUTPUTS, INPUTS], source.layout)
    ring = xs, ws, barriers(STAGES, 1), barriers(STAGES, 1)
    fence_async_shared()
    sizes = (
        gl.cdiv(tokens, TOKENS),
        gl.cdiv(width, BLOCK_OUTPUTS // 2 if GATED else BLOCK_OUTPUTS),
        steps,
        width,
    )
    gl.warp_specialize(
        [
            (_multiply, (bias, out, ring, sizes, tokens, GATED, ADD, SWAPPED, EARLY)),
            (_fetch, (source, weight, ring, sizes, GATED, EARLY)),
        ],
        [1],
        [40],
    )
