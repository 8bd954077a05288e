"""Phi-3, and Phi-3.5 and Phi-4, which share its architecture."""

from baton_runtime.layers.config import Config, LayerNames
from baton_runtime.models.llama import every_layer, partial_rotation, stated_or, window_of
from baton_runtime.models.rope_config import stated_rope


def phi3(config: Config) -> Config:
    kind = stated_rope(config)["rope_type"]
    return stated_or(config, rms_norm_eps=1e-5, original_max_position_embeddings=4096) | {
        **partial_rotation(config, 1),
        "rope_type": "longrope" if kind in ("su", "yarn") else kind,  # the first checkpoints' names for it
        "window": window_of(config.get("sliding_window", 0), every_layer(config)),
        "layer_names": LayerNames(qkv="qkv_proj", gate_up="gate_up_proj"),
    }
