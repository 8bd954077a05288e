"""Phi-3, and Phi-3.5 and Phi-4, which share its architecture."""

from baton_runtime.layers.config import Config, LayerNames
from baton_runtime.models.llama import rotary_dim_of, window_of


def phi3(config: Config) -> Config:
    scaling = config.get("rope_scaling", {})
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # the first checkpoints' names for it
        scaling = scaling | {"rope_type": "longrope"}
    return {
        "rope_scaling": scaling,
        "rms_norm_eps": config.get("rms_norm_eps", 1e-5),
        "rotary_dim": rotary_dim_of(config, 1),
        "window": window_of(config, config.get("sliding_window", 0)),
        "layer_names": LayerNames(qkv="qkv_proj", gate_up="gate_up_proj"),
    }
