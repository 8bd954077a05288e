"""Float sums in a fixed order. That of `tl.sum` depends on how the compiler spreads a tile over threads."""

import triton
import triton.language as tl

EXPONENT = tl.constexpr(0x7F800000)  # the bits of a float32 that hold it


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def orderless_sum(x: tl.tensor) -> tl.tensor:
    """x: float32 [rows, columns], none negative -> [rows]

    It adds them as integers, in units of a power of two that lies over 20 bits below the largest.
    """
    BITS: tl.constexpr = 29 - _log2(x.shape[1])
    largest = tl.maximum(tl.max(x.to(tl.int32, bitcast=True), 1) & EXPONENT, 32 << 23)
    per_unit = (((254 - 32 + BITS) << 23) - largest + (32 << 23)).to(tl.float32, bitcast=True)
    units = tl.sum((x * per_unit[:, None] + 0.5).to(tl.int32), 1)
    return units.to(tl.float32) * 2.0**-BITS * largest.to(tl.float32, bitcast=True)


@triton.jit
def halves(x: tl.tensor) -> tl.tuple:
    """The left and the right half of x: [rows, columns]."""
    return tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def slices(x: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """x: [rows, columns], cut from left to right."""
    pieces: tl.tuple = (x,)
    for _ in tl.static_range(_log2(x.shape[1] // COLUMNS)):
        whole, pieces = pieces, ()
        for index in tl.static_range(len(whole)):
            pieces += halves(whole[index])
    return pieces
