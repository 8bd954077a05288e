"""The Idefics3 family (SmolVLM): a Llama decoder behind a SigLIP vision encoder."""

from msgspec import structs

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.vision.config import MergerNames
from baton_runtime.models.llama import llama
from baton_runtime.models.siglip import POST_NORM, siglip_encoder
from baton_runtime.options import UnsupportedModel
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
VISION_DEFAULTS = {"patch_size": 32, "num_attention_heads": 16, "hidden_size": 1152}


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
    merger = MergerNames(POST_NORM, ("model.connector.modality_projection.proj",))
    encoder = siglip_encoder(VISION_DEFAULTS | vision, rules, merger)
    tied = outer.get("tie_word_embeddings", False)
    text = llama(LLAMA_DEFAULTS | config | {"tie_word_embeddings": tied})
    return structs.replace(text, vision=encoder)
