"""The table through which kernels find each adapter's matrices in the adapter pool."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from baton_runtime.protocol.variants import ADAPTER

SLOTS = ADAPTER + 1  # slot 0 stays empty, for the tokens that have no adapter
MAX_RANK = 512
RANK_BITS = MAX_RANK.bit_length()
ALIGNMENT = 16  # in values


def aligned(values: int) -> int:
    return -(-values // ALIGNMENT) * ALIGNMENT


def table_entry(offset: int, rank: int = 0) -> int:
    """`offset` is aligned. Adding the entry of an offset without a rank moves another entry by that much."""
    return (offset // ALIGNMENT << RANK_BITS) + rank


class LoRAUpdate(NamedTuple):
    """Every adapter's update of a matmul that has up to three parts, whose outputs number `heights`.

    At an entry's offset lie `down` [rank, inputs] and then `up` [rank, outputs], which has the scale in it.
    """

    weights: Tensor  # [values]: the whole pool
    table: Tensor  # int64 [parts, SLOTS]: a `table_entry`, or 0 where the adapter leaves the part alone
    heights: list[int]

    @classmethod
    def of(cls, matrices: dict[tuple[int, int], tuple[Tensor, Tensor]], heights: Sequence[int]) -> Self:
        """A pool for one matmul alone, with `down` and `up` by part and slot."""
        table, runs, offset = torch.zeros(len(heights), SLOTS, dtype=torch.int64), [], 0
        for place, (down, up) in matrices.items():
            table[place], values = table_entry(offset, len(down)), down.numel() + up.numel()
            runs += [down.flatten(), up.flatten(), up.new_zeros(aligned(values) - values)]
            offset += aligned(values)
        return cls(torch.cat(runs), table.to(runs[0].device), list(heights))

    def matrices(self, entry: int, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
        """`down` and `up`."""
        units, rank = divmod(entry, 1 << RANK_BITS)
        both = self.weights.narrow(0, units * ALIGNMENT, rank * (inputs + outputs))
        return both[: rank * inputs].view(rank, inputs), both[rank * inputs :].view(rank, outputs)
