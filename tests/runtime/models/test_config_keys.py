"""Every key of a family's config.json means what it means to transformers, or is refused by name."""

import dataclasses
import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers

from baton_runtime.models.registry import FAMILIES, NESTED, read_config
from baton_runtime.options import ConfigurationError
from tests.support.models import vision as vision_models
from tests.support.models.checkpoints import (
    SHAPE,
    assert_logits_match,
    auto_class,
    random_prompts,
    seed_weights,
)
from tests.support.runners.in_process import recorded_logits

VISION = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}
VISION |= {"qwen3_vl": "Qwen3VL", "qwen3_vl_moe": "Qwen3VLMoe"}
TEXT = sorted({family.model_type for family in FAMILIES.values()} - {*VISION, *NESTED})
HYBRID = {family.model_type for family in FAMILIES.values() if family.is_hybrid}
# For training, for generate() or for what a call returns.
INERT = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)} | {
    "attention_dropout", "embd_pdrop", "resid_pdrop", "initializer_range", "pretraining_tp", "use_cache",
    "output_router_logits", "router_aux_loss_coef", "router_jitter_noise", "num_mtp_layers",
    "hidden_dropout", "time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual",
    "num_logits_to_keep", "num_nextn_predict_layers", "mtp_layers_block_type",
    # These choose how a result is computed, or transformers reads them nowhere.
    "chunk_size", "mamba_chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "expand",
    "moe_shared_expert_overlap", "residual_in_fp32",
}  # fmt: skip
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 0.8, "mscale_all_dim": 0.5}
UNSCALED = {"rope_theta": 50.0, "factor": 4.0, "mscale_all_dim": 2.0}
# Every family gets all of these, so it must also pass over those of the others. None is a default.
NUMBERS = SHAPE | {
    "num_hidden_layers": 3, "pad_token_id": 0, "rms_norm_eps": 0.05, "hidden_act": "swish",
    "hidden_activation": "gelu_new", "original_max_position_embeddings": 1024, "sliding_window": 7,
    "max_window_layers": 1, "query_pre_attn_scalar": 24, "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 5.0, "attention_multiplier": 0.2, "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5, "logits_scaling": 2.0, "num_experts": 6, "num_local_experts": 6,
    "n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_shared_experts": 3,
    "shared_expert_intermediate_size": 40, "first_k_dense_replace": 2, "n_group": 3, "topk_group": 2,
    "routed_scaling_factor": 1.5, "q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16, "v_head_dim": 20, "intermediate_size_mlp": 80, "attention_chunk_size": 9,
    "floor_scale": 4, "attn_scale": 0.5, "no_rope_layer_interval": 2, "interleave_moe_layer_step": 2,
    "full_attention_interval": 2, "linear_conv_kernel_dim": 3, "linear_key_head_dim": 8,
    "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "linear_head_dim": 8, "linear_num_heads": 3, "shared_intermediate_size": 40, "mamba_n_heads": 8,
    "mamba_n_groups": 2, "mamba_d_state": 12, "mamba_d_head": 24, "mamba_d_conv": 3, "mamba_expand": 3,
    "time_step_limit": [0.3, 1.5], "position_embedding_type": "rope", "mamba_num_heads": 6, "n_groups": 2,
    "mamba_head_dim": 8, "ssm_state_size": 12, "conv_kernel": 3, "layer_norm_epsilon": 0.02,
    "mamba_hidden_act": "swish", "mlp_hidden_act": "relu2", "moe_latent_size": 32,
    "moe_shared_expert_intermediate_size": 56,
}  # fmt: skip
SWITCHES = ("tie_word_embeddings", "attention_bias", "mlp_bias", "qkv_bias", "use_qk_norm", "norm_topk_prob",
            "use_sliding_window", "rope_interleave", "attn_temperature_tuning", "mamba_conv_bias",
            "mamba_proj_bias", "use_conv_bias", "use_bias")  # fmt: skip
