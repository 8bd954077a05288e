"""A rank's routed experts: all of a layer's or those in its slots, whole or a slice of each."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from baton_runtime.kernels.moe.reference import ExpertWeights, Outputs, Routing
from baton_runtime.kernels.quantized.matrix import Matrix, tensors_of
from baton_runtime.layers.blocks import width_of
from baton_runtime.layers.config import MoEConfig
from baton_runtime.layers.linear import BuildContext, LoadableModule, WeightShard
from baton_runtime.layers.moe.expert_slots import ExpertSlots


class Experts(LoadableModule):
    def __init__(self, block: str, hidden: int, moe: MoEConfig, at: BuildContext) -> None:
        super().__init__()
        self._block, self._names, self._kernels = block, moe.names, at.experts
        self._count, self._hidden, topology = moe.rule.experts, hidden, at.groups.topology
        self._inner = width_of(moe.width, topology.expert_slices, topology.expert_slice)
        self.slots = None
        if topology.ep_size > 1:
            self.slots = ExpertSlots(
                self._count, at.dispatcher.slots, at.dispatcher.kernels, topology, at.device
            )
        count, width = len(self.held), self._inner.size
        # Any expert may come to lie in any slot, so all of a layer's share one scheme.
        matrices = *self._names.up, self._names.down
        scheme = at.scheme([f"{block}.{name.format(e)}" for e in range(self._count) for name in matrices])
        self.weights = ExpertWeights(
            at.matrix(scheme, [width, width], hidden, count), at.matrix(scheme, [hidden], width, count)
        )

    @property
    def held(self) -> list[int]:
        return [self.slots.held[slot] for slot in self.slots.own] if self.slots else list(range(self._count))

    def stacks(self) -> list[Tensor]:
        """All that must move with an expert. Each is contiguous, with an entry for each of `held`."""
        return [tensor for stack in self.weights for tensor in tensors_of(stack)]

    def weight_shards(self) -> Iterator[WeightShard]:
        names, (up, down), inner, hidden = self._names, self.weights, self._inner, self._hidden
        halves: Sequence[Matrix] = up.chunk(2, 1)
        for name, stack in zip(names.up, halves, strict=True):
            yield from self._pieces(name, stack, (inner.whole, hidden), (inner.span, slice(0, hidden)))
        yield from self._pieces(names.down, down, (hidden, inner.whole), (slice(0, hidden), inner.span))

    def forward(self, x: Tensor, routing: Routing) -> Outputs:
        """x: [tokens, hidden], routed by position in `held`."""
        return self._kernels.run(x, routing, self.weights)

    def _pieces(
        self, name: str, stack: Matrix, shape: tuple[int, int], part: tuple[slice, slice]
    ) -> Iterator[WeightShard]:
        """`shape` and `part` are those of one expert's matrix."""
        tensor = f"{self._block}.{name}.weight"
        for place, expert in enumerate(self.held):
            yield WeightShard(tensor.format(expert), stack[place], shape, part)
