"""The RMSNorm module, and the settings that all of a model's norms share."""

from collections.abc import Iterator

import torch
from msgspec import Struct

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard


class NormSpec(Struct, frozen=True):
    eps: float
    offset: float = 0.0  # added to the stored weights


class RMSNorm(LoadableModule):
    """Holds a norm's weight for the kernels, most of which apply it together with the next operation.

    With an offset the weight is float32, since the sum in 16 bits would lose a small weight's digits.
    """

    def __init__(self, name: str, width: int, spec: NormSpec, ctx: BuildContext) -> None:
        super().__init__()
        self._name, self._offset = name, spec.offset
        self.norm = NormWeights(ctx.empty(width).to(torch.float32 if spec.offset else ctx.dtype), spec.eps)

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._name}.weight", self.norm.weight)

    def process_weights_after_loading(self) -> None:
        if self._offset:
            self.norm.weight.add_(self._offset)
