"""Attention DP's gather and scatter, around a layer that all DP ranks of a pipeline stage share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from baton_runtime.parallel.groups import ParallelGroups


class DPGather:
    """`rows` are how many each DP rank has in one step. With one DP rank they are not used.

    The rows are padded to the longest, gathered, and reduce-scattered. Where that would be mostly padding, as
    when one DP rank of many has a prompt, they are laid end to end and all-reduced, which moves less.
    """

    def __init__(self, groups: ParallelGroups, rows: Sequence[int] = ()) -> None:
        self._attn_tp, self._dp, self._rows = groups.attn_tp, groups.dp, rows
        self._tp, self._has_fixed_order = groups.tp, groups.has_fixed_order
        self._packed = 2 * sum(rows) < len(rows) * max(rows, default=0)

    def most(self, x: Tensor) -> int:
        """The rows of the longest DP rank, where `x` is this one's."""
        return max(self._rows) if self._dp.size > 1 else len(x)

    def gather(self, x: Tensor, fill: int = 0) -> Tensor:
        """x: [this DP rank's rows, ...]. Returns the rows of all DP ranks, and perhaps some of `fill`."""
        if self._dp.size == 1:
            return x
        if self._packed:
            everyone = x.new_zeros(sum(self._rows), *x.shape[1:])
            self._own(everyone).copy_(x)
            return self._dp.all_reduce(everyone)
        if padding := max(self._rows) - len(x):
            x = torch.cat([x, x.new_full((padding, *x.shape[1:]), fill)])
        return self._dp.all_gather(x.contiguous())

    def reduce(self, partial: Tensor) -> Tensor:
        """partial: rows as `gather` gave them, which are overwritten. Returns this DP rank's, summed."""
        if self._dp.size == 1:
            return self._tp.all_reduce(partial)
        if self._packed and not self._has_fixed_order:  # one collective, which adds in another order than two
            return self._own(self._tp.all_reduce(partial))
        return self._attn_tp.all_reduce(self.scatter(partial))

    def scatter(self, partial: Tensor) -> Tensor:
        """As `reduce`, but the sum over this DP rank's ranks is left to the caller."""
        if self._packed:
            return self._own(self._dp.all_reduce(partial))
        return self._dp.reduce_scatter(partial)[: self._rows[self._dp.rank]]

    def _own(self, packed: Tensor) -> Tensor:
        dp_rank = self._dp.rank
        return packed.narrow(0, sum(self._rows[:dp_rank]), self._rows[dp_rank])


NO_DP = DPGather(ParallelGroups())
