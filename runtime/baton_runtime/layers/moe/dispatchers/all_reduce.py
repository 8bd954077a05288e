"""The all-reduce dispatcher (`--moe-a2a-backend none`): every rank runs its experts on all tokens."""

import torch
from torch import Tensor

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.reference import NO_EXPERT, AddExpertOutputs, Routing
from baton_runtime.layers.moe.dispatchers.interface import MoEDispatcher, RunExperts, summed
from baton_runtime.layers.moe.expert_slots import own_slots
from baton_runtime.parallel.dp_gather import DPGather
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.parallel.rows import join_rows, split_rows


class AllReduceDispatcher(MoEDispatcher):
    def __init__(
        self, slots: int, kernels: DispatchKernels, groups: ParallelGroups, device: torch.device
    ) -> None:
        super().__init__(slots, kernels)
        self._dp_ranks, own = groups.dp.size, own_slots(slots, groups.topology)
        local_slots = [slot - own.start if slot in own else NO_EXPERT for slot in range(slots)]
        self._local_slots = torch.tensor(
            [*local_slots, NO_EXPERT], dtype=torch.int32, device=device
        )  # -1 is the last

    def run(self, x: Tensor, routing: Routing, dp_gather: DPGather, experts: RunExperts) -> AddExpertOutputs:
        if self._dp_ranks == 1:
            return experts(x, Routing(self._local_slots[routing.experts], routing.weights))
        parts = x, routing.experts + 1, routing.weights  # so that padding, which is zeros, has no expert
        x, slots, weights = split_rows(dp_gather.gather(join_rows(parts)), parts)
        own = dp_gather.scatter(summed(experts, x, Routing(self._local_slots[slots - 1], weights)))
        return lambda add_to: add_to.add_(own)

    def arrivals(self, rows: int, top_k: int) -> list[tuple[int, int]]:
        return [(rows * self._dp_ranks, top_k)]
