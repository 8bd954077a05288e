"""The DeepSeek-V2, V2-Lite and V3 families: MLA, and MoE layers with shared experts."""

import logging
from collections.abc import Sequence

import msgspec

from baton_runtime.kernels.sizes import NonNegative
from baton_runtime.layers.attention.mla import MLASpec
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.moe.layer import MoESpec
from baton_runtime.layers.rope import yarn_amplitude
from baton_runtime.layers.spec import FFNSpec, LayerSpec, MixerSpec
from baton_runtime.models import parts
from baton_runtime.models.rope_config import read_rope, stated_rope
from baton_runtime.options import UnsupportedModel

log = logging.getLogger(__name__)

V2_DEFAULTS = {"q_lora_rank": 1536, "n_shared_experts": 2}
V3_DEFAULTS = {
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}


def deepseek_v2(config: Config) -> ModelConfig:
    config = V2_DEFAULTS | config | {"rope_interleave": True}
    parts.require(config, scoring_func=("softmax",), topk_method=("greedy", "group_limited_greedy"))
    if config.get("norm_topk_prob"):
        log.warning("ignoring norm_topk_prob, as transformers does for DeepSeek-V2; DeepSeek's code obeys it")
    routing = {
        "experts": config.get("num_experts") or config["n_routed_experts"],
        "scale": config.get("routed_scaling_factor", 1.0),
    }
    if config.get("topk_method") == "group_limited_greedy":
        routing |= _groups(config)
    bias = parts.mlp_bias(config)
    return parts.decoder(config, mla(config), dense_first(config, shared_moe(config, routing, bias), bias))


def deepseek_v3(config: Config) -> ModelConfig:
    config = V3_DEFAULTS | config
    return v3_decoder(config, mla(config))


def v3_decoder(config: Config, mixer: MixerSpec, mlp_layer_types: Sequence[str] = ()) -> ModelConfig:
    """A model with V3's MoE layers, whose router has a correction bias, and with its MTP layers.

    Without `mlp_layer_types`, the first layers are the dense ones.
    """
    parts.require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    parts.check_types(config, num_nextn_predict_layers=NonNegative, num_mtp_layers=NonNegative)
    usual: int = config.get("num_mtp_layers", 1)
    mtp: int = config.get("num_nextn_predict_layers", usual)
    moe = shared_moe(config, v3_routing(config))
    specs: dict[str, FFNSpec] = {"dense": parts.mlp(config), "sparse": moe}
    listed = [specs[kind] for kind in parts.layer_kinds(mlp_layer_types, specs, "mlp_layer_types")]
    return parts.decoder(
        config, mixer, listed or dense_first(config, moe), mtp_layers=[LayerSpec(mixer, moe)] * mtp
    )


def v3_routing(config: Config) -> Config:
    return _groups(config) | {
        "experts": config.get("num_local_experts") or config["n_routed_experts"],
        "sigmoid": True,
        "has_correction_bias": True,
        "renormalize": config.get("norm_topk_prob", True),
        "scale": config.get("routed_scaling_factor", 1.0),
    }


def mla(config: Config, rotates: bool = True) -> MLASpec:
    if config.get("attention_bias") and not config.get("q_lora_rank"):
        raise UnsupportedModel("unsupported model: attention_bias without q_lora_rank")
    rotary, rope = config["qk_rope_head_dim"], stated_rope(config)
    # YaRN's correction is for the whole score here, of which RoPE reaches only a part.
    weight = rotates and rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    amplitude = yarn_amplitude(rope["factor"], weight) if weight else 1
    fields = {
        key: config[key] for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
    } | {
        "num_heads": config["num_attention_heads"],
        "qk_rope_head_dim": rotary,
        "rope": read_rope(config, rotary) if rotates else None,
        "rope_interleaved": config.get("rope_interleave", True),
        "scale": amplitude**2 * (config["qk_nope_head_dim"] + rotary) ** -0.5,
    }
    return msgspec.convert(fields | parts.attention_biases(config), MLASpec)


def shared_moe(config: Config, routing: Config, bias: bool = False) -> MoESpec:
    parts.require(config, moe_layer_freq=(1,))
    size = config["moe_intermediate_size"]
    return parts.moe(
        config,
        routing,
        intermediate_size=size,
        shared_size=size * config.get("n_shared_experts", 1),
        bias=bias,
    )


def dense_first(config: Config, moe: MoESpec, bias: bool = False) -> list[FFNSpec]:
    parts.check_types(config, first_k_dense_replace=int)
    mlp, dense = parts.mlp(config, bias=bias), config.get("first_k_dense_replace", 0)
    return [mlp if i < dense else moe for i in parts.every_layer(config)]


def _groups(config: Config) -> Config:
    return {"groups": config.get("n_group", 1), "top_groups": config.get("topk_group", 1)}
