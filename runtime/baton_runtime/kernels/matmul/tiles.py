"""The choice of a matmul's tile, from the number of tokens and the weight's height."""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    per_processor: int = 1  # programs
    norms: bool = False  # whether it can norm its tokens, which must be one tile

    def count(self, tokens: int, height: int) -> int:
        tiles: int = cdiv(tokens, self.tokens) * cdiv(height, self.outputs)
        return tiles


# Those for few tokens take half of a processor's shared memory, so that the next kernel can fetch its weights.
HOPPER_TILES = (
    MatmulTile(8, 16, 256, 8),
    MatmulTile(8, 32, 256, 5, 2),
    MatmulTile(16, 32, 256, 4, 2),
    MatmulTile(32, 64, 128, 4, 2),
    MatmulTile(64, 32, 128, 8),
    MatmulTile(64, 64, 128, 6),
    MatmulTile(64, 128, 64, 8),
    MatmulTile(128, 128, 64, 6),
    MatmulTile(128, 256, 64, 4),
)
# One tile of tokens can be normed where it is multiplied, if it fits the registers.
NORMING_TILE, MOST_NORMED_INPUTS = MatmulTile(8, 32, 256, 4, 2, norms=True), 2048


@cache
def hopper_tile(
    tokens: int, height: int, inputs: int, gated: bool, normed: bool, processors: int
) -> MatmulTile:
    if normed and tokens <= NORMING_TILE.tokens and inputs <= MOST_NORMED_INPUTS:
        return NORMING_TILE

    def cycles(tile: MatmulTile) -> float:
        """For 16 inputs: of the tensor cores, of a processor's path from L2, or of memory."""
        each = max(18, cdiv(tile.tokens, 64) * tile.outputs / 2, (tile.tokens + tile.outputs) * 32 / 44)
        busiest: float = cdiv(tile.count(tokens, height), processors) * each
        return max(busiest, height * 32 / 2400) + busiest / 100

    return min(HOPPER_TILES, key=cycles)


def portable_tile(tokens: int, itemsize: int) -> MatmulTile:
    """Each fits 64 KiB of shared memory."""
    if tokens <= 32:
        return MatmulTile(max(8, next_power_of_2(tokens)), 32, 256 // itemsize, 4)
    side = 64 if tokens <= 256 or itemsize > 2 else 128
    return MatmulTile(side, side, 8192 // (side * itemsize), 4)
