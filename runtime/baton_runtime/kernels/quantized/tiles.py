"""Tile sizes for the quantized kernels. Those for block scales and AWQ come from sweeps on an H200."""

import math
from functools import cache, partial

import triton

from baton_runtime.kernels.moe.tiles import Tile, power_of_two
from baton_runtime.kernels.quantized.matrix import QuantizedMatrix, QuantScheme

# The numbers of tokens that have kernels of their own. The last stands for all that are larger.
SIZES = (1, 16, 32, 64, 128, 256, 512, 1024)
MOST_SPLITS = 8
MATVEC_ROWS, MATVEC_REGISTERS = 8, 96


@cache
def matvec_tile(height: int, inputs: int, scheme: QuantScheme) -> tuple[int, int, int]:
    """Rows, stored elements of each in a tile, and warps. A thread has one run of every row of a tile.

    More rows share the work on the token, and more tiles that of adding up the threads. Both take registers.
    """
    run, registers = (4, 8) if scheme.weights == "int4" else (8, 2)
    rows = math.gcd(height, MATVEC_ROWS if height >= 2048 and inputs <= 8192 else MATVEC_ROWS // 2)
    tiles = max(1, MATVEC_REGISTERS // (rows * (registers + (scheme.group > 0))))
    warps = min(16, power_of_two(triton.cdiv(inputs // scheme.packing, 32 * run * tiles)))
    return rows, 32 * warps * run, warps


@cache
def matmul_tile(tokens: int, scheme: QuantScheme, itemsize: int, shared_bytes: int) -> Tile:
    """`tokens` is a power of two, and `itemsize` is the activations' before any rounding."""
    fit, large_shared = partial(_tile, scheme, itemsize, shared_bytes), shared_bytes > 200 << 10
    if tokens <= 16:  # bound by reading the weights, so many small programs
        return fit(16, 64, 4, 4)
    if _has_blocks(scheme) and tokens >= 64:
        return fit(64, 64, 4, 6) if tokens <= 256 else fit(64, 128, 4, 3)
    if _is_awq(scheme, itemsize) and tokens >= 64:
        return (
            fit(64, 64, 4, 4) if tokens == 64 else fit(min(tokens, 256 if large_shared else 128), 128, 8, 4)
        )
    if tokens <= 64 or scheme.group or not scheme.activations:  # a group's sums need registers of their own
        return fit(min(tokens, 64), 128, 4, 4)
    return fit(256 if tokens >= SIZES[-1] and large_shared else 128, 128, 8, 4)


@cache
def expert_tile(expert_tokens: float, scheme: QuantScheme, itemsize: int, shared_bytes: int) -> Tile:
    """`expert_tokens` is an expert's mean. A tile should hold an expert that has twice as many."""
    tokens = max(16, power_of_two(int(2 * expert_tokens) or 1))
    if _has_blocks(scheme):
        return _tile(scheme, itemsize, shared_bytes, min(tokens, 64), 128, 4, 4 if tokens >= 64 else 3)
    if _is_awq(scheme, itemsize) and tokens >= 64:
        wide = matmul_tile(256, scheme, itemsize, shared_bytes)
        return wide if expert_tokens >= 256 else _tile(scheme, itemsize, shared_bytes, 64, 128, 4, 4)
    return matmul_tile(min(tokens, 128), scheme, itemsize, shared_bytes)


def in_blocks(weight: QuantizedMatrix, tile: Tile, gated: bool) -> bool:
    """Whether `block_matmul` can take this matmul. Hopper wants 64 rows of its left operand."""
    (height, inputs), scheme = weight.shape[-2:], weight.scheme
    whole = height % (2 * scheme.rows if gated else scheme.rows) == inputs % tile.inputs == 0
    return _has_blocks(scheme) and tile.tokens >= 64 and whole


def _has_blocks(scheme: QuantScheme) -> bool:
    return scheme.weights == scheme.activations and scheme.group > 0 and scheme.rows == 128


def _is_awq(scheme: QuantScheme, itemsize: int) -> bool:
    """And on tensor cores, which float32 is not."""
    return scheme.weights == "int4" and not scheme.activations and itemsize == 2


def _tile(
    scheme: QuantScheme, itemsize: int, shared_bytes: int, tokens: int, outputs: int, warps: int, stages: int
) -> Tile:
    """With as many of those stages as fit."""
    inputs, weights = scheme.group or 128, outputs // 2 if scheme.weights == "int4" else outputs
    stage = inputs * (tokens * (1 if scheme.activations else itemsize) + weights)
    return Tile(tokens, outputs, inputs, warps, max(1, min(stages, shared_bytes // stage)))


@cache
def splits_for(tokens: int, height: int, inputs: int, tile: Tile, processors: int) -> int:
    """A matmul with too few tiles to occupy the GPU is also cut along its inputs."""
    outputs, blocks, splits = height * tokens // tile.tokens, triton.cdiv(inputs, tile.inputs), 1
    most = min(MOST_SPLITS, blocks // 4) if tokens < SIZES[-1] else 1
    while 2 * splits <= most and blocks % (2 * splits) == 0 and outputs * splits < 96 * processors:
        splits *= 2
    return splits
