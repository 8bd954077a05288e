"""The Triton matvec: a linear layer for one token, fused with the norm and the gate or residual addition."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs


def tile_for(height: int, inputs: int) -> tuple[int, int, int]:
    """Rows and columns of the tile that a program walks along the weight with, and its warps."""
    width = max(8, triton.next_power_of_2(inputs))
    if width <= 1024:  # short rows: many small programs
        return 4, min(width, 512), 2
    if height < 2048:  # few programs: each must have much in flight
        return 4, 2048, 8
    if height > inputs:  # many waves of programs: each takes its rows in one or two loads
        return max(2, 8192 // width), min(width, 4096), 4
    return 4, 1024, 4


@triton.jit
def matvec(
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    eps: float,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The norm's scale is one number, so it is applied to the result. Loads run one tile ahead."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = rows < HEIGHT
    rows = tl.minimum(rows, HEIGHT - 1)
    if GATED:  # each gate's row next to its value's
        rows = rows // 2 + rows % 2 * (HEIGHT // 2)
    columns = tl.arange(0, COLUMNS)[None, :]
    tiles = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    tile = tl.load(tiles, columns < INPUTS, 0.0, eviction_policy="evict_first")
    await_inputs(EARLY)
    sums, squares = tl.zeros((ROWS, COLUMNS // 8), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        following = start + COLUMNS
        ahead = tl.load(tiles + following, following + columns < INPUTS, 0.0, eviction_policy="evict_first")
        x = tl.load(source + start + columns, start + columns < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += x * x
            x *= tl.load(gain + start + columns, start + columns < INPUTS, 0.0).to(tl.float32)
        # A thread holds eight neighbours, so adding them up now costs no exchange and saves registers.
        sums += tl.sum(tl.reshape(tile.to(tl.float32) * x, (ROWS, COLUMNS // 8, 8)), 2)
        tile = ahead
    y = tl.sum(sums, 1)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        y += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, value = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        pairs = tl.program_id(0) * (ROWS // 2) + tl.arange(0, ROWS // 2)
        tl.store(out + pairs, gate * tl.sigmoid(gate) * value, pairs < HEIGHT // 2)
    else:
        if ADD:
            y += tl.load(out + rows).to(tl.float32)
        tl.store(out + rows, y, inside)
