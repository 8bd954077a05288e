"""`TokenAdapters`: which LoRA adapter each token of a forward pass has, and where their weights are."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from torch import Tensor, nn

from baton_runtime.kernels.lora_table import LoRAUpdate


class TokenAdapters(NamedTuple):
    slots: Tensor  # int32 [tokens]: in the adapter pool, or 0 for the base model
    updates: Mapping[nn.Module, LoRAUpdate]  # by linear layer

    def with_slots(self, slots: Tensor) -> Self:
        return self._replace(slots=slots)
