"""Loading drafting heads as their makers publish them."""

import torch

from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import BuildContext
from baton_runtime.loader.packed import shaped
from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weights import WeightLoader
from baton_runtime.models.decoder import Decoder
from baton_runtime.options import ConfigurationError, UnsupportedModel
from baton_runtime.spec_decode.eagle import Eagle, Eagle3, EagleModel, NextN
from baton_runtime.spec_decode.eagle_config import Eagle3Config

# An EAGLE head may store copies of the model's tensors, and what can be derived.
UNREAD = (
    "embed_tokens.weight",
    "lm_head.weight",
    "verifier_norm.weight",
    "rotary_emb.inv_freq",
    "d2t",
    "t2d",
)


def load_nextn(config: ModelConfig, model: Decoder, loader: WeightLoader, at: BuildContext) -> EagleModel:
    """`loader` is the model's."""
    loader.check(head := NextN(config, model.regions, loader.placement(at, config.fp8_kv)))
    loader.fill(head)
    return head


def load_eagle(config: ModelConfig, stored: TensorFiles, at: BuildContext) -> EagleModel:
    _fill(head := Eagle(config, stored, at), "EAGLE", stored)
    return head


def load_eagle3(
    config: ModelConfig,
    own: Eagle3Config,
    target: ModelConfig,
    model: Decoder,
    stored: TensorFiles,
    at: BuildContext,
) -> EagleModel:
    _fill(head := Eagle3(config, own, target, stored, at), "EAGLE3", stored)
    if "d2t" in stored:  # what to add to each of its ids
        head.token_ids += shaped("d2t", stored["d2t"], (own.draft_vocab_size,)).to(at.device, torch.long)
    elif own.draft_vocab_size != target.vocab_size:
        raise ConfigurationError("the EAGLE3 head has a draft_vocab_size of its own, and lacks tensor d2t")
    if head.token_ids.min() < 0 or head.token_ids.max() >= target.vocab_size:
        raise ConfigurationError("the EAGLE3 head's d2t leads outside the model's vocabulary")
    head.tap(model)
    return head


def _fill(head: EagleModel, algorithm: str, stored: TensorFiles) -> None:
    loader = WeightLoader({name: name for name in stored}, stored.__getitem__)
    unused = set(stored) - loader.check(head)
    if extra := sorted(name for name in unused if not name.endswith(UNREAD)):
        raise UnsupportedModel(f"unsupported model: an {algorithm} head has no place for tensor {extra[0]}")
    loader.fill(head)