# These override what the numbers imply.
LISTS = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "moe_layers": [0, 2],
         "no_rope_layers": [0, 1, 1], "mlp_only_layers": [1],
         "mlp_layer_types": ["sparse", "dense", "sparse"]}  # fmt: skip
# Baton's own fields, which a config.json may have by chance.
FIELDS = {"rotary_dim": 8, "qk_norm": True, "output_bias": True, "norm_offset": 1.0, "score_cap": 1.0,
          "logit_cap": 1.0, "score_scale": 1.0, "embedding_scale": 2.0, "residual_scale": 0.3, "window": 3,
          "logit_divisor": 3.0, "rope_interleaved": True, "fp8_kv": True, "num_heads": 1, "soft_cap": 1.0,
          "logit_soft_cap": 1.0, "scale": 1.0, "chunked": True, "bias": True, "layers": 1}  # fmt: skip
VARIANTS = {
    "on": dict.fromkeys(SWITCHES, True) | {"rope_theta": 300.0, "rope_scaling": YARN},
    "lists": dict.fromkeys(SWITCHES, False) | LISTS | {"use_sliding_window": True},
    "off": dict.fromkeys(SWITCHES, False) | {"decoder_sparse_step": 2, "rope_parameters": UNSCALED},
}  # fmt: skip
ROPES = {"on": "rope", "off": "nope"}
# Each is refused, in a test below.
REFUSED = {"is_causal": False, "use_bidirectional_attention": True, "configuration_files": ["config.4.json"],
           "per_layer_config": {"1": {"rms_norm_eps": 0.1}}, "model_type": "llama_bidirec"}  # fmt: skip
CHOOSE_THE_CODE = {"model_type", "hidden_size_per_layer_input"}
PROMPTS = random_prompts(20)


def varied(kind, variant):
    config = NUMBERS | FIELDS | VARIANTS[variant]
    if kind not in ("kimi_linear", "glm4_moe_lite"):
        config.pop("mlp_layer_types", None)
    if kind == "kimi_linear":
        config["linear_attn_config"] = {"kda_layers": [1, 2], "full_attn_layers": [3]}
    if kind == "granitemoehybrid" and "layer_types" not in config:
        config |= {"layer_types": ["mamba", "mamba", "attention"], "position_embedding_type": ROPES[variant]}
    if kind == "nemotron_h":
        config["hybrid_override_pattern"] = "M-*E"
        if config.pop("layer_types", None):
            config["layers_block_type"] = ["attention", "moe", "mamba", "mlp"]
    if kind.startswith(("deepseek", "kimi", "glm4_moe_lite", "mistral4")):
        config["num_key_value_heads"] = config["num_attention_heads"]
    if kind in ("ministral3", "mistral4"):  # transformers runs the second only with YaRN
        rope = YARN | {"llama_4_scaling_beta": 0.4, "rope_theta": config.pop("rope_theta", 50.0)}
        config |= {"rope_parameters": rope | {"original_max_position_embeddings": 8}, "topk_group": 3}
        config = {
            key: config[key] for key in config.keys() - {"rope_scaling", "original_max_position_embeddings"}
        }
    if kind == "mistral4":
        config["head_dim"] = config["qk_nope_head_dim"] + config["qk_rope_head_dim"]
    if kind == "minimax_m2":  # it is refused without the norm
        config["use_qk_norm"] = True
    if kind.startswith("gemma4"):
        config |= {
            "global_head_dim": 24,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": variant != "off",
        }
        config |= {"use_double_wide_mlp": True, "top_k_experts": 2, "vocab_size_per_layer_input": 8}
        # These would leave it to the fallback.
        config |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "enable_moe_block": False}
        config = {key: config[key] for key in config.keys() - {"rope_scaling", "attention_chunk_size"}}
        if "rope_parameters" in config:
            whole = UNSCALED | {"rope_type": "proportional", "partial_rotary_factor": 0.6}
            config["rope_parameters"] = {
                "sliding_attention": UNSCALED | {"rope_type": "linear"},
                "full_attention": whole,
            }
    if kind == "gemma3_text":
        config |= {"sliding_window_pattern": 2, "rope_local_base_freq": 20.0}
        if "rope_parameters" in config:
            config["rope_parameters"] = {"sliding_attention": UNSCALED, "full_attention": YARN}
    if kind == "deepseek_v2":
        config["topk_method"] = "group_limited_greedy"
    if kind == "llama4_text" and "layer_types" in config:
        config["layer_types"] = [each.replace("sliding", "chunked") for each in config["layer_types"]]
    if kind == "llama4_text" and "rope_scaling" in config:
        config["rope_scaling"] = {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 9}
    if kind in HYBRID and "layer_types" in config:
        config["layer_types"] = [each.replace("sliding", "linear") for each in config["layer_types"]]
    if kind in ("glm", "glm4", "glm4_moe", "phi3") or (kind in HYBRID and kind.startswith("qwen")):
        config["partial_rotary_factor"] = 0.75
    if kind == "phi3" and "rope_scaling" in config:
        config["rope_scaling"] = {"type": "su", "short_factor": [1, 2, 3, 4, 5, 6], "long_factor": [9] * 6}
    return config | {"model_type": kind}


