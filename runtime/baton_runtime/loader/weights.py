"""The weight loader, which builds a model for a checkpoint and copies the tensors into it."""

import logging
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from msgspec import structs
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import ModelConfig, QuantizationConfig
from baton_runtime.layers.weight_shards import LoadableModule, ModuleTree, WeightShard, weight_shards
from baton_runtime.loader.kv_scales import read_kv_scales
from baton_runtime.loader.packed import PackedWeights, require_shape, require_unquantized
from baton_runtime.loader.stacked_experts import unstacked
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.tensor_names import (
    EMBEDDINGS,
    LM_HEAD,
    check_names,
    is_outside_model,
    must_be_used,
    own_names,
    unused_tensor_error,
)
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.interface import Model
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import RankGroup

log = logging.getLogger(__name__)

THREADS = 8


class WeightLoader:
    """Fills modules with a checkpoint's tensors. `stored` has the checkpoint's own name for each of ours."""

    def __init__(
        self,
        stored: Mapping[str, str],
        tensor: Callable[[str], Tensor],
        quantization: QuantizationConfig | None = None,
    ) -> None:
        self._stored, self._tensor = stored, tensor
        self._packed = quantization and PackedWeights(quantization, stored, tensor)
        self.names = self._packed.matrices() if self._packed else sorted(stored)

    def context_for(self, ctx: BuildContext, fp8_kv: bool) -> BuildContext:
        """The context in which to build the modules that it is to fill."""
        ctx = replace(ctx, scheme=self._packed.scheme) if self._packed else ctx
        return replace(ctx, kv_scales=partial(read_kv_scales, self._stored, self._tensor)) if fp8_kv else ctx

    def check(self, module: ModuleTree) -> set[str]:
        """Returns the names of the tensors that it needs. No tensor is read."""
        needed = {shard.name for shard in weight_shards(module)}
        if missing := sorted(needed.difference(self.names)):
            raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
        return needed

    def fill(self, module: ModuleTree) -> None:
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(self._copy, weight_shards(module)))
        for part in module.modules():
            if isinstance(part, LoadableModule):
                part.process_weights_after_loading()

    def _copy(self, shard: WeightShard) -> None:
        if not (self._packed and self._packed.load(shard)):
            name, target = self._stored[shard.name], cast(Tensor, shard.target)
            whole = require_shape(name, self._tensor(shard.name), shard.shape or target.shape)
            target.copy_(require_unquantized(name, whole)[shard.index])


def build_model(config: ModelConfig, ctx: BuildContext, sources: TensorFiles) -> tuple[Model, WeightLoader]:
    """Every rank calls it. The loader has yet to fill in the model's weights."""
    if config.fallback:  # it has no shards for the loader to fill, and loads itself
        from baton_runtime.models.fallback.model import FallbackModel

        return FallbackModel(config, ctx), WeightLoader({}, sources.__getitem__)
    check_names(config, sources)
    stored = own_names(config, sources)
    views: dict[str, Callable[[], Tensor]] = {}

    def tensor(name: str) -> Tensor:
        return views[name]() if name in views else sources[stored[name]]

    present = dict(stored)
    for stack, parts in unstacked(config.moe, stored, tensor).items() if config.moe else ():
        views |= parts
        present |= dict.fromkeys(parts, present.pop(stack))
    loader = WeightLoader(present, tensor, config.quantization)
    if (
        config.tie_word_embeddings
        and {LM_HEAD, EMBEDDINGS} <= stored.keys()
        and _differ(tensor(LM_HEAD), tensor(EMBEDDINGS))
    ):
        log.warning("%s differs from the embeddings, so it is used despite tie_word_embeddings", LM_HEAD)
        config = structs.replace(config, tie_word_embeddings=False)
    # Saved from the decoder alone.
    bare = EMBEDDINGS in stored and {"model", "backbone"}.isdisjoint(stored[EMBEDDINGS].split("."))
    stores_head = LM_HEAD in stored or (config.needs_head and not bare)
    ctx = loader.context_for(ctx, config.fp8_kv)
    model = Decoder(config, ctx, stores_head)
    unused = _unused_by_all(loader.names, loader.check(model), ctx.groups.replica)
    if extra := next((name for name in unused if must_be_used(config, name)), None):
        raise unused_tensor_error(present.get(extra, extra))
    if outside := [name for name in unused if is_outside_model(config, name)]:
        log.warning("skipping %d tensors that are no part of the model, such as %s", len(outside), outside[0])
    return model, loader


def _differ(lm_head: Tensor, embeddings: Tensor) -> bool:
    """A merged adapter may have trained the LM head and left the config tied."""
    quantized = 1 in (lm_head.itemsize, embeddings.itemsize)
    return quantized or not torch.equal(lm_head, embeddings)


def require_same_names(names: list[str], replica: RankGroup) -> None:
    """Ranks call it before they exchange a value for each name."""
    digest = zlib.crc32(" ".join(names).encode())
    if sum(replica.all_min([digest, -digest])):
        raise ConfigurationError("the ranks of this replica have checkpoints with different tensors")


def _unused_by_all(names: list[str], needed: set[str], replica: RankGroup) -> list[str]:
    """A rank cannot tell another's tensor from one that no rank uses, so they compare."""
    require_same_names(names, replica)
    unused = replica.all_min([name not in needed for name in names])
    return [name for name, by_all in zip(names, unused, strict=True) if by_all]
