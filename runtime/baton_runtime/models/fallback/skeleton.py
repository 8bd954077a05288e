"""transformers' class for a config.json, and that model split into its decoder and its LM head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from baton_runtime.layers.config import Config
from baton_runtime.options import ConfigurationError, UnsupportedModel

# These choose the code that runs, which may be a Hub repository's, or what a call returns.
_DROPPED = ("auto_map", "image_processor", "sentence_transformers", "return_dict", "torchscript")
_DROPPED_PARTS = ("_implementation", "output_attentions", "output_hidden_states", "output_router_logits")


def name_of(raw: Config) -> str:
    return str((raw.get("architectures") or [raw.get("model_type", "")])[0])


def refusal(raw: Config, reason: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"unsupported model: architecture {name_of(raw)!r} cannot run through transformers: {reason}"
    )


@contextmanager
def refusing_errors(raw: Config, doing: str) -> Iterator[None]:
    """A model's code raises anything when it meets what it was not written for."""
    try:
        yield
    except (ConfigurationError, torch.OutOfMemoryError, MemoryError, OSError):
        raise
    except Exception as error:
        words = " ".join(str(error).split())[:300]
        raise refusal(raw, f"{doing} failed with {type(error).__name__}: {words}") from None


def class_and_config(raw: Config) -> tuple[Any, Any]:
    """Only the classes that come with transformers are looked up, so no code of a checkpoint's runs."""
    if (kind := raw.get("model_type", "")) not in transformers.CONFIG_MAPPING:
        reason = f"transformers {transformers.__version__} has no model_type {kind!r}"
        raise refusal(raw, reason + ", and Baton never runs a checkpoint's own code" * ("auto_map" in raw))
    with refusing_errors(raw, "reading config.json"):
        config = transformers.CONFIG_MAPPING[kind].from_dict(_without_choices_of_code(raw))
        mappings = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        classes: list[Any] = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    # A checkpoint that predates its family's place in transformers may have another name for the class.
    stated = raw.get("architectures") or [each.__name__ for each in classes]
    named = [each for each in classes if each.__name__ in stated]
    if not (named or (classes and stated[0].endswith("ForCausalLM"))) or config.is_encoder_decoder:
        raise refusal(raw, "it is no decoder with a language-model head")
    return (named or classes)[0], config


def _without_choices_of_code(raw: Config) -> Config:
    return {
        key: _without_choices_of_code(value) if isinstance(value, dict) else value
        for key, value in raw.items()
        if key not in _DROPPED and not any(part in str(key) for part in _DROPPED_PARTS)
    }


def on_meta_device(raw: Config, dtype: torch.dtype) -> Any:
    """The model without weights."""
    kind, config = class_and_config(raw)
    with refusing_errors(raw, "building it"), torch.device("meta"):
        return kind._from_config(config, dtype=dtype, attn_implementation="eager").eval()


def drop_encoders(model: Any) -> None:
    """Those for images and sound, in a model that has them beside its decoder."""
    base, decoder = model.base_model, model.get_decoder()
    if model.config.get_text_config() is not model.config and base is not decoder and base is not model:
        for child in base.children():
            if all(module is not decoder for module in child.modules()):
                child.to("meta").requires_grad_(False)
                child.is_dropped = True


def used_modules(module: nn.Module) -> Iterator[nn.Module]:
    """All but the encoders that were dropped."""
    if not getattr(module, "is_dropped", False):
        yield module
        for child in module.children():
            yield from used_modules(child)


def use_attention(model: nn.Module, name: str) -> None:
    """`name` is one that transformers' attention interface knows."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = name


class _DecoderOutput:
    """Hidden states, in the place of all that a decoder may return."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class SplitModel:
    """Runs a model's two halves apart, so that only some tokens go through its head.

    A family's caps and scales of logits are in the `forward` of its outermost class. So that one stays the
    head, and the decoder inside it is replaced by one that hands on the hidden states that it is given.
    """

    def __init__(self, model: Any) -> None:
        self._model, decoder = model, model.get_decoder()
        self._decode = decoder.forward
        for module in (decoder, model.base_model):
            if module is not model:
                module.forward = lambda *_, inputs_embeds, **__: _DecoderOutput(inputs_embeds)

    def decode(self, tokens: Tensor, positions: Tensor, mask: Tensor | None = None) -> Tensor:
        """tokens, positions and mask: int64 [tokens]. Returns [tokens, hidden], after the final norm."""
        output = self._decode(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=None if mask is None else mask[None],
            use_cache=False,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits[0]
        return logits
