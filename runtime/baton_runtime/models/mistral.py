"""Mistral's later families, whose queries grow with their position, and the decoders of its vision models."""

import msgspec
from msgspec import structs

from baton_runtime.layers.attention.layer import TemperatureTuning
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.models import deepseek, llama, parts
from baton_runtime.models.rope_config import ORIGINAL, PARTIAL, stated_rope
from baton_runtime.options import UnsupportedModel

BETA = "llama_4_scaling_beta"
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3_DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_parameters": YARN | {"rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16384, BETA: 0.1},
}
MISTRAL4_DEFAULTS = {
    "q_lora_rank": 1024,
    "norm_topk_prob": True,
    "rope_parameters": YARN | {"rope_theta": 1e4, "factor": 128.0, ORIGINAL: 8192, BETA: 0.1},
}


def ministral3(config: Config) -> ModelConfig:
    config = _with_defaults(MINISTRAL3_DEFAULTS, config)
    attention = parts.attention(config, temperature_tuning=_temperature(config))
    attentions = parts.with_window(config, attention, parts.every_layer(config))
    return parts.decoder(config, attentions, parts.mlp(config))


def mistral4(config: Config) -> ModelConfig:
    """Mistral Small 4: MLA, and softmax-routed experts beside a shared one."""
    config = _with_defaults(MISTRAL4_DEFAULTS, config)
    if (groups := config.get("n_group", 1)) != config.get("topk_group", 1):
        raise UnsupportedModel(f"unsupported model: a topk_group that is not all of n_group {groups}")
    # transformers states RoPE's width once more, as a share of the head.
    rope, rotary = stated_rope(config), config["qk_rope_head_dim"]
    share = rope.pop(PARTIAL, None)
    if share and int(share * (config["qk_nope_head_dim"] + rotary)) != rotary:
        raise UnsupportedModel(f"unsupported model: {PARTIAL} {share} with qk_rope_head_dim {rotary}")
    mla = deepseek.mla(config | {"rope_parameters": rope, "rope_scaling": {}, PARTIAL: 1})
    routing = {
        "experts": config.get("num_local_experts") or config["n_routed_experts"],
        "renormalize": config["norm_topk_prob"],
        "scale": config.get("routed_scaling_factor", 1.0),
    }
    ffns = deepseek.dense_first(config, deepseek.shared_moe(config, routing))
    return parts.decoder(config, structs.replace(mla, temperature_tuning=_temperature(config)), ffns)


DECODERS = {
    "mistral": llama.mistral,
    "ministral": llama.mistral,
    "ministral3": ministral3,
    "mistral4": mistral4,
}


def mistral3(config: Config) -> ModelConfig:
    """The text model of Mistral Small 3.1 and later. Its Pixtral encoder is skipped."""
    if (kind := config.get("model_type", "mistral")) not in DECODERS:
        raise UnsupportedModel(f"unsupported model: Mistral 3 with a text model of type {kind!r}")
    tied = config["outer"].get("tie_word_embeddings", True)
    text = DECODERS[kind](config | {"tie_word_embeddings": tied})
    return structs.replace(text, text_prefix="language_model.")


def _with_defaults(defaults: Config, config: Config) -> Config:
    """A `rope_scaling` replaces the default `rope_parameters`, as it would stated ones."""
    return defaults | ({"rope_parameters": {}} if config.get("rope_scaling") else {}) | config


def _temperature(config: Config) -> TemperatureTuning:
    rope = stated_rope(config)
    period = config.get(ORIGINAL) or rope.get(ORIGINAL, config["max_position_embeddings"])
    return msgspec.convert({"scale": rope[BETA], "period": period, "first": 0}, TemperatureTuning)
