"""The vision-language families: Qwen2-VL, Qwen2.5-VL and Idefics3 (SmolVLM)."""

import msgspec
from msgspec import structs

from baton_runtime.layers.attention.layer import AttentionSpec
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.vision.config import VisionConfig, VisionNames
from baton_runtime.models.llama import llama
from baton_runtime.models.parts import head_dim_of
from baton_runtime.models.qwen import qwen2
from baton_runtime.models.rope_config import stated_rope, with_rope_types
from baton_runtime.options import ConfigurationError, UnsupportedModel
from baton_runtime.protocol.images import TileSizing, read_image_rules

# What transformers leaves out of a `text_config`, when it equals the default.
LLAMA_DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
}
QWEN_DEFAULTS = {"max_window_layers": 80, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}


def qwen2_vl(config: Config) -> ModelConfig:
    vision = config["outer"]["vision_config"]
    width = vision.get("embed_dim", 1280)
    encoder = {
        "names": _qwen_names(("mlp.fc1",), "mlp.fc2"),
        "width": width,
        "inner": int(width * vision.get("mlp_ratio", 4)),
        "activation": vision.get("hidden_act", "quick_gelu"),
    }
    return _qwen(config, encoder)


def qwen2_5_vl(config: Config) -> ModelConfig:
    vision = config["outer"]["vision_config"]
    if (activation := vision.get("hidden_act", "silu")) != "silu":
        raise UnsupportedModel(f"unsupported model: activation {activation!r} in its image encoder")
    cell = vision.get("patch_size", 14) * vision.get("spatial_merge_size", 2)
    encoder = {
        "names": _qwen_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
        "width": vision.get("hidden_size", 3584),
        "inner": vision.get("intermediate_size", 3420),
        "activation": activation,
        "rms_norm": True,
        "window": vision.get("window_size", 112) // cell,
        "whole": vision.get("fullatt_block_indexes", (7, 15, 23, 31)),
    }
    return _qwen(config, encoder)


def idefics3(config: Config) -> ModelConfig:
    outer = config["outer"]
    vision = outer["vision_config"]
    if (kind := config.get("model_type", "llama")) != "llama":
        raise UnsupportedModel(f"unsupported model: Idefics3 with a text model of type {kind!r}")
    rules, patch, side = read_image_rules(outer), vision.get("patch_size", 32), vision.get("image_size", 224)
    if rules and isinstance(rules.sizing, TileSizing) and rules.sizing.side // patch != side // patch:
        raise UnsupportedModel(
            f"unsupported model: a max_image_size of {rules.sizing.side} for an image_size of {side}"
        )
    names = VisionNames(
        patches="model.vision_model.embeddings.patch_embedding",
        position_embedding="model.vision_model.embeddings.position_embedding",
        layer="model.vision_model.encoder.layers.{}",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        up=("mlp.fc1",),
        down="mlp.fc2",
        final="model.vision_model.post_layernorm",
        projection=("model.connector.modality_projection.proj",),
    )
    encoder = {
        "rules": rules,
        "names": names,
        "depth": vision.get("num_hidden_layers", 12),
        "width": vision.get("hidden_size", 1152),
        "heads": vision.get("num_attention_heads", 16),
        "inner": vision.get("intermediate_size", 3072),
        "patch": patch,
        "activation": vision.get("hidden_act", "gelu_pytorch_tanh"),
        "eps": vision.get("layer_norm_eps", 1e-6),
        "patch_bias": True,
    }
    tied = outer.get("tie_word_embeddings", False)
    return _with_encoder(llama(LLAMA_DEFAULTS | config | {"tie_word_embeddings": tied}), encoder)


def _qwen(config: Config, encoder: Config) -> ModelConfig:
    """transformers 4 has the text model's keys at the top, and calls unscaled frequencies `mrope`."""
    outer, rope = config["outer"], stated_rope(config)
    vision, tied = outer["vision_config"], any(each.get("tie_word_embeddings") for each in (outer, config))
    text = qwen2(QWEN_DEFAULTS | with_rope_types(config, mrope="default") | {"tie_word_embeddings": tied})
    if any(isinstance(mixer, AttentionSpec) and mixer.window for mixer in text.mixers):
        raise UnsupportedModel("unsupported model: use_sliding_window in a model with images")
    sections, pairs = rope.get("mrope_section", (16, 24, 24)), head_dim_of(config) // 2
    if sum(sections) != pairs:
        raise ConfigurationError(f"the model's mrope_section {sections} is not its heads' {pairs} pairs")
    encoder |= {
        "rules": read_image_rules(outer),
        "depth": vision.get("num_hidden_layers", vision.get("depth", 32)),
        "heads": vision.get("num_attention_heads", vision.get("num_heads", 16)),
        "patch": vision.get("patch_size", 14),
        "frames": vision.get("temporal_patch_size", 2),
        "projection_bias": True,
        "rope_theta": stated_rope(vision).get("rope_theta", 10000.0),
        "sections": sections,
    }
    return _with_encoder(text, encoder)


def _with_encoder(text: ModelConfig, encoder: Config) -> ModelConfig:
    return structs.replace(text, vision=msgspec.convert(encoder, VisionConfig))


def _qwen_names(up: tuple[str, ...], down: str) -> VisionNames:
    return VisionNames(
        patches="visual.patch_embed.proj",
        layer="visual.blocks.{}",
        norms=("norm1", "norm2"),
        qkv=("attn.qkv",),
        out="attn.proj",
        up=up,
        down=down,
        final="visual.merger.ln_q",
        projection=("visual.merger.mlp.0", "visual.merger.mlp.2"),
    )
