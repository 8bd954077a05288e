"""GLM-4-MoE (GLM-4.5 and later): DeepSeek-V3's experts, with ordinary attention that rotates half a head."""

from baton_runtime.layers.config import Config
from baton_runtime.models.deepseek import corrected_mixture


def glm4_moe(config: Config) -> Config:
    part = config.get("rope_parameters", {}).get(
        "partial_rotary_factor", config.get("partial_rotary_factor", 0.5)
    )
    width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    return corrected_mixture(config) | {
        "qkv_bias": config.get("attention_bias", False),
        "qk_norm": config.get("use_qk_norm", False),
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "rotary_dim": int(width * part),
    }
