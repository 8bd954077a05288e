"""The matrices of a model that adapters may change, and the packing of this rank's shard of one."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from baton_runtime.kernels.lora_table import MAX_RANK, aligned, table_entry
from baton_runtime.layers.linear import Linear
from baton_runtime.loader.finiteness import all_finite
from baton_runtime.lora.peft import LoRAAdapter, LoRAWeights, blamed
from baton_runtime.models.interface import Model
from baton_runtime.options import ConfigurationError, NonFiniteModel
from baton_runtime.parallel.groups import Shard


class AdaptablePart(NamedTuple):
    """One of the matrices that a linear layer stacks, and this rank's shard of it."""

    name: str
    rows: Sequence[Shard]
    columns: Shard

    def values(self, rank: int) -> int:
        return aligned(rank * (self.columns.size + sum(run.size for run in self.rows)))


class PackedAdapter(NamedTuple):
    """Its values are a mapped file without a name.

    So they outlive changes to their source, go when the process does, and take only reclaimable memory.
    """

    id: str
    values: Tensor  # as they will lie in the pool
    entries: list[int]  # a `table_entry` or 0 for each of the layout's `parts`, as if it began the pool


class AdapterLayout:
    def __init__(self, model: Model) -> None:
        self.linears = [each for each in model.modules() if isinstance(each, Linear) and each.lora_parts]
        self.parts = [AdaptablePart(*part, each.columns) for each in self.linears for part in each.lora_parts]
        self._dtype, self._layers = model.dtype, model.stage_layers

    @property
    def largest_bytes(self) -> int:
        """Of an adapter with the highest rank on every matrix."""
        return sum(part.values(MAX_RANK) for part in self.parts) * self._dtype.itemsize

    def _updates_of(self, adapter: LoRAAdapter) -> list[tuple[AdaptablePart, LoRAWeights]]:
        return [(part, own) for part in self.parts if (own := adapter.updates.get(part.name))]

    def bytes_of(self, adapter: LoRAAdapter) -> int:
        """Raises `ConfigurationError` if it is for another model."""
        updates = self._updates_of(adapter)
        with blamed(adapter.name):
            self._check_names(adapter)
            for part, own in updates:
                _check_shape(part, own)
        return sum(part.values(len(own.down)) for part, own in updates) * self._dtype.itemsize

    def pack(self, adapter: LoRAAdapter) -> PackedAdapter:
        size = self.bytes_of(adapter)
        with blamed(adapter.name):
            values = self._write(self._updates_of(adapter), size)
        return PackedAdapter(adapter.digest, values, list(self._entries(adapter)))

    def _check_names(self, adapter: LoRAAdapter) -> None:
        """The layers of another pipeline stage are left to that stage."""
        known, stage = {part.name for part in self.parts}, self._layers
        for name, update in sorted(adapter.updates.items()):
            is_elsewhere = update.layer < stage.start or stage.stop <= update.layer < stage.whole
            if name not in known and not is_elsewhere:
                raise ConfigurationError(
                    f"{name} is not a matrix of this model that can be adapted: those of dense MLPs, "
                    "and of attention other than MLA. Those of recurrent layers cannot, "
                    "nor any of a model that runs through transformers"
                )

    def _entries(self, adapter: LoRAAdapter) -> Iterator[int]:
        offset = 0
        for part in self.parts:
            rank = len(own.down) if (own := adapter.updates.get(part.name)) else 0
            yield rank and table_entry(offset, rank)
            offset += part.values(rank)

    def _write(self, used: list[tuple[AdaptablePart, LoRAWeights]], size: int) -> Tensor:
        if not size:
            return torch.empty(0, dtype=self._dtype)
        with tempfile.NamedTemporaryFile(prefix="baton-adapter-") as file:
            for part, own in used:
                file.write(self._shard(part, own).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(file.name, True, size // self._dtype.itemsize, dtype=self._dtype)

    def _shard(self, part: AdaptablePart, own: LoRAWeights) -> Tensor:
        """A rank with a shard of the inputs gets a partial update, to be summed with its partial result."""
        down = own.down[:, part.columns.span].float()
        up = torch.cat([own.up[run.span].float() for run in part.rows]).T * own.scale
        padding = torch.zeros(part.values(len(down)) - down.numel() - up.numel())
        values = torch.cat([down.flatten(), up.flatten(), padding]).to(self._dtype)
        if not all_finite([values]):  # the kernels would spread that to other adapters' tokens
            raise NonFiniteModel(
                f"{part.name} has values that are not finite in {self._dtype} at a scale of {own.scale:g}"
            )
        return values


def _check_shape(part: AdaptablePart, own: LoRAWeights) -> None:
    shape, expected = [len(own.up), own.down.shape[1]], [part.rows[0].whole, part.columns.whole]
    if shape != expected:
        raise ConfigurationError(
            f"it is for another model: its {part.name} has shape {shape}, not {expected}"
        )
