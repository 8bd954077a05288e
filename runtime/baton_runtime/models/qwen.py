"""Qwen2 and Qwen3, dense and sparse."""

from baton_runtime.layers.config import Config, ExpertNames
from baton_runtime.models.llama import llama


def qwen2(config: Config) -> Config:
    return {"qkv_bias": True}


def qwen3(config: Config) -> Config:
    return llama(config) | {"qk_norm": True}


def qwen2_moe(config: Config) -> Config:
    shared = {
        "shared_width": config["shared_expert_intermediate_size"],
        "shared_gate": True,
        "names": ExpertNames(shared="shared_expert"),
    }
    return {"qkv_bias": config.get("qkv_bias", True), "mixture": _mixture(config) | shared}


def qwen3_moe(config: Config) -> Config:
    return qwen3(config) | {"mixture": _mixture(config)}


def _mixture(config: Config) -> Config:
    step, dense = config.get("decoder_sparse_step", 1), config.get("mlp_only_layers", [])
    return {
        "layers": [i for i in range(config["num_hidden_layers"]) if (i + 1) % step == 0 and i not in dense],
        "rule": {
            "experts": config.get("num_local_experts") or config["num_experts"],  # transformers 5's, Qwen's
            "top_k": config["num_experts_per_tok"],
            "renormalize": config.get("norm_topk_prob", False),
        },
        "width": config["moe_intermediate_size"],
    }
