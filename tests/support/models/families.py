"""Seeded checkpoints of the families with windows, caps or joined matrices, as they are published."""

import json
from copy import deepcopy
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models.checkpoints import SHAPE, edit_config, reference, seed_weights, write_checkpoint

SWITCH = 64  # Phi-3's original context
LONGROPE = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.4, 1.7, 2.0],
    "long_factor": [1.1, 1.5, 3.0, 7.0, 20.0, 40.0],
}
# Queries grow from position 16 on.
MISTRAL_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}  # fmt: skip
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
          "sliding_window": 20, "global_head_dim": 32, "num_global_key_value_heads": 1,
          "attention_k_eq_v": True, "final_logit_softcapping": 5.0, "tie_word_embeddings": False,
          "hidden_size_per_layer_input": 0}  # fmt: skip
LLAMA4 = {"num_hidden_layers": 4, "intermediate_size_mlp": 128, "num_local_experts": 4,
          "attention_chunk_size": 20, "floor_scale": 16, "attn_scale": 0.5}  # fmt: skip
FAMILIES = {
    "gemma2": ("Gemma2", {"num_hidden_layers": 3, "sliding_window": 20, "query_pre_attn_scalar": 24,
                          "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3Text", {"num_hidden_layers": 3, "sliding_window": 20, "query_pre_attn_scalar": 24,
                              "sliding_window_pattern": 2,
                              "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma4": ("Gemma4Text", GEMMA4),
    "gemma4-unified": ("Gemma4UnifiedText", GEMMA4 | {"attention_k_eq_v": False}),
    # The fallback runs these two.
    "gemma4-moe": ("Gemma4Text", GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2,
                                           "moe_intermediate_size": 32}),
    "gemma4-e2b": ("Gemma4Text", GEMMA4 | {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2,
                                           "vocab_size_per_layer_input": 512, "use_double_wide_mlp": True}),
    "glm": ("Glm", {}),
    "glm4": ("Glm4", {}),
    "granite": ("Granite", {"attention_multiplier": 0.2, "embedding_multiplier": 3.0,
                            "residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "phi3": ("Phi3", {"sliding_window": 20}),
    "phi3-longrope": ("Phi3", {"tie_word_embeddings": True}),
    "mistral": ("Mistral", {"sliding_window": 20}),
    "ministral": ("Ministral", {"sliding_window": 20,
                                "layer_types": ["full_attention", "sliding_attention"]}),
    "ministral3": ("Ministral3", {"rope_parameters": MISTRAL_YARN}),
    "mixtral": ("Mixtral", {"sliding_window": 20, "num_local_experts": 4}),
    "llama4-scout": ("Llama4Text", LLAMA4),
    "llama4-mixed": ("Llama4Text", LLAMA4 | {"interleave_moe_layer_step": 2, "use_qk_norm": False,
                                            "num_experts_per_tok": 2, "no_rope_layers": [0, 1, 1, 0]}),
}  # fmt: skip


def write_family(folder, name, **more):
    family, changes = FAMILIES[name]
    model = write_checkpoint(folder, family, pad_token_id=0, **deepcopy(changes) | more)
    if name in ("gemma2", "gemma3"):  # or its scaled and tied embeddings would make it repeat a token
        weights = load_file(file := Path(model, "model.safetensors"))
        weights["model.norm.weight"] = weights["model.norm.weight"] - 2
        save_file({key: tensor.clone() for key, tensor in weights.items()}, file, {"format": "pt"})
    if name == "phi3-longrope":
        edit_config(
            model,
            drop=["rope_parameters"],
            rope_scaling=LONGROPE,
            partial_rotary_factor=0.75,
            original_max_position_embeddings=SWITCH,
        )
    return model


@torch.inference_mode()
def uncached(model, prompt, count):
    """Greedy tokens, each from a pass over the whole sequence. `model` is a folder, or is loaded."""
    tokens, loaded = list(prompt), reference(model) if isinstance(model, str) else model
    for _ in range(count):
        tokens.append(int(loaded(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def beside_an_encoder(text_model, folder, architecture, tensor, drop=(), **changes):
    """The text model inside a checkpoint that has a vision encoder too, of which `tensor` is one."""
    weights = {f"language_model.{n}": t for n, t in load_file(Path(text_model, "model.safetensors")).items()}
    weights[tensor] = weights["language_model.model.norm.weight"].clone()
    save_file(weights, folder / "model.safetensors")
    text = json.loads(Path(text_model, "config.json").read_text())
    text = {key: value for key, value in text.items() if key not in ("architectures", *drop)} | changes
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture], "text_config": text}))
    return str(folder)


def wrap_as_meta_does(text_model, folder):
    wrapper = "Llama4ForConditionalGeneration", "vision_model.class_embedding"
    return beside_an_encoder(text_model, folder, *wrapper, ("layer_types", "moe_layers"), no_rope_layers=[])


def write_whole_gemma4(folder, name):
    """With a vision encoder. Google's config.json states the wider heads once, and not for each layer."""
    torch.manual_seed(0)
    text = SHAPE | deepcopy(FAMILIES[name][1]) | {"use_bidirectional_attention": "vision"}
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "position_embedding_size": 8,
    }
    config = transformers.Gemma4Config(
        text_config=dict(text), vision_config=vision, tie_word_embeddings=False
    )
    seed_weights(transformers.Gemma4ForConditionalGeneration(config)).save_pretrained(folder)
    edit_config(folder, text_config=text | {"model_type": "gemma4_text"})
    return str(folder)
