"""How the quantized kernels cut up their work. Tiles for blocks and AWQ come from sweeps on an H200."""

import math
from functools import cache, partial

import triton

from baton_runtime.kernels.moe.tiles import Tile, power_of_two
from baton_runtime.kernels.quantized.matrix import Quantized, Scheme

# The numbers of tokens that have kernels of their own. The last stands for all that are larger.
SIZES = (1, 16, 32, 64, 128, 256, 512, 1024)
MOST_SPLITS = 8
MATVEC_ROWS, MATVEC_REGISTERS = 8, 96


@cache
def matvec_tile(height: int, inputs: int, scheme: Scheme) -> tuple[int, int, int]:
    """Rows, stored elements of each in a tile, and warps. A thread has one run of every row of a tile.

    More rows share the work on the token, and more tiles that of adding up the threads. Both take registers.
    """
    run, registers = (4, 8) if scheme.weights == "int4" else (8, 2)
    rows = math.gcd(height, MATVEC_ROWS if height >= 2048 and inputs <= 8192 else MATVEC_ROWS // 2)
    tiles = max(1, MATVEC_REGISTERS // (rows * (registers + (scheme.group > 0))))
    warps = min(16, power_of_two(triton.cdiv(inputs // scheme.packing, 32 * run * tiles)))
    return rows, 32 * warps * run, warps


@cache
def product_tile(tokens: int, scheme: Scheme, itemsize: int, room: int) -> Tile:
    """`tokens` is a power of two, `itemsize` is before any rounding, and `room` is the shared memory."""
    fit, roomy = partial(_tile, scheme, itemsize, room), room > 200 << 10
    if tokens <= 16:  # bound by reading the weights, so many small programs
        return fit(16, 64, 4, 4)
    if _has_blocks(scheme) and tokens >= 64:
        return fit(64, 64, 4, 6) if tokens <= 256 else fit(64, 128, 4, 3)
    if _is_awq(scheme, itemsize) and tokens >= 64:
        return fit(64, 64, 4, 4) if tokens == 64 else fit(min(tokens, 256 if roomy else 128), 128, 8, 4)
    if tokens <= 64 or scheme.group or not scheme.activations:  # a group's sums need registers of their own
        return fit(min(tokens, 64), 128, 4, 4)
    return fit(256 if tokens >= SIZES[-1] and roomy else 128, 128, 8, 4)


@cache
def expert_tile(crowd: float, scheme: Scheme, itemsize: int, room: int) -> Tile:
    """`crowd` is the tokens that an expert can expect. A tile should hold one that has twice as many."""
    tokens = max(16, power_of_two(int(2 * crowd) or 1))
    if _has_blocks(scheme):
        return _tile(scheme, itemsize, room, min(tokens, 64), 128, 4, 4 if tokens >= 64 else 3)
    if _is_awq(scheme, itemsize) and tokens >= 64:
        wide = product_tile(256, scheme, itemsize, room)
        return wide if crowd >= 256 else _tile(scheme, itemsize, room, 64, 128, 4, 4)
    return product_tile(min(tokens, 128), scheme, itemsize, room)


def in_blocks(weight: Quantized, tile: Tile, gated: bool) -> bool:
    """Whether `block_product` can take this product. Hopper wants 64 rows of its left operand."""
    (height, inputs), scheme = weight.shape[-2:], weight.scheme
    whole = height % (2 * scheme.rows if gated else scheme.rows) == inputs % tile.inputs == 0
    return _has_blocks(scheme) and tile.tokens >= 64 and whole


def _has_blocks(scheme: Scheme) -> bool:
    return scheme.weights == scheme.activations and scheme.group > 0 and scheme.rows == 128


def _is_awq(scheme: Scheme, itemsize: int) -> bool:
    """And on tensor cores, which float32 is not."""
    return scheme.weights == "int4" and not scheme.activations and itemsize == 2


def _tile(
    scheme: Scheme, itemsize: int, room: int, tokens: int, outputs: int, warps: int, stages: int
) -> Tile:
    """With as many of those stages as fit."""
    inputs, weights = scheme.group or 128, outputs // 2 if scheme.weights == "int4" else outputs
    stage = inputs * (tokens * (1 if scheme.activations else itemsize) + weights)
    return Tile(tokens, outputs, inputs, warps, max(1, min(stages, room // stage)))


@cache
def splits_for(tokens: int, height: int, inputs: int, tile: Tile, processors: int) -> int:
    """A product with too few tiles to occupy the GPU is also cut along its inputs."""
    outputs, blocks, splits = height * tokens // tile.tokens, triton.cdiv(inputs, tile.inputs), 1
    most = min(MOST_SPLITS, blocks // 4) if tokens < SIZES[-1] else 1
    while 2 * splits <= most and blocks % (2 * splits) == 0 and outputs * splits < 96 * processors:
        splits *= 2
    return splits
