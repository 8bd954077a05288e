"""The Granite family: Llama's layers with four scale factors. Granite-MoE has Mixtral's MoE layers."""

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.moe.experts import ExpertNames
from baton_runtime.layers.spec import FFNSpec
from baton_runtime.models import parts
from baton_runtime.models.llama import mixtral_moe

NAMES = ExpertNames(module="block_sparse_moe", router="router")


def granite(config: Config) -> ModelConfig:
    return _granite(config, parts.mlp(config, bias=parts.mlp_bias(config)))


def granite_moe(config: Config) -> ModelConfig:
    return _granite(config, mixtral_moe(config, config["num_local_experts"], NAMES))


def _granite(config: Config, ffn: FFNSpec) -> ModelConfig:
    scale = config.get("attention_multiplier", 1.0)
    return parts.decoder(
        config,
        parts.attention(config, scale=scale, **parts.attention_biases(config)),
        ffn,
        embedding_scale=config.get("embedding_multiplier", 1.0),
        residual_scale=config.get("residual_multiplier", 1.0),
        logit_divisor=config.get("logits_scaling", 1.0),
    )
