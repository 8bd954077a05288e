"""Granite: Llama's layers with four scale factors. Granite-MoE has experts too."""

from baton_runtime.layers.config import Config, ExpertNames
from baton_runtime.models.llama import experts_in_every_layer, llama

NAMES = ExpertNames(block="block_sparse_moe", router="router")


def granite(config: Config) -> Config:
    return llama(config) | {
        "score_scale": config.get("attention_multiplier", 1.0),
        "embedding_scale": config.get("embedding_multiplier", 1.0),
        "residual_scale": config.get("residual_multiplier", 1.0),
        "logit_divisor": config.get("logits_scaling", 1.0),
    }


def granite_moe(config: Config) -> Config:
    moe = experts_in_every_layer(config, config["num_local_experts"], NAMES)
    return granite(config) | {"mlp_bias": False, "moe": moe}
