"""Loading drafting heads as their makers publish them."""

import hashlib
import pickle
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.linear import Placement
from baton_runtime.models.decoder import Decoder
from baton_runtime.models.head_config import Eagle3Config
from baton_runtime.models.heads import Eagle, Eagle3, Head, NextN
from baton_runtime.models.packed import shaped
from baton_runtime.models.weights import Loader, open_files
from baton_runtime.options import ConfigurationError

# An EAGLE head may store copies of the model's tensors, and what can be derived.
UNREAD = (
    "embed_tokens.weight",
    "lm_head.weight",
    "verifier_norm.weight",
    "rotary_emb.inv_freq",
    "d2t",
    "t2d",
)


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
        sources = open_files(files)
        return Stored(sources, lambda name: cast(Tensor, sources[name].get_tensor(name)))
    try:
        tensors = torch.load(files[0], "cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError) as error:
        raise ConfigurationError(f"{files[0]} is not a file of tensors: {str(error)[:200]!r}") from None
    if not (isinstance(tensors, dict) and all(isinstance(each, Tensor) for each in tensors.values())):
        raise ConfigurationError(f"{files[0]} is not a file of named tensors")
    return Stored(tensors, lambda name: tensors[name].detach())


def load_nextn(config: ModelConfig, model: Decoder, loader: Loader, at: Placement) -> Head:
    """`loader` is the model's."""
    loader.check(head := NextN(config, model.regions, loader.placement(at, config.fp8_kv)))
    loader.fill(head)
    return head


def load_eagle(config: ModelConfig, stored: Stored, at: Placement) -> Head:
    _fill(head := Eagle(config, stored.names, at), "EAGLE", stored)
    return head


def load_eagle3(
    config: ModelConfig, own: Eagle3Config, target: ModelConfig, model: Decoder, stored: Stored, at: Placement
) -> Head:
    _fill(head := Eagle3(config, own, target, stored.names, at), "EAGLE3", stored)
    if "d2t" in stored.names:  # what to add to each of its ids
        head.token_ids += shaped("d2t", stored.tensor("d2t"), (own.draft_vocab_size,)).to(
            at.device, torch.long
        )
    elif own.draft_vocab_size != target.vocab_size:
        raise ConfigurationError("the EAGLE3 head has a draft_vocab_size of its own, and lacks tensor d2t")
    if head.token_ids.min() < 0 or head.token_ids.max() >= target.vocab_size:
        raise ConfigurationError("the EAGLE3 head's d2t leads outside the model's vocabulary")
    head.tap(model)
    return head


def _fill(head: Head, algorithm: str, stored: Stored) -> None:
    loader = Loader({name: name for name in stored.names}, stored.tensor)
    unused = set(stored.names) - loader.check(head)
    if extra := sorted(name for name in unused if not name.endswith(UNREAD)):
        raise ConfigurationError(f"unsupported model: an {algorithm} head has no place for tensor {extra[0]}")
    loader.fill(head)
