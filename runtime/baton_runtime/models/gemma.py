"""The Gemma 2 family: a window in every other layer, soft caps, and norms on both sides of each half."""

from baton_runtime.layers.attention.layer import AttentionNames
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import MLPNames
from baton_runtime.models import parts

DEFAULTS = {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True, "sliding_window": 4096}
ATTENTION_NAMES = AttentionNames(output_norm="post_attention_layernorm")
MLP_NAMES = MLPNames(input_norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")


def gemma2(config: Config) -> ModelConfig:
    config = DEFAULTS | config | {"hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh")}
    attention = parts.attention(
        config,
        scale=config.get("query_pre_attn_scalar", 256) ** -0.5,
        soft_cap=config.get("attn_logit_softcapping", 50.0),
        names=ATTENTION_NAMES,
        **parts.attention_biases(config),
    )
    windowed = parts.windowed_layers(config, parts.every_layer(config)[::2])
    return parts.decoder(
        config,
        parts.with_window(config, attention, windowed),
        parts.mlp(config, names=MLP_NAMES),
        norm_offset=1.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping", 30.0),
    )
