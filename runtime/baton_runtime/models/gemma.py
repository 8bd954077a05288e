"""Gemma 2: a window in every other layer, capped scores and logits, and norms on both sides of each half."""

from baton_runtime.layers.config import Config, LayerNames
from baton_runtime.models.llama import attention_biases, stated_or, window_of, windowed_layers

NAMES = LayerNames(
    attention_result_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_result_norm="post_feedforward_layernorm",
)


def gemma2(config: Config) -> Config:
    every_other = range(0, config["num_hidden_layers"], 2)
    return attention_biases(config) | {
        **stated_or(config, num_key_value_heads=4, head_dim=256, tie_word_embeddings=True),
        "hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh"),
        "embedding_scale": config["hidden_size"] ** 0.5,
        "norm_offset": 1.0,
        "score_scale": config.get("query_pre_attn_scalar", 256) ** -0.5,
        "score_cap": config.get("attn_logit_softcapping", 50.0),
        "logit_cap": config.get("final_logit_softcapping", 30.0),
        "window": window_of(config.get("sliding_window", 4096), windowed_layers(config, every_other)),
        "layer_names": NAMES,
    }
