"""Which checkpoints Baton can run, and how their config.json is read."""

from collections.abc import Callable

import msgspec
import torch

from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.rope import SCALINGS, rotation_table
from baton_runtime.models import deepseek, gemma, glm, granite, llama, llama4, phi, qwen, vision
from baton_runtime.models.quantization import read_quantization
from baton_runtime.options import ConfigurationError

# Each gives what its architecture's code implies, and its config.json does not say or names otherwise.
FAMILIES: dict[str, Callable[[Config], Config]] = {
    "DeepseekV2ForCausalLM": deepseek.deepseek_v2,
    "DeepseekV3ForCausalLM": deepseek.deepseek_v3,
    "Gemma2ForCausalLM": gemma.gemma2,
    "GlmForCausalLM": glm.glm,
    "Glm4ForCausalLM": glm.glm4,
    "Glm4MoeForCausalLM": glm.glm4_moe,
    "GraniteForCausalLM": granite.granite,
    "GraniteMoeForCausalLM": granite.granite_moe,
    "LlamaForCausalLM": llama.llama,
    "Llama4ForCausalLM": llama4.llama4,
    "Llama4ForConditionalGeneration": llama4.llama4_with_vision,
    "MinistralForCausalLM": llama.mistral,
    "MistralForCausalLM": llama.mistral,
    "MixtralForCausalLM": llama.mixtral,
    "Phi3ForCausalLM": phi.phi3,
    "Qwen2ForCausalLM": qwen.qwen2,
    "Qwen2MoeForCausalLM": qwen.qwen2_moe,
    "Qwen3ForCausalLM": qwen.qwen3,
    "Qwen3MoeForCausalLM": qwen.qwen3_moe,
}
# These read config.json as it is, since its `text_config` repeats keys of the top with other meanings.
VISION: dict[str, Callable[[Config], Config]] = {
    "Idefics3ForConditionalGeneration": vision.idefics3,
    "Qwen2VLForConditionalGeneration": vision.qwen2_vl,
    "Qwen2_5_VLForConditionalGeneration": vision.qwen2_5_vl,
    "SmolVLMForConditionalGeneration": vision.idefics3,
}
# The same decoders without a head, which is how embedding models are saved.
HEADLESS = {name.replace("ForCausalLM", "Model"): family for name, family in FAMILIES.items()}
# Null turns these off, while leaving one out means its family's default.
SWITCHES = (
    "sliding_window",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "final_logit_softcapping",
)


def read_config(raw: Config, context_length: int | None) -> ModelConfig:
    """Refuses by name whatever would otherwise give wrong text."""
    config = _stated(raw) | (_stated(text) if isinstance(text := raw.get("text_config"), dict) else {})
    architectures = raw.get("architectures") or [raw.get("model_type")]
    known = FAMILIES | VISION | HEADLESS
    if not (name := next((name for name in architectures if name in known), None)):
        raise ConfigurationError(
            f"unsupported model: architecture {architectures[0]!r}. Baton runs {', '.join(FAMILIES | VISION)}"
        )
    stated = config.get("quantization_config")
    config["quantization"] = read_quantization(stated) if stated else None
    if config.get("use_sliding_window") and config.get("sliding_window"):
        raise ConfigurationError("unsupported model: sliding-window attention (use_sliding_window)")
    try:
        config |= known[name](_stated(raw) if name in VISION else config)
        activation = config.get("hidden_act", "silu")
        if activation != "silu" and (activation != "gelu_pytorch_tanh" or "mixture" in config):
            raise ConfigurationError(f"unsupported model: activation {activation!r}")
        rope, longest = _rope(config)
        if context_length and context_length > longest:
            raise ConfigurationError(f"--context-length {context_length} is more than the model's {longest}")
        width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
        defaults = {
            "num_key_value_heads": config["num_attention_heads"],
            "head_dim": width,
            "rotary_dim": width,
            "needs_head": name in FAMILIES | VISION,
            "dtype": config.get("torch_dtype"),
        }
        derived = {"rope_parameters": rope, "context_length": context_length or longest}
        model = msgspec.convert(defaults | config | derived, ModelConfig)
        rotation_table(rope, model.rotary_dim, 1, torch.device("cpu"))  # finds missing RoPE parameters now
        rotation_table(rope | {"long": True}, model.rotary_dim, 1, torch.device("cpu"))
    except KeyError as error:
        raise ConfigurationError(f"the model's config.json lacks {error}") from None
    except (msgspec.ValidationError, TypeError, ZeroDivisionError) as error:
        raise ConfigurationError(f"the model's config.json is not valid: {error}") from None
    return model


def _stated(raw: Config) -> Config:
    off = {key: 0 for key in SWITCHES if key in raw}
    return off | {key: value for key, value in raw.items() if value is not None}


def _rope(config: Config) -> tuple[Config, int]:
    """The RoPE parameters, from transformers 4's keys or 5's, and the longest context that they allow."""
    longest = config["max_position_embeddings"]
    rope = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "original_max_position_embeddings": config.get("original_max_position_embeddings", longest),
        **config.get("rope_parameters", {}),
        **(scaling := config.get("rope_scaling", {})),
    }
    kind = rope["rope_type"] = (
        scaling.get("rope_type") or rope.get("type") or rope.get("rope_type", "default")
    )
    if kind not in SCALINGS:
        raise ConfigurationError(f"unsupported model: RoPE type {kind!r}. Baton has {', '.join(SCALINGS)}")
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1
    if partial and "rotary_dim" not in config:  # only a family that has it says what it means
        raise ConfigurationError("unsupported model: partial_rotary_factor")
    if kind == "longrope":
        key = "original_max_position_embeddings"
        rope[key] = config.get(key, rope[key])  # Phi-3 has it outside, and that one counts
        rope["factor"] = rope.get("factor") or longest / rope[key]
    if kind == "yarn":  # Qwen's model cards turn YaRN on without raising max_position_embeddings
        rope["factor"] = rope.get("factor") or longest / rope["original_max_position_embeddings"]
        longest = max(longest, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return rope, longest
