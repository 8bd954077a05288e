"""Loading drafting heads as their makers publish them."""

import hashlib
import pickle
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.linear import Placement
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.heads import Eagle, Eagle3, Head, NextN
from baton_runtime.models.kv_scales import read_kv_scales
from baton_runtime.models.packed import PackedWeights, plain, shaped
from baton_runtime.models.weights import _open, destinations
from baton_runtime.options import ConfigurationError

# An EAGLE head may store copies of the model's tensors, and what can be derived.
UNREAD = ("embed_tokens.weight", "lm_head.weight", "rotary_emb.inv_freq", "d2t", "t2d")


class Stored(NamedTuple):
    names: Collection[str]
    tensor: Callable[[str], Tensor]

    def digest(self, config: Config) -> str:
        """Of the config and the start of every tensor: workers whose drafters differ must not share KV."""
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        for name in sorted(self.names):
            digest.update(
                name.encode() + self.tensor(name).flatten()[:512].view(torch.uint8).numpy().tobytes()
            )
        return digest.hexdigest()


def open_tensors(files: list[Path]) -> Stored:
    """Most EAGLE heads are published only as a pickle. Nothing but tensors is taken from one."""
    if files[0].suffix != ".bin":
        sources = _open(files)
        return Stored(sources, lambda name: cast(Tensor, sources[name].get_tensor(name)))
    try:
        tensors = torch.load(files[0], "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise ConfigurationError(f"{files[0]} is not a file of tensors: {str(error)[:200]!r}") from None
    if not (isinstance(tensors, dict) and all(isinstance(each, Tensor) for each in tensors.values())):
        raise ConfigurationError(f"{files[0]} is not a file of named tensors")
    return Stored(tensors, lambda name: tensors[name].detach())


def load_nextn(config: ModelConfig, model: Decoder, stored: Stored, at: Placement) -> Head:
    names = {name: name for name in stored.names}
    packed = PackedWeights(config.quantization, names, stored.tensor) if config.quantization else None
    at = replace(at, scheme=packed.scheme) if packed else at
    if config.fp8_kv:
        at = replace(at, kv_scales=partial(read_kv_scales, names, stored.tensor))
    _fill(head := NextN(config, model.regions, at), "NEXTN", stored, packed)
    return head


def load_eagle(config: ModelConfig, target: ModelConfig, stored: Stored, at: Placement) -> Head:
    if config.hidden_size != target.hidden_size:
        raise ConfigurationError(
            f"the EAGLE head has hidden_size {config.hidden_size}, and the model {target.hidden_size}"
        )
    _fill_whole(head := Eagle(config, stored.names, at), "EAGLE", stored)
    return head


def load_eagle3(
    raw: Config, config: ModelConfig, target: ModelConfig, model: Decoder, stored: Stored, at: Placement
) -> Head:
    layers, vocabulary = tapped_layers(raw, target), raw.get("draft_vocab_size") or config.vocab_size
    _fill_whole(head := Eagle3(config, target, vocabulary, stored.names, at), "EAGLE3", stored)
    if "d2t" in stored.names:  # what to add to each of its ids
        head.token_ids += shaped("d2t", stored.tensor("d2t"), (vocabulary,)).to(at.device, torch.long)
    elif vocabulary != target.vocab_size:
        raise ConfigurationError("the EAGLE3 head has a draft_vocab_size of its own, and lacks tensor d2t")
    if head.token_ids.min() < 0 or head.token_ids.max() >= target.vocab_size:
        raise ConfigurationError("the EAGLE3 head's d2t leads outside the model's vocabulary")
    head.tap(model, layers)
    return head


def tapped_layers(raw: Config, target: ModelConfig) -> list[int]:
    """The layers whose inputs an EAGLE3 head reads. Its config names those whose outputs they are."""
    count, named = (
        target.num_hidden_layers,
        (raw.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids"),
    )
    layers = sorted({layer + 1 for layer in named} if named else {2, count // 2, count - 3})
    if len(layers) != 3 or layers[0] < 0 or layers[-1] >= count:
        raise ConfigurationError(
            f"an EAGLE3 head reads the inputs of three of the model's {count} layers, not of {layers}"
        )
    return layers


def _fill_whole(head: Head, algorithm: str, stored: Stored) -> None:
    _fill(head, algorithm, stored)
    unused = set(stored.names).difference(piece.name for piece in destinations(head))
    if extra := sorted(name for name in unused if not name.endswith(UNREAD)):
        raise ConfigurationError(f"unsupported draft model: {algorithm} has no place for tensor {extra[0]}")


def _fill(head: Head, algorithm: str, stored: Stored, packed: PackedWeights | None = None) -> None:
    pieces = destinations(head)
    if missing := sorted(
        {piece.name for piece in pieces}.difference(packed.matrices() if packed else stored.names)
    ):
        raise ConfigurationError(
            f"--speculative-algorithm {algorithm} needs {len(missing)} tensors that the checkpoint lacks, "
            f"such as {missing[0]}"
        )
    for piece in pieces:
        if not (packed and packed.load(piece)):
            name, target = piece.name, cast(Tensor, piece.target)
            target.copy_(
                plain(name, shaped(name, stored.tensor(name), piece.shape or target.shape))[piece.index]
            )
