"""Llama; Mistral, which may have a window; and Mixtral, which has experts too."""

from collections.abc import Iterable

from baton_runtime.layers.config import Config, ExpertNames


def llama(config: Config) -> Config:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias}


def mistral(config: Config) -> Config:
    return {"window": window_of(config, config.get("sliding_window", 4096))}


def mixtral(config: Config) -> Config:
    names = ExpertNames(block="block_sparse_moe", up=("experts.{}.w1", "experts.{}.w3"), down="experts.{}.w2")
    return {
        "rope_theta": config.get("rope_theta", 1e6),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "window": window_of(config, config.get("sliding_window", 0)),
        "mixture": experts_in_every_layer(config, names),
    }


def window_of(config: Config, size: int, usual: Iterable[int] | None = None) -> Config | None:
    """Unless `layer_types` says which layers have the window, the `usual` ones do, or else all."""
    layers = range(config["num_hidden_layers"])
    chosen = list(layers if usual is None else usual)
    if kinds := config.get("layer_types"):
        chosen = [layer for layer, kind in zip(layers, kinds, strict=False) if kind != "full_attention"]
    return {"layers": chosen, "size": size} if size else None


def rotary_dim_of(config: Config, usual: float) -> int:
    """`usual` is the part of a head that turns, if the config does not say."""
    key = "partial_rotary_factor"
    width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return int(width * config.get("rope_parameters", {}).get(key, config.get(key, usual)))


def experts_in_every_layer(config: Config, names: ExpertNames) -> Config:
    return {
        "layers": list(range(config["num_hidden_layers"])),
        "rule": {
            "experts": config["num_local_experts"],
            "top_k": config["num_experts_per_tok"],
            "renormalize": True,
        },
        "width": config["intermediate_size"],
        "names": names,
    }
