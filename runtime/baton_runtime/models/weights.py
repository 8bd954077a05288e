"""Copying a checkpoint's tensors into a model."""

import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Piece, Placement, Weighted
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.kv_scales import read_kv_scales
from baton_runtime.models.llama4 import is_stack, unstacked
from baton_runtime.models.packed import PackedWeights, plain, shaped
from baton_runtime.models.vision import plain_name
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import Group

THREADS = 8
HEAD = "lm_head.weight"
# Some checkpoints store what can be derived: RoPE's frequencies, and a head that is tied to the embeddings.
DERIVED = ("rotary_emb.inv_freq", HEAD)
# Fixed scales of activations. Only an FP8 cache uses some: products find better ones as they run.
CALIBRATED = (".input_scale", ".output_scale", ".q_scale", ".prob_scale", ".k_scale", ".v_scale", ".kv_scale")


def destinations(model: nn.Module) -> list[Piece]:
    return [piece for m in model.modules() if isinstance(m, Weighted) for piece in m.destinations()]


def load_model(config: ModelConfig, at: Placement, files: list[Path]) -> Decoder:
    sources = _open(files)
    bare = "embed_tokens.weight" in sources  # saved from the decoder alone, as embedding models are
    stored = {f"model.{name}" if bare and name != HEAD else name: name for name in sources}
    if prefix := config.text_prefix:
        stored = {name.removeprefix(prefix): name for name in sources if name.startswith(prefix)}
    if config.vision:
        stored = {plain_name(name): name for name in sources}
    views: dict[str, Callable[[], Tensor]] = {}

    def tensor(name: str) -> Tensor:
        """A view of the mapped file, read only where it is touched."""
        return (
            views[name]() if name in views else cast(Tensor, sources[stored[name]].get_tensor(stored[name]))
        )

    views |= unstacked(stored, tensor)
    present = {name for name in stored if not is_stack(name)}.union(views)
    packed = config.quantization and PackedWeights(config.quantization, present, tensor)
    names = packed.matrices() if packed else sorted(present)
    at = replace(at, scheme=packed.scheme) if packed else at
    if config.fp8_kv:
        at = replace(at, kv_scales=partial(read_kv_scales, stored, tensor))
    model = Decoder(config, at, stores_head=HEAD in stored or (config.needs_head and not bare))
    pieces, layers = destinations(model), config.num_hidden_layers
    wanted = {piece.name for piece in pieces}
    drafting = tuple(f"model.layers.{layers + i}." for i in range(config.num_nextn_predict_layers))
    if missing := sorted(wanted.difference(names)):
        raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    unused = wanted_by_none(names, wanted, at.groups.replica)
    if extra := sorted(
        stored.get(n, n)
        for n in unused
        if not n.endswith(DERIVED + CALIBRATED) and not n.startswith(drafting)
    ):
        raise ConfigurationError(f"unsupported model: its architecture has no place for tensor {extra[0]}")

    def copy(piece: Piece) -> None:
        if not (packed and packed.load(piece)):
            name, target = stored.get(piece.name, piece.name), cast(Tensor, piece.target)
            target.copy_(
                plain(name, shaped(name, tensor(piece.name), piece.shape or target.shape))[piece.index]
            )

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(copy, pieces))
    for module in model.modules():
        if isinstance(module, Weighted):
            module.settle()
    if packed:
        torch.cuda.empty_cache()  # of what unpacking took, which the KV pool can use
    return model


def wanted_by_none(names: list[str], wanted: set[str], replica: Group) -> list[str]:
    """A rank cannot tell another's tensor from one that has no place, so they compare."""
    digest = zlib.crc32(" ".join(names).encode())
    if sum(replica.least([digest, -digest])):
        raise ConfigurationError("the ranks of this replica have checkpoints with different tensors")
    unwanted = replica.least([name not in wanted for name in names])
    return [name for name, by_all in zip(names, unwanted, strict=True) if by_all]


def _open(files: list[Path]) -> dict[str, Any]:
    """The open file of each tensor."""
    sources = {}
    for file in files:
        try:
            handle = safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise ConfigurationError(f"{file} is damaged or unreadable: {error}") from None
        sources.update(dict.fromkeys(handle.keys(), handle))
    return sources
