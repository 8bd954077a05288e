"""GLM rotates half of each head. GLM-4-MoE (GLM-4.5 and later) has DeepSeek-V3's experts."""

from baton_runtime.layers.config import Config, LayerNames
from baton_runtime.models.deepseek import corrected_mixture
from baton_runtime.models.llama import partial_rotation, stated_or


def glm(config: Config) -> Config:
    """The first GLM-4 models, such as glm-4-9b-chat-hf."""
    own = stated_or(config, num_key_value_heads=2, head_dim=128, rms_norm_eps=1.5625e-7)
    return own | {
        **partial_rotation(config | own, 0.5),
        "qkv_bias": config.get("attention_bias", True),
        "rope_interleaved": True,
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
    return corrected_mixture({"first_k_dense_replace": 1} | config) | {
        **stated_or(config, num_key_value_heads=8, rms_norm_eps=1e-5),
        **partial_rotation(config, 0.5),
        "qkv_bias": config.get("attention_bias", False),
        "qk_norm": config.get("use_qk_norm", False),
    }