def write_as_stated(folder, config, auto=None):
    """transformers makes the weights for this config.json, which then stays as it was written."""
    (file := Path(folder, "config.json")).write_text(json.dumps(config))
    torch.manual_seed(0)
    theirs = transformers.AutoConfig.from_pretrained(folder)
    seed_weights((auto or auto_class(theirs)).from_config(theirs)).save_pretrained(folder)
    file.write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    "kind", [*TEXT, "qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"]
)
def test_no_key_of_transformers_is_left_untried(kind):
    tried = {key for variant in VARIANTS for key in varied(kind, variant)}
    keys = {field.name for field in dataclasses.fields(transformers.CONFIG_MAPPING[kind])}
    assert keys - tried - INERT - REFUSED.keys() == set()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", TEXT)
def test_stated_keys_give_the_logits_of_transformers(kind, variant, tmp_path):
    model = write_as_stated(tmp_path, varied(kind, variant))
    assert_logits_match(model, PROMPTS, *recorded_logits(model, PROMPTS, 1, max_total_tokens=64)[1:])


@pytest.mark.slow
@pytest.mark.parametrize("kind", VISION)
def test_stated_keys_of_a_model_with_images_give_the_logits_of_transformers(kind, tmp_path):
    """The top level's keys are not the decoder's, once there is a `text_config`."""
    config = json.loads(Path(vision_models.write_vision(tmp_path, VISION[kind]), "config.json").read_text())
    text = NUMBERS | FIELDS | VARIANTS["on"] | {"use_sliding_window": False, "sliding_window": None}
    del text["attention_chunk_size"]
    if kind.startswith("qwen"):
        text["rope_scaling"] = YARN | {"mrope_section": [3, 1, 4]}
        vision = {"rope_parameters": None, "rope_theta": 30.0, "num_attention_heads": 4}
    else:
        vision = {"layer_norm_eps": 0.1}
    if kind != "qwen2_5_vl":
        vision["hidden_act"] = "gelu"
    config |= {"text_config": text, "vision_config": config["vision_config"] | vision}
    outer = {"rope_theta": 7.0, "partial_rotary_factor": 0.5, "num_key_value_heads": 1, "hidden_act": "relu"}
    model = write_as_stated(tmp_path, config | outer, transformers.AutoModelForImageTextToText)
    chat = vision_models.chats()[0]
    _, (output,), (logits,) = vision_models.recorded_logits(model, [chat], 1, max_total_tokens=512)
    torch.testing.assert_close(logits, vision_models.reference_logits(model, chat, output), atol=2e-4, rtol=0)


