"""Seeded checkpoints of families that only transformers has code for."""

from copy import deepcopy

import torch
import transformers

from tests.support.models.checkpoints import SHAPE, auto_class, seed_weights, write_word_tokenizer

WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
MLA = {"num_key_value_heads": 4, "q_lora_rank": 40, "kv_lora_rank": 48, "qk_nope_head_dim": 16,
       "qk_rope_head_dim": 8, "head_dim": 8, "v_head_dim": 20}  # fmt: skip
# By model_type. Each differs from Llama in a way of its own.
FALLBACK_FAMILIES = {
    "apertus": {},
    "arcee": {},
    "cohere2": WINDOWS | {"logit_scale": 0.5},
    "ernie4_5_moe": EXPERTS | {"moe_num_experts": 4, "moe_k": 2},
    "exaone4": WINDOWS,
    "gemma": {"tie_word_embeddings": False},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neox": {},
    "granite_swa": WINDOWS,
    "hunyuan_v1_dense": {},
    "minicpm3": MLA,
    "olmo2": {},
    "olmo3": WINDOWS,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},
    "seed_oss": {"attention_out_bias": True},
    "smollm3": {"no_rope_layer_interval": 2},
    "stablelm": {},
    "starcoder2": {"sliding_window": 20},
}


def write_fallback(folder, kind, **changes):
    torch.manual_seed(0)
    settings = SHAPE | {"pad_token_id": 0} | deepcopy(FALLBACK_FAMILIES.get(kind, {})) | changes
    config = transformers.AutoConfig.for_model(kind, **settings)
    seed_weights(auto_class(config).from_config(config)).save_pretrained(folder)
    write_word_tokenizer(folder)
    return str(folder)
