"""The Gemma 2 and Gemma 3 families: a window in most layers, and norms on both sides of each half."""

from msgspec import structs

from baton_runtime.kernels.sizes import NonNegative, Size
from baton_runtime.layers.attention.layer import AttentionNames, AttentionSpec
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import MLPNames
from baton_runtime.layers.vision.config import MergerNames
from baton_runtime.models import parts
from baton_runtime.models.rope_config import ORIGINAL
from baton_runtime.models.siglip import POST_NORM, siglip_encoder
from baton_runtime.protocol.images import read_image_rules

DEFAULTS: Config = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
# The published configs of Gemma 3 leave out every key that has its default value.
GEMMA3_DEFAULTS = DEFAULTS | {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131072,
}
ATTENTION_NAMES = AttentionNames(output_norm="post_attention_layernorm")
MLP_NAMES = MLPNames(input_norm="pre_feedforward_layernorm", output_norm="post_feedforward_layernorm")


def gemma2(config: Config) -> ModelConfig:
    config = DEFAULTS | config | {"hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh")}
    attention = parts.attention(
        config,
        scale=_scale(config),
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


def gemma3_text(config: Config) -> ModelConfig:
    """Layers with a window have a RoPE of their own, which `rope_scaling` leaves as it is."""
    config = GEMMA3_DEFAULTS | config | {"hidden_act": config.get("hidden_activation", "gelu_pytorch_tanh")}
    parts.check_types(config, sliding_window_pattern=Size, sliding_window=NonNegative)
    config.pop(ORIGINAL, None)  # with a RoPE for each type of layer, only the one inside it counts
    ropes, period = config.get("rope_parameters", {}), config.get("sliding_window_pattern", 6)
    if unknown := sorted(ropes.keys() - {"full_attention", "sliding_attention"}):
        raise ValueError(f"rope_parameters has {unknown[0]!r}, which is no type of layer")

    def attention(theta: float, rope: Config, window: int) -> AttentionSpec:
        return parts.attention(
            config | {"rope_theta": theta, "rope_parameters": rope, "rope_scaling": {}},
            scale=_scale(config),
            qk_norm="weighted",
            window=window,
            names=ATTENTION_NAMES,
            **parts.attention_biases(config),
        )

    scaled = (ropes.get("full_attention") or {"rope_type": "default"}) | config.get("rope_scaling", {})
    whole = attention(config.get("rope_theta", 1e6), scaled, 0)
    local = attention(
        config.get("rope_local_base_freq", 1e4),
        ropes.get("sliding_attention") or {},
        config["sliding_window"],
    )
    layers = parts.every_layer(config)
    windowed = parts.windowed_layers(config, (layer for layer in layers if (layer + 1) % period))
    return parts.decoder(
        config,
        [local if layer in windowed else whole for layer in layers],
        parts.mlp(config, names=MLP_NAMES),
        norm_offset=1.0,
        embedding_scale=config["hidden_size"] ** 0.5,
        logit_soft_cap=config.get("final_logit_softcapping", 0.0),
    )


def gemma3(config: Config) -> ModelConfig:
    """With a SigLIP encoder. transformers caps no logits here, whatever `final_logit_softcapping` says."""
    outer = config["outer"]
    tied = outer.get("tie_word_embeddings", True)
    text = gemma3_text(config | {"tie_word_embeddings": tied, "final_logit_softcapping": 0.0})
    if not (rules := read_image_rules(outer)):
        return structs.replace(text, text_prefix="language_model.")
    projection, norm = "model.connector.mm_input_projection", "model.connector.mm_soft_emb_norm"
    encoder = siglip_encoder(outer["vision_config"], rules, MergerNames(POST_NORM, (projection,), norm))
    return structs.replace(text, vision=structs.replace(encoder, attention_scale=_scale(config)))


def _scale(config: Config) -> float:
    return float(config.get("query_pre_attn_scalar", 256) ** -0.5)
