"""A seeded checkpoint of each MoE family, with the tensor names and config keys of its published files."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import edit_config, write_checkpoint
from tests.support.models.families import MISTRAL_YARN

EXPERTS = {"num_hidden_layers": 3, "moe_intermediate_size": 24, "num_experts_per_tok": 3}
DEEPSEEK = EXPERTS | {"n_routed_experts": 12, "n_shared_experts": 2, "first_k_dense_replace": 1,
                      "routed_scaling_factor": 2.5, "n_group": 4, "topk_group": 2}  # fmt: skip
MLA = DEEPSEEK | {"num_key_value_heads": 4, "q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
                     "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 20,
                     "rms_norm_eps": 1e-2}  # fmt: skip
V2 = {"scoring_func": "softmax", "moe_layer_freq": 1}
V3 = {
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
}


def yarn(mscale, mscale_all_dim):
    scaling = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256, "beta_fast": 32,
               "beta_slow": 1, "mscale": mscale, "mscale_all_dim": mscale_all_dim}  # fmt: skip
    return {"rope_theta": 10000, "rope_scaling": scaling}


# The name in transformers, the settings to build it with, and what the published config.json says otherwise.
MOE_FAMILIES = {
    "deepseek-v2": ("DeepseekV2", MLA | {"topk_method": "group_limited_greedy"}, V2 | yarn(1.0, 0.707)),
    "deepseek-v2-lite": ("DeepseekV2", MLA | {"q_lora_rank": None}, V2 | yarn(0.707, 0.707)),
    "deepseek-v3": ("DeepseekV3", MLA | {"attention_bias": True}, V3 | yarn(1.0, 1.0)),
    "glm4-moe": (
        "Glm4Moe",
        DEEPSEEK | {"attention_bias": True, "use_qk_norm": True, "n_group": 1, "topk_group": 1},
        {"partial_rotary_factor": 0.5, "rope_theta": 1e6, "num_nextn_predict_layers": 1},
    ),
    "glm4-moe-lite": (
        "Glm4MoeLite",
        MLA | {"n_group": 1, "topk_group": 1},
        {"partial_rotary_factor": 1.0, "rope_theta": 1e6, "topk_method": "noaux_tc",
         "num_nextn_predict_layers": 1},
    ),
    "granite-moe": (
        "GraniteMoe",
        {"num_local_experts": 6, "num_experts_per_tok": 3, "attention_multiplier": 0.4, "logits_scaling": 1.5,
         "embedding_multiplier": 3.0, "residual_multiplier": 0.7, "attention_bias": True},
        {"rope_theta": 1.5e6, "rope_scaling": None},
    ),
    "minimax-m2": (
        "MiniMaxM2",
        {"num_local_experts": 6, "num_experts_per_tok": 3},
        {"rope_theta": 5e6, "rotary_dim": 8, "partial_rotary_factor": 0.5, "scoring_func": "sigmoid",
         "qk_norm_type": "per_layer"},
    ),
    "mistral4": (
        "Mistral4",
        MLA | {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 0},
        {"rope_parameters": MISTRAL_YARN},
    ),
    "mixtral": ("Mixtral", {"num_local_experts": 5}, {"rope_theta": 1e6, "sliding_window": None}),
    "qwen2-moe": (
        "Qwen2Moe",
        EXPERTS | {"num_experts": 10, "shared_expert_intermediate_size": 56, "mlp_only_layers": [1]},
        {"rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False},
    ),
    "qwen3-moe": (
        "Qwen3Moe",
        EXPERTS | {"num_experts": 10, "norm_topk_prob": True, "decoder_sparse_step": 2},
        {"rope_theta": 1e6, "rope_scaling": None, "num_experts": 10},
    ),
}  # fmt: skip


def write_moe(folder, name, **changes):
    family, settings, published = MOE_FAMILIES[name]
    write_checkpoint(folder, family, **settings | changes)
    later = ["rope_parameters", "rope_interleave", "num_mtp_layers", "qkv_bias", "layer_types", "qk_head_dim"]
    later += (
        ["mlp_layer_types"]
        + ["head_dim"] * ("kv_lora_rank" in settings)
        + ["num_local_experts"] * ("num_experts" in published)
    )
    edit_config(folder, drop=later, **published)
    if published.get("num_nextn_predict_layers"):
        _add_drafting_layer(Path(folder) / "model.safetensors", (settings | changes)["num_hidden_layers"])
    return str(folder)


def write_skewed(folder):
    """A DeepSeek-V3 whose tokens favour the first of its 12 experts, which start out on one rank."""
    file = Path(write_moe(folder, "deepseek-v3")) / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
    weights |= {name: 0.6 / torch.arange(1, 13) for name in weights if name.endswith("correction_bias")}
    save_file(weights, file, {"format": "pt"})
    return str(folder)


def write_in_whole_blocks(folder):
    """A DeepSeek-V3 that two ranks can divide between blocks of 128. Its latent ends in part of one."""
    attention = {"q_lora_rank": 128, "kv_lora_rank": 128, "qk_nope_head_dim": 32, "qk_rope_head_dim": 32,
                 "head_dim": 32, "v_head_dim": 64}  # fmt: skip
    experts = {"n_routed_experts": 4, "n_shared_experts": 1, "n_group": 1, "topk_group": 1,
               "num_experts_per_tok": 2, "moe_intermediate_size": 256}  # fmt: skip
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
    return write_moe(folder, "deepseek-v3", **attention, **experts, **shape)


def _add_drafting_layer(file, layer):
    weights, last = load_file(shutil.move(file, file.with_suffix(".old"))), f"layers.{layer - 1}."
    extra = {name.replace(last, f"layers.{layer}."): t.clone() for name, t in weights.items() if last in name}
    for name in ("enorm", "hnorm", "shared_head.norm"):
        extra[f"model.layers.{layer}.{name}.weight"] = weights["model.norm.weight"].clone()
    save_file(weights | extra, file, {"format": "pt"})
    file.with_suffix(".old").unlink()
