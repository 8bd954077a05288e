"""The search for fast tiles. It climbs from the default, because each tile takes a second to compile."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from msgspec.structs import replace

from baton_runtime.kernels.moe.tiles import ExpertShape, MoETiles, Tile, fallback, power_of_two

MIN_GAIN = 0.01  # less is noise
MOST_TOKENS_UNGROUPED = 16
# Fields that are doubled or halved together.
MOVES = ("tokens", "outputs", "inputs", "warps", "tokens warps", "outputs warps", "inputs warps")


@dataclass(frozen=True)
class TileSearch:
    shape: ExpertShape
    itemsize: int
    shared_bytes: int

    def default(self, tokens: int) -> MoETiles:
        return fallback(self.shape, tokens, self.itemsize, self.shared_bytes)

    def best(
        self, tokens: int, measure: Callable[[MoETiles], float], hint: MoETiles | None
    ) -> tuple[MoETiles, float]:
        """`measure` gives a time, or infinity for tiles that fail. `hint` won at a smaller size."""
        measure, best = cache(measure), self.default(tokens)

        def take_best(candidates: list[MoETiles]) -> bool:
            nonlocal best
            winner = min(candidates, key=measure, default=best)
            if improves := measure(winner) < measure(best) * (1 - MIN_GAIN):
                best = winner
            return improves

        starts = [replace(hint, overlap=best.overlap)] if hint else []
        if tokens <= MOST_TOKENS_UNGROUPED:  # no move leads from one form of kernel to the other
            starts += [self.default(1), self.default(MOST_TOKENS_UNGROUPED)]
        else:  # the hint may be from a far smaller size, and ungrouped kernels cannot launch the largest
            starts = [start for start in starts if min(start.up.tokens, start.down.tokens) > 1]
        take_best(starts)
        for matmul in ("up", "down"):
            while take_best([replace(best, **{matmul: t}) for t in self._neighbours(best, matmul, tokens)]):
                pass
        if self.shape.shared_width:
            take_best([replace(best, overlap=not best.overlap)])
        return best, measure(best)

    def _neighbours(self, tiles: MoETiles, matmul: str, tokens: int) -> Iterator[Tile]:
        tile: Tile = getattr(tiles, matmul)
        if tile.tokens == 1:
            return
        changes = [
            {name: int(getattr(tile, name) * factor) for name in move.split()}
            for move in MOVES
            for factor in (2, 0.5)
        ]
        changes += [{"stages": stages} for stages in (tile.stages - 1, tile.stages + 1) if 2 <= stages <= 6]
        for change in changes:
            with suppress(ValueError):  # no kernel has such a tile
                if self._is_sensible(other := replace(tile, **change), matmul, tokens):
                    yield other

    def _is_sensible(self, tile: Tile, matmul: str, tokens: int) -> bool:
        """A tile that overflows the registers is slow to run, and very slow to compile."""
        threads, shape = 32 * tile.warps, self.shape
        if tile.warps > 16 or tile.inputs > power_of_two(shape.hidden if matmul == "up" else shape.width):
            return False
        fits = tile.shared_bytes(self.itemsize) <= self.shared_bytes and max(tile.outputs, tile.inputs) <= 256
        return fits and tile.tokens <= max(16, tokens) and 4 <= tile.tokens * tile.outputs // threads <= 128
