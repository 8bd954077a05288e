"""The expert-parallel load balancer (EPLB), which moves experts between ranks while they serve."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from baton_runtime.layers.moe.expert_placement import improved_placement, moves
from baton_runtime.layers.moe.experts import RoutedExperts
from baton_runtime.load import ExpertBalance
from baton_runtime.parallel.groups import ParallelGroups
from baton_runtime.parallel.rows import join_rows, split_rows

MEASURING_STEPS = 1000  # where nothing is to be moved
TRANSIT_BYTES = 64 << 20  # about the most that a rank sends or receives at once


class ExpertBalancer:
    """Every rank of a stage launches every step, so by counting them all reach the same step boundaries.

    The layers are rebalanced one at a time, evenly over `steps` steps, so that no pause is longer than one
    layer's move. With `steps` of 0 they are only measured.
    """

    def __init__(self, layers: Sequence[RoutedExperts], groups: ParallelGroups, steps: int) -> None:
        self.balance = ExpertBalance()  # replaced whole, since other threads read it
        self._tp, self._topology, self._may_move = groups.tp, groups.topology, steps > 0
        self._layers = [(layer, layer.slots) for layer in layers if layer.slots]
        self._every, self._steps = max(1, (steps or MEASURING_STEPS) // len(layers)), 0
        self._loads = [[0] * slots.experts for _, slots in self._layers]
        self._latest = [(0, 0.0)] * len(layers)  # the tokens of the busiest set, and their mean
        # Slices of an expert may differ in width, and all ranks must split a move into equally many chunks.
        largest = max(sum(stack[0].nbytes for stack in layer.stacks()) for layer in layers)
        self._expert_bytes = -self._tp.all_min([-largest])[0]
        if self._may_move:  # NCCL takes memory when two ranks first talk, and later none may be left
            ones, device = [1] * self._tp.size, layers[0].stacks()[0].device
            self._tp.all_to_all(torch.zeros(len(ones), device=device), ones, ones)

    def before_step(self) -> None:
        rounds, rest = divmod(self._steps, self._every)
        if not self._steps:  # warm-up steps are no load
            for _, slots in self._layers:
                slots.expert_map.tokens.zero_()
        elif not rest:
            self._rebalance((rounds - 1) % len(self._layers))
        self._steps += 1

    @torch.inference_mode()
    def rearrange(self, layer: RoutedExperts, placement: list[int]) -> int:
        """Between two steps, on every rank of the stage. Returns how many slots changed."""
        assert layer.slots
        if changes := moves(layer.slots.held, placement, self._topology.ep_size):
            self._move(layer, changes, len(layer.slots.own))
            layer.slots.hold(placement)
        return len(changes)

    def _rebalance(self, index: int) -> None:
        (layer, slots), sets, moved = self._layers[index], self._topology.ep_size, self.balance.moves
        # Each rank of an attention TP group has counted all of the group's tokens.
        counts = self._tp.all_reduce(slots.expert_map.tokens).cpu() // self._topology.attn_tp_size
        slots.expert_map.tokens.zero_()
        self._latest[index] = int(counts.view(sets, -1).sum(1).max()), int(counts.sum()) / sets
        loads = self._loads[index] = [load // 2 for load in self._loads[index]]
        for expert, count in zip(slots.held, counts.tolist(), strict=True):
            loads[expert] += count
        if self._may_move and (placement := improved_placement(loads, slots.held, sets)):
            moved += self.rearrange(layer, placement)
        busiest, mean = map(sum, zip(*self._latest, strict=True))
        self.balance = ExpertBalance(busiest, mean, moved)

    def _move(self, layer: RoutedExperts, changes: list[tuple[int, int]], each: int) -> None:
        """A chunk of every expert is read before that chunk of any is written, so two slots may swap."""
        stacks = [stack.view(each, -1).view(torch.uint8) for stack in layer.stacks()]
        own, device = self._topology.expert_set, stacks[0].device
        # Both ends list what passes between them in the order of the slots that it goes to.
        leaving = sorted((to // each, to, source % each) for source, to in changes if source // each == own)
        arriving = sorted((source // each, to, to % each) for source, to in changes if to // each == own)
        (sent, sources), (received, targets) = self._splits(leaving, device), self._splits(arriving, device)
        most = max(
            max(Counter(slot // each for slot in ends).values()) for ends in zip(*changes, strict=True)
        )
        chunks = -(-most * self._expert_bytes // TRANSIT_BYTES)
        for columns in zip(*(stack.tensor_split(chunks, 1) for stack in stacks), strict=True):
            arrived = self._tp.all_to_all(join_rows([chunk[sources] for chunk in columns]), sent, received)
            for chunk, rows in zip(columns, split_rows(arrived, columns), strict=True):
                chunk[targets] = rows

    def _splits(
        self, transfers: list[tuple[int, int, int]], device: torch.device
    ) -> tuple[list[int], Tensor]:
        """How many are with each rank, and their local slots. A rank deals with those that hold its slice."""
        counts, topology = [0] * self._tp.size, self._topology
        for other, _, _ in transfers:
            counts[other * topology.expert_slices + topology.expert_slice] += 1
        return counts, torch.tensor(
            [local_slot for _, _, local_slot in transfers], dtype=torch.long, device=device
        )
