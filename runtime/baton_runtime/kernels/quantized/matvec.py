"""A quantized matrix times one token, in float32. Reading the weights is the cost, so nothing is rounded."""

import triton
import triton.language as tl

from baton_runtime.kernels.launching import await_inputs

# A nibble that is masked where it lies, and read as a float32, is a denormal: its value times 2^-149 and a
# power of 16. So it needs no conversion. The token is lifted to keep products normal; the sum gets the rest.
LIFT, REST = tl.constexpr(2.0**90), tl.constexpr(2.0**59)


@triton.jit
def _runs(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """A thread holds a run of neighbours, so adding them up costs no exchange."""
    return tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // RUN, RUN)), 2)


@triton.jit
def matvec(
    source: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    eps: float,
    SHARERS: tl.constexpr,
    HEIGHT: tl.constexpr,
    INPUTS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """With `experts`, each row of `out` has its own matrix, and `SHARERS` of them have one row of `source`.

    `ROWS` divides `HEIGHT`. A program asks for all its rows at once, in tiles of `COLUMNS` stored elements.
    """
    PACKING: tl.constexpr = 8 if values.dtype.element_ty == tl.int32 else 1
    RUN: tl.constexpr = 4 if PACKING == 8 else 8
    WIDTH: tl.constexpr = INPUTS // PACKING
    SPAN: tl.constexpr = GROUP // PACKING
    OUTPUTS: tl.constexpr = HEIGHT // 2 if GATED else HEIGHT
    KEPT: tl.constexpr = ROWS // 2 if GATED else ROWS
    pair, first, rows = tl.program_id(1), tl.program_id(0) * KEPT, tl.arange(0, ROWS)
    if GATED:
        rows = rows // 2 + rows % 2 * OUTPUTS
    stacked = first
    if experts is not None:
        await_inputs(EARLY)
        expert = tl.load(experts + pair)
        if expert < 0:
            return
        stacked += expert * HEIGHT
    source += pair // SHARERS * INPUTS
    values += stacked.to(tl.int64) * WIDTH
    values += rows[:, None] * WIDTH
    scales += (stacked + rows).to(tl.uint32) // SCALE_ROWS * ((INPUTS + GROUP - 1) // GROUP if GROUP else 1)
    columns = tl.max_contiguous(tl.arange(0, COLUMNS), RUN)[None, :]
    tiles, tile_scales = (), ()  # type: (tl.tuple, tl.tuple)
    for start in tl.static_range(0, WIDTH, COLUMNS):
        tiles += (
            tl.load(values + start + columns, start + columns < WIDTH, 0.0, eviction_policy="evict_first"),
        )
        if GROUP:  # loaded as one row, each scale goes to the thread that has its run
            runs = tl.minimum(start + tl.arange(0, COLUMNS // RUN)[None, :] * RUN, WIDTH - 1)
            pointers = scales[:, None] + runs // SPAN
            tile_scales += (tl.reshape(tl.load(tl.reshape(pointers, (pointers.numel,))), pointers.shape),)
    row_scale = 1.0 if GROUP else tl.load(scales)
    if experts is None:
        await_inputs(EARLY)
    sums, squares = tl.zeros((ROWS, COLUMNS // RUN), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for index in tl.static_range(len(tiles)):
        inputs = index * COLUMNS + columns
        inside = inputs < WIDTH
        if PACKING == 8:
            inputs = tl.max_contiguous(
                tl.multiple_of(inputs // SPAN * GROUP + inputs % SPAN, (1, RUN)), (1, RUN)
            )
        products, xs = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
        for nibble in tl.static_range(PACKING):
            x = tl.load(source + nibble * SPAN + inputs, inside, 0.0).to(tl.float32)
            if gain is not None:
                squares += x * x
                x *= tl.load(gain + nibble * SPAN + inputs, inside, 0.0).to(tl.float32)
            if PACKING == 8:
                nibbles = (tiles[index].to(tl.uint32) >> nibble // 4 * 16) & (15 << nibble % 4 * 4)
                products += nibbles.to(tl.float32, bitcast=True) * (x * (LIFT / 16 ** (nibble % 4)))
                xs += x
            else:
                products = tiles[index].to(tl.float32) * x
        if PACKING == 8:
            bits = tile_scales[index].to(tl.int32, bitcast=True)
            centred = _runs(products, RUN) * REST - _runs(xs, RUN) * (bits & 15).to(tl.float32)
            sums += centred * (bits & -16).to(tl.float32, bitcast=True)
        else:
            sums += _runs(products, RUN) * (tile_scales[index] if GROUP else 1.0)
    y = tl.sum(sums, 1) * row_scale
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        y += tl.load(bias + first + rows).to(tl.float32)
    if GATED:
        gate, value = tl.split(tl.reshape(y, (KEPT, 2)))
        y = gate * tl.sigmoid(gate) * value
    out += pair * OUTPUTS + first + tl.arange(0, KEPT)
    tl.store(out, y + tl.load(out).to(tl.float32) if ADD else y)
