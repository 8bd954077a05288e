"""The MiniMax-M2 family: a QK norm across all heads, and sigmoid-routed experts in every layer."""

from baton_runtime.kernels.sizes import Size
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.models import parts
from baton_runtime.models.llama import MIXTRAL_NAMES

DEFAULTS = {"num_key_value_heads": 8, "head_dim": 128, "rope_theta": 5e6}


def minimax_m2(config: Config) -> ModelConfig:
    config = DEFAULTS | config
    # transformers does not read these, and MiniMax's own code does.
    parts.require(config, scoring_func=("sigmoid",), qk_norm_type=("per_layer",), use_qk_norm=(True,))
    parts.check_types(config, rotary_dim=Size)
    width = parts.head_dim_of(config)
    attention = parts.attention(config, config.get("rotary_dim", width) / width, wide_qk_norm=True)
    routing = {
        "experts": config.get("num_experts") or config["num_local_experts"],
        "sigmoid": True,
        "has_correction_bias": True,
        "renormalize": True,
    }
    moe = parts.moe(config, routing, intermediate_size=config["intermediate_size"], names=MIXTRAL_NAMES)
    return parts.decoder(config, attention, moe)
