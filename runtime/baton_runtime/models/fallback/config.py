"""The `ModelConfig` of a model that runs through transformers, and the refusal of those that cannot."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from msgspec import structs
from torch import nn

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.config import Config, FallbackAttention, FallbackConfig, ModelConfig
from baton_runtime.layers.norm import NormSpec
from baton_runtime.layers.spec import LayerSpec
from baton_runtime.models.fallback.skeleton import class_and_config, on_meta_device, refusal
from baton_runtime.models.fallback.trace import AttentionCall, trace
from baton_runtime.models.rope_config import ORIGINAL

LAYER_TYPES = ("full_attention", "sliding_attention")


def read_fallback(raw: Config, context_length: int | None) -> ModelConfig:
    """It needs only config.json. The model has a layer for each call of attention that keeps KV."""
    _, config = class_and_config(raw)
    text = config.get_text_config()
    if raw.get("quantization_config") or getattr(text, "quantization_config", None):
        raise refusal(raw, "its weights are quantized")
    if other := next(
        (each for each in getattr(text, "layer_types", None) or () if each not in LAYER_TYPES), None
    ):
        raise refusal(raw, f"it has {other!r} in layer_types")
    if not (longest := getattr(text, "max_position_embeddings", None)):
        raise refusal(raw, "it states no max_position_embeddings")
    for rope in _ropes(getattr(text, "rope_parameters", None) or {}):
        # transformers would choose the factors for a whole step, by its longest sequence.
        if rope.get("rope_type") == "longrope" and (context_length or longest) > rope[ORIGINAL]:
            raise refusal(raw, f"its LongRoPE needs a --context-length of at most {rope[ORIGINAL]}")

    model = on_meta_device(raw, torch.bfloat16)
    if any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        raise refusal(raw, "it has recurrent layers, or convolutions over tokens")
    traced = trace(raw, model)
    if len(traced.calls) < getattr(text, "num_hidden_layers", 1):
        which = "some of its layers do" if traced.calls else "it does"
        raise refusal(raw, f"{which} not attend through transformers' attention interface")
    names = {module: name for name, module in model.named_modules()}
    specs, calls = _cached_layers(traced.calls, names)
    return ModelConfig(
        vocab_size=traced.vocab_size,
        hidden_size=traced.hidden_size,
        context_length=longest,
        layers=tuple(LayerSpec(spec, None) for spec in specs),
        norm=NormSpec(1e-6),  # of no module: the model's norms are its own
        fallback=FallbackConfig(raw, transformers.__version__, tuple(calls), not traced.reads_values),
    )


def _ropes(parameters: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """There may be one for each type of layer."""
    yield parameters
    yield from (each for each in parameters.values() if isinstance(each, dict))


def _cached_layers(
    traced: list[AttentionCall], names: dict[nn.Module, str]
) -> tuple[list[AttentionSpec], list[FallbackAttention]]:
    """A call with an earlier one's keys and values reads that one's cache.

    Layers that share a cache group share a kernel, and so its scale. Where theirs differ, queries make up.
    """
    stored, specs, calls = list[AttentionCall](), list[AttentionSpec](), list[FallbackAttention]()
    scale = traced[0].spec.scale or 1.0
    for call in traced:
        spec = structs.replace(call.spec, scale=scale)
        shared = (
            layer
            for layer, other in enumerate(stored)
            if other.keys is call.keys and other.values is call.values and specs[layer] == spec
        )
        layer = next(shared, len(stored))
        if stores := layer == len(stored):
            stored.append(call)
            specs.append(spec)
        calls.append(FallbackAttention(names[call.module], layer, stores, (call.spec.scale or 1.0) / scale))
    return specs, calls
