"""Copying a checkpoint's tensors into a model."""

import logging
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from msgspec import structs
from torch import Tensor, nn

from baton_runtime.layers.config import ModelConfig, Quantization
from baton_runtime.layers.linear import BuildContext, LoadableModule, WeightShard
from baton_runtime.loader.kv_scales import read_kv_scales
from baton_runtime.loader.packed import PackedWeights, plain, shaped
from baton_runtime.loader.stacked_experts import unstacked
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.tensor_names import (
    HEAD,
    TABLE,
    check_names,
    is_beside,
    must_be_placed,
    no_place_for,
    own_names,
)
from baton_runtime.models.decoder import Decoder
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import RankGroup

log = logging.getLogger(__name__)

THREADS = 8


def weight_shards(model: nn.Module) -> list[WeightShard]:
    return [piece for m in model.modules() if isinstance(m, LoadableModule) for piece in m.weight_shards()]


class WeightLoader:
    """Fills modules with a checkpoint's tensors. `stored` has the checkpoint's own name for each of ours."""

    def __init__(
        self,
        stored: Mapping[str, str],
        tensor: Callable[[str], Tensor],
        quantization: Quantization | None = None,
    ) -> None:
        self._stored, self._tensor = stored, tensor
        self._packed = quantization and PackedWeights(quantization, stored, tensor)
        self.names = self._packed.matrices() if self._packed else sorted(stored)

    def placement(self, at: BuildContext, fp8_kv: bool) -> BuildContext:
        """For building the modules that it is to fill."""
        at = replace(at, scheme=self._packed.scheme) if self._packed else at
        return replace(at, kv_scales=partial(read_kv_scales, self._stored, self._tensor)) if fp8_kv else at

    def check(self, module: nn.Module) -> set[str]:
        """Returns the names that it wants. No tensor is read."""
        wanted = {piece.name for piece in weight_shards(module)}
        if missing := sorted(wanted.difference(self.names)):
            raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        return wanted

    def fill(self, module: nn.Module) -> None:
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self._copy, weight_shards(module)))
        for part in module.modules():
            if isinstance(part, LoadableModule):
                part.settle()

    def _copy(self, piece: WeightShard) -> None:
        if not (self._packed and self._packed.load(piece)):
            name, target = self._stored[piece.name], cast(Tensor, piece.target)
            whole = shaped(name, self._tensor(piece.name), piece.shape or target.shape)
            target.copy_(plain(name, whole)[piece.index])


def build_model(config: ModelConfig, at: BuildContext, sources: TensorFiles) -> tuple[Decoder, WeightLoader]:
    """The model has room for its weights, and the loader has yet to fill it."""
    check_names(config, sources)
    stored = own_names(config, sources)
    mm_inputs: dict[str, Callable[[], Tensor]] = {}

    def tensor(name: str) -> Tensor:
        return mm_inputs[name]() if name in mm_inputs else sources[stored[name]]

    present = dict(stored)
    for stack, parts in unstacked(config.moe, stored, tensor).items() if config.moe else ():
        mm_inputs |= parts
        present |= dict.fromkeys(parts, present.pop(stack))
    loader = WeightLoader(present, tensor, config.quantization)
    if config.tie_word_embeddings and {HEAD, TABLE} <= stored.keys() and _differ(tensor(HEAD), tensor(TABLE)):
        log.warning("%s differs from the embeddings, so it is used despite tie_word_embeddings", HEAD)
        config = structs.replace(config, tie_word_embeddings=False)
    bare = TABLE in stored and "model" not in stored[TABLE].split(".")  # saved from the decoder alone
    stores_head = HEAD in stored or (config.needs_head and not bare)
    model = Decoder(config, loader.placement(at, config.fp8_kv), stores_head)
    unused = wanted_by_none(loader.names, loader.check(model), at.groups.replica)
    if extra := next((name for name in unused if must_be_placed(config, name)), None):
        raise no_place_for(present.get(extra, extra))
    if beside := [name for name in unused if is_beside(config, name)]:
        log.warning("skipping %d tensors that are no part of the model, such as %s", len(beside), beside[0])
    return model, loader


def _differ(head: Tensor, table: Tensor) -> bool:
    """A merged adapter may have trained the head and left the config tied."""
    quantized = 1 in (head.itemsize, table.itemsize)
    return quantized or not torch.equal(head, table)


def require_same_names(names: list[str], replica: RankGroup) -> None:
    """Ranks call it before they exchange a value for each name."""
    digest = zlib.crc32(" ".join(names).encode())
    if sum(replica.least([digest, -digest])):
        raise ConfigurationError("the ranks of this replica have checkpoints with different tensors")


def wanted_by_none(names: list[str], wanted: set[str], replica: RankGroup) -> list[str]:
    """A rank cannot tell another's tensor from one that has no place, so they compare."""
    require_same_names(names, replica)
    unwanted = replica.least([name not in wanted for name in names])
    return [name for name, by_all in zip(names, unwanted, strict=True) if by_all]
