"""The SigLIP vision encoder, which Idefics3 and Gemma 3 share."""

import msgspec

from baton_runtime.layers.config import Config
from baton_runtime.layers.vision.config import MergerNames, VisionConfig, VisionNames
from baton_runtime.protocol.images import ImageRules

POST_NORM = "model.vision_model.post_layernorm"


def siglip_encoder(vision: Config, rules: ImageRules | None, merger: MergerNames) -> VisionConfig:
    """`vision` is a `vision_config`. A family brings its own way from patches to tokens."""
    names = VisionNames(
        patches="model.vision_model.embeddings.patch_embedding",
        position_embedding="model.vision_model.embeddings.position_embedding",
        layer="model.vision_model.encoder.layers.{}",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        out="self_attn.out_proj",
        up=("mlp.fc1",),
        down="mlp.fc2",
        merger=merger,
    )
    patch = vision.get("patch_size", 16)
    encoder = {
        "rules": rules,
        "names": names,
        "depth": vision.get("num_hidden_layers", 12),
        "width": vision.get("hidden_size", 768),
        "heads": vision.get("num_attention_heads", 12),
        "inner": vision.get("intermediate_size", 3072),
        "patch": patch,
        "activation": vision.get("hidden_act", "gelu_pytorch_tanh"),
        "eps": vision.get("layer_norm_eps", 1e-6),
        "patch_bias": True,
        "positions": (vision.get("image_size", 224) // patch) ** 2,
    }
    return msgspec.convert(encoder, VisionConfig)
