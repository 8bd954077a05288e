"""Llama, and Mixtral, which is a Llama with experts."""

from baton_runtime.layers.config import Config, ExpertNames
from baton_runtime.options import ConfigurationError


def llama(config: Config) -> Config:
    bias = config.get("attention_bias", False)
    return {"qkv_bias": bias, "output_bias": bias}


def mixtral(config: Config) -> Config:
    if config.get("sliding_window", config["max_position_embeddings"]) < config["max_position_embeddings"]:
        raise ConfigurationError("unsupported model: sliding-window attention (sliding_window)")
    names = ExpertNames(block="block_sparse_moe", up=("experts.{}.w1", "experts.{}.w3"), down="experts.{}.w2")
    return {
        "rope_theta": config.get("rope_theta", 1e6),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "mixture": experts_in_every_layer(config, names),
    }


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
