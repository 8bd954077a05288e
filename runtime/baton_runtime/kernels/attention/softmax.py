"""The arithmetic that all attention kernels share, so that a query gets the same bits from each.

Keys are cut into segments at fixed positions. A segment is summed from zero, and segments are added in order.
So one program may walk through all of a query's keys, or many may take a segment each.

Within a segment the size of a tile does not matter. Scores are in base 2, and the peak that is subtracted
from them is a whole number, so another peak only scales every sum by a power of two, which is exact. Tensor
cores add the values 16 keys at a time, in order. The softmax's denominator is kept in LANES running sums.
"""

import triton
import triton.language as tl

from baton_runtime.kernels.sums import orderless_sum, slices

LOG2_E = tl.constexpr(1.4426950408889634)
# Finite, so that a row that sees nothing in a tile gives no NaN.
NO_SCORE = tl.constexpr(-1e30)
# Floats within 128 of it are evenly spaced, so a score that is added to it rounds alike under any peak.
ROUNDER = tl.constexpr(384.0)
SMALLEST_SEGMENT = tl.constexpr(128)


@triton.jit
def ends_segment(keys: tl.tensor) -> tl.tensor:
    """Whether a segment ends after so many keys. The host calls it too, with arrays.

    Segments have 128 keys up to position 1,024, 256 up to 2,048, and 512 up to 65,536. From there on, 64
    segments double the position. Short ones let a short context fill the GPU, and long ones merge cheaply.
    """
    unit = keys & -keys
    return ((unit >= 128) & (keys >> 3 < unit)) | ((unit >= 512) & (keys >> 7 < unit))


@triton.jit
def earliest_key(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    """The first key that a query sees. A WINDOW of 0 is none, and a CHUNKED one does not slide."""
    if WINDOW == 0:
        earliest = position * 0
    elif CHUNKED:
        earliest = position // WINDOW * WINDOW
    else:
        earliest = tl.maximum(position - WINDOW + 1, 0)
    return earliest


@triton.jit
def capped(products: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr) -> tl.tensor:
    """What `score_factor` times is a score. A CAP of 0 is none."""
    if CAP > 0:
        products = 2 * tl.sigmoid(products * (2 * SCALE / CAP)) - 1
    return products


@triton.constexpr_function
def score_factor(scale: float, cap: float) -> float:
    return 1.4426950408889634 * (cap or scale)


@triton.jit
def shares_of(scores: tl.tensor, peak: tl.tensor, FACTOR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """scores: [rows, keys]; peak: [rows], whole numbers. Returns the softmax's numerators, in float32."""
    if tl.float32 == DTYPE:  # which that rounding would make less precise
        exponents = scores * FACTOR - peak[:, None]
    else:
        exponents = tl.fma(scores, FACTOR, -(peak - ROUNDER)[:, None]) - ROUNDER
    return tl.exp2(exponents)


@triton.jit
def add_to_lanes(weights: tl.tensor, shares: tl.tensor) -> tl.tensor:
    """weights: [rows, LANES]. Key k belongs to lane k % LANES."""
    pieces = slices(shares, weights.shape[1])
    for index in tl.static_range(len(pieces)):
        weights += pieces[index]
    return weights


@triton.jit
def normalizer(weights: tl.tensor) -> tl.tensor:
    """[rows, LANES] -> [rows]"""
    return 1 / orderless_sum(weights)


@triton.jit
def with_sinks(factor: tl.tensor, peak: tl.tensor, sinks: tl.tensor) -> tl.tensor:
    """The `normalizer` once each row's sink has joined the softmax, as a score with no value. All are [rows].

    The sink's share is taken over the keys' weight, which no peak changes. It is capped, since it would
    overflow under one peak sooner than under another.
    """
    whole = tl.ceil(sinks * LOG2_E)
    share = tl.exp2(tl.fma(sinks, LOG2_E, -whole)) * tl.exp2(whole - peak) * factor
    return factor * (1 / (1 + tl.minimum(share, 2.0**32)))
