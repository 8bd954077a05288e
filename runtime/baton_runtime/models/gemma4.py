"""The text models of Gemma 4's dense family: wider heads in the layers that have no window.

Its models with experts, per-layer embeddings or shared KV are left to the fallback.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import structs
from torch import Tensor

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import DenseMLP, MLPSpec
from baton_runtime.layers.spec import LayerContext
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.models import parts
from baton_runtime.models.gemma import ATTENTION_NAMES, DEFAULTS, MLP_NAMES
from baton_runtime.models.rope_config import ORIGINAL, PARTIAL
from baton_runtime.options import UnsupportedModel

# The keys that other families refuse.
OWN_KEYS = ("per_layer_config", "use_bidirectional_attention")
LAYER_KEYS = {"head_dim", "num_key_value_heads"}  # what `per_layer_config` may change
ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, PARTIAL: 0.25},
}
PERIOD = 6  # of the layers without a window


class LayerScalar(LoadableModule):
    def __init__(self, prefix: str, ctx: BuildContext) -> None:
        super().__init__()
        self._prefix, self.value = prefix, ctx.empty(1)

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._prefix}.layer_scalar", self.value)


class ScaledMLP(DenseMLP):
    """Ends its layer, whose whole output it multiplies by a learned number."""

    def __init__(self, spec: MLPSpec, layer: LayerContext, ctx: BuildContext) -> None:
        super().__init__(spec, layer, ctx)
        self.scalar = LayerScalar(layer.prefix, ctx)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(x, *args, **kwargs).mul_(self.scalar.value)


class ScaledMLPSpec(MLPSpec, frozen=True):
    def build(self, layer: LayerContext, ctx: BuildContext) -> ScaledMLP:
        return ScaledMLP(self, layer, ctx)


def is_dense(config: Config) -> bool:
    per_layer_inputs = config.get("hidden_size_per_layer_input", 256)
    return has_own_kv(config) and not (per_layer_inputs or config.get("enable_moe_block"))


def has_own_kv(config: Config) -> bool:
    return not config.get("num_kv_shared_layers")


def gemma4(config: Config) -> ModelConfig:
    return _decoder({"sliding_window": 512} | config)


def gemma4_unified(config: Config) -> ModelConfig:
    return _decoder({"sliding_window": 1024} | config)


def _decoder(config: Config) -> ModelConfig:
    config = DEFAULTS | config | {"hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh")}
    parts.require(config, use_bidirectional_attention=("vision",))  # which concerns only images
    parts.require(config, rope_scaling=(None,))
    parts.check_types(config, attention_k_eq_v=bool, per_layer_config=dict[int | str, Config])
    layers = parts.every_layer(config)
    usual = (layer for layer in layers if (layer + 1) % PERIOD)
    windowed = set(parts.windowed_layers(config, usual)) - {layers[-1]}  # as transformers enforces
    changes = _changes_by_layer(config, [layer for layer in layers if layer not in windowed])
    mlp = parts.mlp(config, names=MLP_NAMES)
    return parts.decoder(
        config | {"tie_word_embeddings": config.get("outer", config).get("tie_word_embeddings", True)},
        [_attention(config | changes.get(layer, {}), layer in windowed) for layer in layers],
        msgspec.convert(structs.asdict(mlp), ScaledMLPSpec),
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping", 0.0),
    )


def _changes_by_layer(config: Config, unwindowed: list[int]) -> dict[int, Config]:
    """Google states them for all the layers without a window, and transformers saves them for each."""
    if "per_layer_config" in config:
        changes = {int(layer): own for layer, own in config["per_layer_config"].items()}
        if others := sorted({key for own in changes.values() for key in own} - LAYER_KEYS):
            raise UnsupportedModel(f"unsupported model: {others[0]} in per_layer_config")
        return changes
    wide = {"head_dim": config.get("global_head_dim", 512)}
    if config.get("attention_k_eq_v") and "num_global_key_value_heads" in config:
        wide["num_key_value_heads"] = config["num_global_key_value_heads"]
    return dict.fromkeys(unwindowed, wide)


def _attention(config: Config, has_window: bool) -> AttentionSpec:
    rope = config.get("rope_parameters", ROPES)["sliding_attention" if has_window else "full_attention"]
    return parts.attention(
        {key: value for key, value in config.items() if key not in (ORIGINAL, PARTIAL)}
        | {"rope_parameters": rope},
        scale=1.0,
        window=config["sliding_window"] if has_window else 0,
        qk_norm="weighted",
        value_norm=True,
        values_from_keys=config.get("attention_k_eq_v", False) and not has_window,
        names=ATTENTION_NAMES,
        **parts.attention_biases(config),
    )
