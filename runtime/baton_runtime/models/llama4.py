"""Llama 4's text model. Layers with RoPE attend within chunks, and the others to everything."""

from baton_runtime.layers.config import Config, ExpertNames, LayerNames
from baton_runtime.models.llama import attention_biases, stated_or, window_of, windowed_layers
from baton_runtime.models.rope_config import stated_rope
from baton_runtime.options import UnsupportedModel

NAMES = ExpertNames(block="feed_forward", router="router", shared="shared_expert", inputs_first=True)


def llama4(config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    interval, step = config.get("no_rope_layer_interval", 4), config.get("interleave_moe_layer_step", 1)
    turns = config.get("no_rope_layers") or [(i + 1) % interval for i in layers]  # despite the name
    rotated = [i for i, turned in zip(layers, turns, strict=False) if turned]
    if config.get("use_qk_norm", True) and (kind := stated_rope(config)["rope_type"]) in ("yarn", "longrope"):
        raise UnsupportedModel(f"unsupported model: use_qk_norm with RoPE type {kind!r}")  # which scales
    chunked = windowed_layers(config, rotated, "chunked_attention")
    window = window_of(config.get("attention_chunk_size", 8192), chunked)
    return (
        attention_biases(config)
        | stated_or(config, num_key_value_heads=8, head_dim=128, rope_theta=5e5, rms_norm_eps=1e-5)
        | {
            "intermediate_size": config["intermediate_size_mlp"],
            "rope_interleaved": True,
            "qk_norm": config.get("use_qk_norm", True),  # it follows RoPE, with whose turns it commutes
            "qk_norm_weights": False,
            "text_prefix": "language_model.",
            "window": window and window | {"chunked": True},
            "nope": {
                "layers": [i for i in layers if i not in rotated],
                "growth": config.get("attn_scale", 0.1)
                if config.get("attn_temperature_tuning", True)
                else 0.0,
                "period": config.get("floor_scale", 8192),
            },
            "layer_names": LayerNames(mlp="feed_forward"),
            "moe": {
                "layers": config.get("moe_layers", list(layers[step - 1 :: step])),
                "rule": {
                    "experts": config["num_local_experts"],
                    "top_k": config["num_experts_per_tok"],
                    "sigmoid": True,
                },
                "width": config["intermediate_size"],
                "shared_width": config["intermediate_size"],
                "weighs_inputs": True,
                "names": NAMES,
            },
        }
    )
