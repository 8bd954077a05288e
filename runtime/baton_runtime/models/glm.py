"""The GLM family, which rotates half of each head. GLM-4-MoE (GLM-4.5 and later) has DeepSeek-V3's MoE."""

from baton_runtime.layers.attention.layer import AttentionNames
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import MLPNames
from baton_runtime.models import parts
from baton_runtime.models.deepseek import mla, v3_decoder


def glm(config: Config) -> ModelConfig:
    """The first GLM-4 models, such as glm-4-9b-chat-hf."""
    return _dense(config, AttentionNames(), MLPNames(gate_up="gate_up_proj"))


def glm4(config: Config) -> ModelConfig:
    """GLM-4-0414 and GLM-Z1."""
    mlp_names = MLPNames(gate_up="gate_up_proj", output_norm="post_mlp_layernorm")
    return _dense(config, AttentionNames(output_norm="post_self_attn_layernorm"), mlp_names)


def glm4_moe(config: Config) -> ModelConfig:
    config = {"first_k_dense_replace": 1, "num_key_value_heads": 8, "rms_norm_eps": 1e-5} | config
    parts.check_types(config, use_qk_norm=bool)
    attention = parts.attention(
        config,
        default_partial=0.5,
        qkv_bias=config.get("attention_bias", False),
        qk_norm="weighted" if config.get("use_qk_norm") else None,
    )
    return v3_decoder(config, attention)


def glm4_moe_lite(config: Config) -> ModelConfig:
    """GLM-4.7-Flash, which has MLA too."""
    config = {"q_lora_rank": 768, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5} | config
    parts.check_types(config, mlp_layer_types=list[str])
    usual = ["sparse" if layer else "dense" for layer in parts.every_layer(config)]
    return v3_decoder(config, mla(config), config.get("mlp_layer_types", usual))


def _dense(config: Config, names: AttentionNames, mlp_names: MLPNames) -> ModelConfig:
    config = {"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7} | config
    bias = config.get("attention_bias", True)
    attention = parts.attention(
        config, default_partial=0.5, rope_interleaved=True, qkv_bias=bias, names=names
    )
    return parts.decoder(config, attention, parts.mlp(config, names=mlp_names))
