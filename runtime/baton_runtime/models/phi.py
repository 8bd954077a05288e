"""The Phi-3 family, with Phi-3.5 and Phi-4, which share its architecture."""

from baton_runtime.layers.attention.layer import AttentionNames
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import MLPNames
from baton_runtime.models import parts
from baton_runtime.models.rope_config import with_rope_types


def phi3(config: Config) -> ModelConfig:
    config = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | config
    config = with_rope_types(config, su="longrope", yarn="longrope")  # the first checkpoints' names for it
    attention = parts.attention(config, default_partial=1, names=AttentionNames(qkv="qkv_proj"))
    mlp = parts.mlp(config, names=MLPNames(gate_up="gate_up_proj"))
    return parts.decoder(config, parts.with_window(config, attention, parts.every_layer(config)), mlp)
