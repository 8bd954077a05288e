"""DeepSeek-V2, V2-Lite and V3: latent attention, and shared experts beside the routed ones."""

import logging

from baton_runtime.layers.config import Config
from baton_runtime.layers.rope import yarn_amplitude
from baton_runtime.models.llama import attention_biases, stated_or
from baton_runtime.models.rope_config import stated_rope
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


def deepseek_v2(config: Config) -> Config:
    config = V2_DEFAULTS | config | {"rope_interleave": True}
    _require(config, scoring_func=("softmax",), topk_method=("greedy", "group_limited_greedy"))
    if config.get("norm_topk_prob"):
        log.warning("ignoring norm_topk_prob, as transformers does for DeepSeek-V2; DeepSeek's code obeys it")
    rule = _groups(config) if config.get("topk_method") == "group_limited_greedy" else {}
    moe = _mixture(config, config.get("num_experts") or config["n_routed_experts"], rule)
    return _attention(config) | stated_or(config, mlp_bias=False) | {"moe": moe}


def deepseek_v3(config: Config) -> Config:
    config = V3_DEFAULTS | config
    return _attention(config) | corrected_mixture(config)


def corrected_mixture(config: Config) -> Config:
    """V3's experts, and its drafting layers."""
    _require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    rule = {"sigmoid": True, "corrected": True, "renormalize": config.get("norm_topk_prob", True)}
    experts = config.get("num_local_experts") or config["n_routed_experts"]
    return {
        "moe": _mixture(config, experts, rule | _groups(config)),
        "num_nextn_predict_layers": config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 1)),
    }


def _attention(config: Config) -> Config:
    if config.get("attention_bias") and not config.get("q_lora_rank"):
        raise UnsupportedModel("unsupported model: attention_bias without q_lora_rank")
    rotary, rope = config["qk_rope_head_dim"], stated_rope(config)
    width = config["qk_nope_head_dim"] + rotary
    # YaRN's correction is for the whole score here, of which RoPE reaches only a part.
    weight = rope["rope_type"] != "default" and rope.get("mscale_all_dim")
    amplitude = yarn_amplitude(rope["factor"], weight) if weight else 1
    return attention_biases(config) | {
        "mla": dict(config),
        "num_key_value_heads": 1,
        "head_dim": width,
        "rotary_dim": rotary,
        "score_scale": amplitude**2 * width**-0.5,
    }


def _mixture(config: Config, experts: int, rule: Config) -> Config:
    _require(config, moe_layer_freq=(1,))
    width = config["moe_intermediate_size"]
    return {
        "layers": list(range(config.get("first_k_dense_replace", 0), config["num_hidden_layers"])),
        "rule": {
            "experts": experts,
            "top_k": config["num_experts_per_tok"],
            "scale": config.get("routed_scaling_factor", 1.0),
            **rule,
        },
        "width": width,
        "shared_width": width * config.get("n_shared_experts", 1),
    }


def _groups(config: Config) -> Config:
    return {"groups": config.get("n_group", 1), "top_groups": config.get("topk_group", 1)}


def _require(config: Config, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if config.get(key, values[0]) not in values:
            raise UnsupportedModel(f"unsupported model: {key} {config[key]!r}")
