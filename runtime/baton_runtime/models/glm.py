"""GLM rotates half of each head. GLM-4-MoE (GLM-4.5 and later) has DeepSeek-V3's experts."""

from baton_runtime.layers.config import Config, LayerNames
from baton_runtime.models.deepseek import corrected_mixture
from baton_runtime.models.llama import rotary_dim_of


def glm(config: Config) -> Config:
    """The first GLM-4 models, such as glm-4-9b-chat-hf."""
    return {
        "qkv_bias": config.get("attention_bias", True),
        "rms_norm_eps": config.get("rms_norm_eps", 1.5625e-7),
        "head_dim": (width := config.get("head_dim", 128)),
        "rotary_dim": rotary_dim_of(config | {"head_dim": width}, 0.5),
        "rotates_neighbours": True,
        "layer_names": LayerNames(gate_up="gate_up_proj"),
    }


def glm4(config: Config) -> Config:
    """GLM-4-0414 and GLM-Z1."""
    names = LayerNames(
        gate_up="gate_up_proj",
        attention_result_norm="post_self_attn_layernorm",
        mlp_result_norm="post_mlp_layernorm",
    )
    return glm(config) | {"layer_names": names}


def glm4_moe(config: Config) -> Config:
    return corrected_mixture(config) | {
        "qkv_bias": config.get("attention_bias", False),
        "qk_norm": config.get("use_qk_norm", False),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "rotary_dim": rotary_dim_of(config, 0.5),
    }
