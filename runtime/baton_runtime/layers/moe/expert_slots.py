"""Expert slots: with expert parallelism, each EP rank has equally many, and each holds one expert."""

from collections.abc import Sequence

import torch

from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels, ExpertMap
from baton_runtime.kernels.moe.reference import Routing
from baton_runtime.topology import Topology


def own_slots(slots: int, topology: Topology) -> range:
    each = slots // topology.ep_size
    return range(topology.expert_set * each, (topology.expert_set + 1) * each)


class ExpertSlots:
    """`held` has the expert in each slot, and is the same on all ranks of the stage."""

    def __init__(
        self, experts: int, slots: int, kernels: DispatchKernels, topology: Topology, device: torch.device
    ) -> None:
        self.experts, self.own = experts, own_slots(slots, topology)
        self._kernels = kernels
        self._first_copy = topology.dp_rank  # or every DP rank would begin with the same copy
        self.expert_map = ExpertMap(
            torch.empty(experts, slots - experts + 1, dtype=torch.int32, device=device),
            torch.empty(experts, dtype=torch.int32, device=device),
            torch.zeros(slots, dtype=torch.int64, device=device),
        )
        self.hold([slot % experts for slot in range(slots)])

    def hold(self, held: Sequence[int]) -> None:
        self.held, max_copies = list(held), self.expert_map.slots.shape[1]
        copies: list[list[int]] = [[] for _ in range(self.experts)]
        for slot, expert in enumerate(held):
            copies[expert].append(slot)
        self.expert_map.slots.copy_(torch.tensor([some + [0] * (max_copies - len(some)) for some in copies]))
        self.expert_map.copies.copy_(torch.tensor([len(some) for some in copies]))

    def assign(self, routing: Routing) -> Routing:
        """The same routing by slots."""
        return Routing(
            self._kernels.assign(routing.experts, self.expert_map, self._first_copy), routing.weights
        )
