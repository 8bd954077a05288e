"""A layer's experts, divided among ranks. Each set of ranks has equally many slots, which hold one each."""

from collections.abc import Sequence

import torch

from baton_runtime.kernels.moe.dispatch_reference import Directory, DispatchKernels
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
        self._kernels, self._turn = kernels, topology.dp_rank  # or every lane would begin with the same copy
        self.directory = Directory(
            torch.empty(experts, slots - experts + 1, dtype=torch.int32, device=device),
            torch.empty(experts, dtype=torch.int32, device=device),
            torch.zeros(slots, dtype=torch.int64, device=device),
        )
        self.hold([slot % experts for slot in range(slots)])

    def hold(self, held: Sequence[int]) -> None:
        self.held, room = list(held), self.directory.slots.shape[1]
        copies: list[list[int]] = [[] for _ in range(self.experts)]
        for slot, expert in enumerate(held):
            copies[expert].append(slot)
        self.directory.slots.copy_(torch.tensor([some + [0] * (room - len(some)) for some in copies]))
        self.directory.copies.copy_(torch.tensor([len(some) for some in copies]))

    def assign(self, routing: Routing) -> Routing:
        """The same routing by slots."""
        return Routing(self._kernels.assign(routing.experts, self.directory, self._turn), routing.weights)