def full_size(kind):
    """Its defaults, without those that follow from others, and with more heads than any default KV heads."""
    sizes = {"num_attention_heads": 64, "hidden_size": 2048, "head_dim": 32, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(kind).to_dict()
    config["image_processor"] = {"max_image_size": {"longest_edge": 224}}
    text = config.get("text_config", config)
    text |= {key: size for key, size in sizes.items() if key in text} | {"use_sliding_window": kind in TEXT}
    if kind.startswith("qwen"):
        text |= {"sliding_window": 99} | ({} if kind in TEXT else {"hidden_size": 64 * 128})
    if kind == "gemma4_text":
        text["hidden_size_per_layer_input"] = 0
    if kind == "phi3":
        text["rope_parameters"] = {"type": "su", "short_factor": [1] * 16, "long_factor": [2] * 16}
    for key in LISTS:
        text.pop(key, None)
    if kind == "granitemoehybrid":  # by default it has no attention
        text |= {"layer_types": ["mamba", "attention"] * 16, "mamba_d_head": "auto"}
    return config


@pytest.mark.parametrize("kind", [*TEXT, *VISION, "llama4"])
def test_an_absent_or_null_key_has_the_value_that_transformers_gives_it(kind):
    base, compared = full_size(kind), 0
    for part in (None, "text_config", "vision_config"):
        for key in sorted((base.get(part, {}) if part else base).keys() - INERT - CHOOSE_THE_CODE):
            for null in (False, True):
                config = deepcopy(base)
                if (
                    isinstance((level := config[part] if part else config).pop(key), dict)
                    and "rope" not in key
                ):
                    continue
                level |= {key: None} if null else {}
                try:
                    filled = transformers.CONFIG_MAPPING[kind](**deepcopy(config)).to_dict()
                    theirs = read_config(filled, None)
                except Exception:  # it is no model
                    continue
                try:
                    assert read_config(config, None) == theirs, (part, key, null)
                    compared += 1
                except ConfigurationError as error:
                    assert key.replace("_local", "") in str(error).replace("_local", "")
    assert compared >= 10


@pytest.mark.parametrize("key", REFUSED)
@pytest.mark.parametrize("kind", ["qwen2", "gemma2", "llama4", "qwen2_vl"])
def test_a_key_that_baton_cannot_honour_is_refused_by_name(kind, key):
    config = full_size(kind)
    config["architectures"] = [name for name, family in FAMILIES.items() if family.model_type == kind]
    read_config(config, None)
    (config if key == "model_type" else config.get("text_config", config))[key] = REFUSED[key]
    with pytest.raises(ConfigurationError, match=f"^unsupported model: .*{key}"):
        read_config(config, None)


@pytest.mark.parametrize(
    ("kind", "changes", "named"),
    [
        ("qwen2", {"rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN}, "rope_theta would be lost"),
        ("gemma2", {"rope_parameters": {"full_attention": {"rope_theta": 1e6}}}, "rope_parameters for each"),
        ("gemma2", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("ministral", {"layer_types": ["chunked_attention"] * 32}, "layer_types"),
        ("llama4_text", {"rope_parameters": YARN}, "use_qk_norm with RoPE type 'yarn'"),
        ("idefics3", {"image_processor": {"max_image_size": {"longest_edge": 512}}}, "max_image_size of 512"),
        ("deepseek_v3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"rotary_dim": 16, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("llama", {"rope_parameters": "yarn"}, "not valid.*rope_parameters"),
    ],
)
def test_a_value_that_baton_cannot_honour_is_refused_by_name(kind, changes, named):
    with pytest.raises(ConfigurationError, match=named):
        read_config(full_size(kind) | changes, None)


@pytest.mark.parametrize("kind", [*TEXT, *VISION, "llama4"])
def test_an_unknown_layer_type_is_refused_by_name(kind):
    config = full_size(kind)
    text = config.get("text_config", config)
    unknown = "sliding_attention" if kind in HYBRID else "linear_attention"
    text["layer_types"] = ["full_attention"] * (text.get("num_hidden_layers", 4) - 1) + [unknown]
    with pytest.raises(ConfigurationError, match=f"^unsupported model: '{unknown}' in layer_types"):
        read_config(config, None)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "LLaMAForCausalLM", "FSDPMistralForCausalLM"])
def test_the_model_type_chooses_the_code_as_in_transformers(name):
    config = full_size("mistral")
    assert read_config(config | {"architectures": [name]}, None) == read_config(config, None)
