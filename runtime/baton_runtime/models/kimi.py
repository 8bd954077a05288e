"""Kimi K2.5, which has DeepSeek-V3's decoder, and Kimi Linear: KDA layers between MLA without RoPE."""

import msgspec
from msgspec import structs

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.mlp import MLPNames
from baton_runtime.layers.recurrent.kda import KDASpec
from baton_runtime.layers.spec import FFNSpec
from baton_runtime.models import parts
from baton_runtime.models.deepseek import deepseek_v3, mla, v3_routing
from baton_runtime.models.llama import MIXTRAL_NAMES

DEFAULTS: Config = {
    "rms_norm_eps": 1e-5,
    "q_lora_rank": 0,
    "norm_topk_prob": True,
    "n_group": 1,
    "routed_scaling_factor": 2.446,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "linear_attn_config": {},
    "linear_num_heads": 32,
    "linear_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
# Moonshot's keys, and the usual ones.
KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts": "num_local_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}


def kimi_k25(config: Config) -> ModelConfig:
    """The text model of Kimi K2.5 and later. Its vision encoder is skipped."""
    parts.require(config, model_type=("kimi_k2", "deepseek_v3"))
    tied = config["outer"].get("tie_word_embeddings", True)
    return structs.replace(deepseek_v3(config | {"tie_word_embeddings": tied}), text_prefix="language_model.")


def kimi_linear(config: Config) -> ModelConfig:
    config = DEFAULTS | config
    config |= {usual: config[own] for own, usual in KEYS.items() if own in config or usual not in config}
    linear, layers = config["linear_attn_config"], parts.every_layer(config)
    # Later models have this model_type too, and other layers.
    parts.require(config, mla_use_nope=(True,), mla_use_output_gate=(False,), attn_res_block_size=(None,))
    parts.require(config, moe_router_activation_func=("sigmoid",), moe_layer_freq=(1,))
    parts.require(linear, gate_lower_bound=(None,), use_full_rank_gate=(False,))
    heads = linear.get("num_heads", config["linear_num_heads"])
    width = linear.get("head_dim", config["linear_head_dim"])
    size = linear.get("short_conv_kernel_size", config["linear_conv_kernel_dim"])
    kda = {
        "num_heads": heads,
        "num_key_heads": heads,
        "key_dim": width,
        "value_dim": width,
        "conv_size": size,
    }
    usual = (
        [layer - 1 for layer in linear["full_attn_layers"]] if "full_attn_layers" in linear else layers[4::4]
    )
    mixers = parts.hybrid_mixers(config, mla(config, rotates=False), msgspec.convert(kda, KDASpec), usual)
    return parts.decoder(config, mixers, _ffns(config))


def _ffns(config: Config) -> list[FFNSpec]:
    size, dense = config["moe_intermediate_size"], config["first_k_dense_replace"]
    settings = {"intermediate_size": size, "shared_size": size * config["n_shared_experts"]}
    specs: dict[str, FFNSpec] = {
        # The loader gives both kinds the same name, since transformers saves them under either.
        "dense": parts.mlp(config, names=MLPNames(module=MIXTRAL_NAMES.module)),
        "sparse": parts.moe(config, v3_routing(config), names=MIXTRAL_NAMES, **settings),
    }
    usual = ["dense" if layer < dense else "sparse" for layer in parts.every_layer(config)]
    kinds = parts.layer_kinds(config.get("mlp_layer_types", usual), specs, "mlp_layer_types")
    return [specs[kind] for kind in kinds]
