"""Tile sizes for the MoE kernels, and their defaults where nothing was measured.

These structs are stored in users' tuning tables: a field may be added with a default, and never changed.
"""

from msgspec import Struct
from msgspec.structs import replace

from baton_runtime.kernels.sizes import NonNegative, Size


class ExpertShape(Struct, frozen=True):
    experts: Size
    top_k: Size
    hidden: Size
    width: Size
    shared_width: NonNegative


class Tile(Struct, frozen=True):
    """One program's share of a matmul. One token means no grouping, in a kernel that has sizes of its own."""

    tokens: Size
    outputs: Size
    inputs: Size
    warps: Size
    stages: Size = 1

    def __post_init__(self) -> None:
        sides = self.tokens, self.outputs, self.inputs
        large_enough = min(sides) >= 16 or (self.tokens == 1 and self.outputs >= 2 and self.inputs >= 8)
        small_enough = self.warps <= 32 and (self.tokens > 1 or self.outputs * self.inputs <= 1 << 15)
        if any(n & (n - 1) for n in (*sides, self.warps)) or not large_enough or not small_enough:
            raise ValueError(f"no kernel has a tile of {sides} with {self.warps} warps")

    def shared_bytes(self, itemsize: int) -> int:
        """At most: a buffer of both operands for each stage."""
        return 0 if self.tokens == 1 else self.stages * (self.tokens + self.outputs) * self.inputs * itemsize


UNGROUPED = Tile(1, 32, 256, 4)


class MoETiles(Struct, frozen=True):
    up: Tile
    down: Tile
    overlap: bool = False  # whether shared experts run on a second stream


def power_of_two(count: int) -> int:
    """A step's tokens are rounded up like this to choose its tiles."""
    return 1 << (count - 1).bit_length()


def fallback(shape: ExpertShape, tokens: int, itemsize: int, shared_bytes: int) -> MoETiles:
    """By how many tokens an expert can expect. `shared_bytes` is the most that a program may have."""
    expert_tokens = tokens * shape.top_k / shape.experts
    overlap = shape.shared_width > 0 and tokens <= 128  # a larger step fills the card without it
    if tokens == 1 or (tokens <= 4 and expert_tokens <= 0.25):
        return MoETiles(UNGROUPED, UNGROUPED, overlap)
    if expert_tokens <= 8:  # bound by reading the weights, so many small programs
        tile = Tile(16, 64, 128, 4, 4)
    elif expert_tokens <= 16:
        tile = Tile(32, 128, 128, 4, 3)
    elif expert_tokens <= 64:
        tile = Tile(64, 128, 64, 4, 3)
    else:
        tile = Tile(128, 256, 64, 8, 4 if expert_tokens <= 256 else 3)
    if itemsize > 2:  # float32 is multiplied in registers
        tile = Tile(min(tile.tokens, 32), 64, 32, 4, 3)
    while tile.shared_bytes(itemsize) > shared_bytes:
        tile = replace(tile, stages=3) if tile.stages > 3 else replace(tile, outputs=tile.outputs // 2)
    return MoETiles(tile, tile, overlap)
