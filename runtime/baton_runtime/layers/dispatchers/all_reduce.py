"""`--moe-a2a-backend none`: every rank sees every token, runs what it holds, and the results are summed."""

import torch
from torch import Tensor

from baton_runtime.kernels.plain_dispatch import DispatchKernels
from baton_runtime.kernels.plain_experts import NO_EXPERT, Outputs, Routing
from baton_runtime.layers.dispatch import Dispatcher, Run, summed
from baton_runtime.layers.slots import own_slots
from baton_runtime.parallel.groups import Groups
from baton_runtime.parallel.rows import join_rows, split_rows
from baton_runtime.parallel.spread import Spread


class AllReduceDispatcher(Dispatcher):
    def __init__(self, slots: int, kernels: DispatchKernels, groups: Groups, device: torch.device) -> None:
        super().__init__(slots, kernels)
        self._lanes, own = groups.across.size, own_slots(slots, groups.topology)
        places = [slot - own.start if slot in own else NO_EXPERT for slot in range(slots)]
        self._places = torch.tensor([*places, NO_EXPERT], dtype=torch.int32, device=device)  # -1 is the last

    def run(self, x: Tensor, routing: Routing, spread: Spread, experts: Run) -> Outputs:
        if self._lanes == 1:
            return experts(x, Routing(self._places[routing.experts], routing.weights))
        parts = x, routing.experts + 1, routing.weights  # so that padding, which is zeros, has no expert
        x, slots, weights = split_rows(spread.gather(join_rows(parts)), parts)
        own = spread.scatter(summed(experts, x, Routing(self._places[slots - 1], weights)))
        return lambda add_to: add_to.add_(own)

    def arrivals(self, rows: int, top_k: int) -> list[tuple[int, int]]:
        return [(rows * self._lanes, top_k)]
