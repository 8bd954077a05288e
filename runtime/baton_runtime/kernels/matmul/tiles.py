"""The choice of a matmul's tile, from the number of tokens and the weight's shape."""

from functools import cache
from typing import NamedTuple

from triton import cdiv, next_power_of_2


class MatmulTile(NamedTuple):
    tokens: int
    outputs: int
    inputs: int
    stages: int
    norms: bool = False  # it holds all inputs of its tokens, and norms them itself

    def needed(self, tokens: int, height: int) -> int:
        tiles: int = cdiv(tokens, self.tokens) * cdiv(height, self.outputs)
        return tiles


# Each fills a processor's shared memory. Of two that cost the same, the earlier is faster.
HOPPER_TILES = (
    MatmulTile(128, 256, 64, 4),
    MatmulTile(128, 128, 64, 6),
    MatmulTile(128, 64, 64, 8),
    MatmulTile(64, 128, 64, 8),
    MatmulTile(64, 64, 128, 6),
    MatmulTile(64, 32, 128, 8),
    MatmulTile(32, 64, 128, 8),
    MatmulTile(32, 32, 256, 6),
    MatmulTile(8, 64, 128, 6),
    MatmulTile(8, 32, 256, 10),
    MatmulTile(8, 16, 256, 16),
)
SHORT_NORMING_TILE, NORMING_TILE = (
    MatmulTile(8, 16, 256, 8, norms=True),
    MatmulTile(8, 64, 256, 4, norms=True),
)
MOST_NORMED_INPUTS = 2048  # more do not fit the registers
# Measured on an H200: the cycles between two dependent products, and a processor's bytes from L2 in a cycle.
CHAIN_CYCLES, L2_BYTES = 18, 60


@cache
def hopper_tile(tokens: int, height: int, normed_inputs: int, processors: int) -> MatmulTile:
    """`normed_inputs` is the weight's width if a norm comes before it, or else 0."""
    if tokens <= NORMING_TILE.tokens and 0 < normed_inputs <= MOST_NORMED_INPUTS:
        return SHORT_NORMING_TILE if 2 * height <= SHORT_NORMING_TILE.outputs * processors else NORMING_TILE

    def cycles(tile: MatmulTile) -> float:
        """That the busiest processor takes for 16 inputs."""
        products, loads = (
            cdiv(tile.tokens, 64) * tile.outputs / 2,
            32 * (tile.tokens + tile.outputs) / L2_BYTES,
        )
        return float(cdiv(tile.needed(tokens, height), processors) * max(CHAIN_CYCLES, products, loads))

    # Tiles of fewer tokens would read the weights several times.
    return min((tile for tile in HOPPER_TILES if tile.tokens >= min(tokens, 64)), key=cycles)


def portable_tile(tokens: int, itemsize: int) -> MatmulTile:
    """Each fits 64 KiB of shared memory."""
    if tokens <= 32:
        return MatmulTile(max(8, next_power_of_2(tokens)), 32, 256 // itemsize, 4)
    side = 64 if tokens <= 256 or itemsize > 2 else 128
    return MatmulTile(side, side, 8192 // (side * itemsize), 4)
