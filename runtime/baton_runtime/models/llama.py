"""The Llama family; Mistral, which may have a sliding window; and Mixtral, which is an MoE model too."""

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.moe.experts import ExpertNames
from baton_runtime.layers.moe.layer import MoESpec
from baton_runtime.models import parts

MIXTRAL_NAMES = ExpertNames(
    module="block_sparse_moe", up=("experts.{}.w1", "experts.{}.w3"), down="experts.{}.w2"
)


def llama(config: Config) -> ModelConfig:
    attention = parts.attention(config, **parts.attention_biases(config))
    return parts.decoder(config, attention, parts.mlp(config, bias=parts.mlp_bias(config)))


def mistral(config: Config) -> ModelConfig:
    config = {"num_key_value_heads": 8, "sliding_window": 4096} | config
    windowed = parts.windowed_layers(config, parts.every_layer(config))
    return parts.decoder(
        config, parts.with_window(config, parts.attention(config), windowed), parts.mlp(config)
    )


def mixtral(config: Config) -> ModelConfig:
    config = {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5} | config
    attentions = parts.with_window(config, parts.attention(config), parts.every_layer(config))
    experts = config.get("num_experts") or config["num_local_experts"]
    return parts.decoder(config, attentions, mixtral_moe(config, experts, MIXTRAL_NAMES))


def mixtral_moe(config: Config, experts: int, names: ExpertNames) -> MoESpec:
    routing = {"experts": experts, "renormalize": True}
    return parts.moe(config, routing, intermediate_size=config["intermediate_size"], names=names)
