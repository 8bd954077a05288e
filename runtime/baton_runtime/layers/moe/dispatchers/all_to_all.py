"""The all-to-all dispatchers' base class, and the one for `--moe-a2a-backend torch`."""

from abc import abstractmethod

import torch
from torch import Tensor

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.reference import NO_EXPERT, AddExpertOutputs, Routing
from baton_runtime.layers.moe.dispatchers.interface import MoEDispatcher, RunExperts, summed
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.parallel.rows import join_rows, split_rows


class AllToAllDispatcher(MoEDispatcher):
    """Sends a token only to the ranks that have its experts, which are never sliced.

    The ranks of an attention TP group all have the same tokens, so each sends its own share of them.
    """

    def __init__(self, slots: int, kernels: DispatchKernels, groups: ParallelGroups, fp8: bool) -> None:
        super().__init__(slots, kernels)
        self.fp8, self.graph_rows = fp8, 0
        self._tp, self._attn_tp = groups.tp, groups.attn_tp
        self._each = slots // groups.tp.size

    def run(self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: RunExperts) -> AddExpertOutputs:
        own = self._attn_tp.shard(len(x)).span
        sums = self.exchange(x[own], routing.of(own), self._part(dp_gather.most(x)), experts)

        def add(add_to: Tensor) -> Tensor:
            add_to[own].add_(sums)
            return add_to

        return add

    def arrivals(self, rows: int, top_k: int) -> list[tuple[int, int]]:
        return [(self._part(rows) * self._tp.size, top_k)]

    @abstractmethod
    def exchange(self, x: Tensor, routing: Routing, most: int, experts: RunExperts) -> Tensor:
        """The experts' weighted sum for each row of `x`, which may have none. No rank has over `most`."""

    def _part(self, rows: int) -> int:
        return -(-rows // self._attn_tp.size)


class TorchDispatcher(AllToAllDispatcher):
    """The host waits to learn how many tokens come, so this cannot be in a graph."""

    def exchange(self, x: Tensor, routing: Routing, most: int, experts: RunExperts) -> Tensor:
        tp, each = self._tp, self._each
        owners = routing.experts // each  # NO_EXPERT stays negative
        goes = (owners == torch.arange(tp.size, device=x.device)[:, None, None]).any(2)  # [ranks, tokens]
        counts, ones = goes.sum(1), [1] * tp.size
        sent, received = torch.stack([counts, tp.all_to_all(counts, ones, ones)]).tolist()
        tokens = goes.nonzero()[:, 1]

        parts = (*routing, *(self.kernels.compress(x) if self.fp8 else (x,)))
        slots, weights, rows, *scales = split_rows(
            tp.all_to_all(join_rows(parts)[tokens], sent, received), parts
        )
        if scales:
            rows = self.kernels.expand(rows, scales[0], x.dtype)
        local_slots = torch.where(slots // each == tp.rank, slots % each, NO_EXPERT)
        returned = tp.all_to_all(summed(experts, rows, Routing(local_slots, weights)), received, sent)

        sums = torch.zeros_like(x, dtype=torch.float32)
        for some, results in zip(tokens.split(sent), returned.split(sent), strict=True):
            sums.index_add_(0, some, results.float())  # a rank at a time, so the order of adding is fixed
        return sums
