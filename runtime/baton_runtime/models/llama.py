"""Llama; Mistral, which may have a window; and Mixtral, which has experts too."""

from collections.abc import Iterable

from baton_runtime.layers.config import Config, ExpertNames
from baton_runtime.models.rope_config import PARTIAL, stated_rope
from baton_runtime.options import UnsupportedModel


def llama(config: Config) -> Config:
    return attention_biases(config) | stated_or(config, mlp_bias=False)


def mistral(config: Config) -> Config:
    window = window_of(config.get("sliding_window", 4096), windowed_layers(config, every_layer(config)))
    return stated_or(config, num_key_value_heads=8) | {"window": window}


def mixtral(config: Config) -> Config:
    names = ExpertNames(block="block_sparse_moe", up=("experts.{}.w1", "experts.{}.w3"), down="experts.{}.w2")
    experts = config.get("num_experts") or config["num_local_experts"]
    return stated_or(config, num_key_value_heads=8, rope_theta=1e6, rms_norm_eps=1e-5) | {
        "window": window_of(config.get("sliding_window", 0), every_layer(config)),
        "moe": experts_in_every_layer(config, experts, names),
    }


def stated_or(config: Config, **defaults: object) -> Config:
    return {key: config.get(key, default) for key, default in defaults.items()}


def attention_biases(config: Config) -> Config:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias}


def every_layer(config: Config) -> list[int]:
    return list(range(config["num_hidden_layers"]))


def windowed_layers(config: Config, usual: Iterable[int], kind: str = "sliding_attention") -> list[int]:
    """For the families that read `layer_types`. Without it, the `usual` layers have the window."""
    if not (kinds := config.get("layer_types")):
        return list(usual)
    if set(kinds) == {"full_attention"}:
        return []
    if len(kinds) != config["num_hidden_layers"] or not {kind, "full_attention"}.issuperset(kinds):
        raise UnsupportedModel(
            f"unsupported model: layer_types must say {kind} or full_attention for each of its "
            f"{config['num_hidden_layers']} layers"
        )
    return [layer for layer, each in enumerate(kinds) if each == kind]


def window_of(size: int, layers: list[int]) -> Config | None:
    return {"layers": layers, "size": size} if size and layers else None


def head_dim_of(config: Config) -> int:
    width: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    return width


def partial_rotation(config: Config, usual: float) -> Config:
    """`usual` is the part of a head that turns, if the config does not say."""
    part = stated_rope(config).get(PARTIAL, usual)
    return {PARTIAL: part, "rotary_dim": int(head_dim_of(config) * part)}


def experts_in_every_layer(config: Config, experts: int, names: ExpertNames) -> Config:
    return {
        "layers": every_layer(config),
        "rule": {"experts": experts, "top_k": config["num_experts_per_tok"], "renormalize": True},
        "width": config["intermediate_size"],
        "names": names,
    }
