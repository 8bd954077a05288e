"""Qwen2 and Qwen3, dense and sparse."""

from baton_runtime.layers.config import Config, ExpertNames
from baton_runtime.models.llama import attention_biases, every_layer, stated_or, window_of, windowed_layers


def qwen2(config: Config) -> Config:
    later = every_layer(config)[config.get("max_window_layers", 28) :]
    window = _window(config, windowed_layers(config, later))
    return stated_or(config, num_key_value_heads=32) | {"qkv_bias": True, "window": window}


def qwen3(config: Config) -> Config:
    return qwen2(config) | attention_biases(config) | stated_or(config, head_dim=128) | {"qk_norm": True}


def qwen2_moe(config: Config) -> Config:
    shared = {
        "shared_width": config["shared_expert_intermediate_size"],
        "shared_gate": True,
        "names": ExpertNames(shared="shared_expert"),
    }
    earlier = every_layer(config)[: config.get("max_window_layers", 28) : 2]
    return stated_or(config, num_key_value_heads=16, qkv_bias=True) | {
        "window": _window(config, windowed_layers(config, earlier)),
        "moe": _mixture(config, config["num_experts"]) | shared,
    }


def qwen3_moe(config: Config) -> Config:
    experts = config.get("num_local_experts") or config["num_experts"]  # transformers 5's, Qwen's
    return (
        attention_biases(config)
        | stated_or(config, num_key_value_heads=4)
        | {"qk_norm": True, "window": _window(config, every_layer(config))}
        | {"moe": _mixture(config, experts)}
    )


def _window(config: Config, layers: list[int]) -> Config | None:
    return window_of(config.get("sliding_window", 4096), layers) if config.get("use_sliding_window") else None


def _mixture(config: Config, experts: int) -> Config:
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    return {
        "layers": [i for i in range(config["num_hidden_layers"]) if (i + 1) % step == 0 and i not in dense],
        "rule": {
            "experts": experts,
            "top_k": config["num_experts_per_tok"],
            "renormalize": config.get("norm_topk_prob", False),
        },
        "width": config["moe_intermediate_size"],
    }
