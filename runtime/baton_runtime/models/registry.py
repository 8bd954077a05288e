"""Which checkpoints Baton can run, and how their config.json is read."""

from collections.abc import Callable
from typing import NamedTuple, TypedDict

import msgspec
import torch

from baton_runtime.kernels.moe.reference import Size
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.layers.rope import rotation_table
from baton_runtime.loader.quantization import read_quantization
from baton_runtime.models import deepseek, gemma, glm, granite, llama, llama4, phi, qwen, vision
from baton_runtime.models.rope_config import read_rope
from baton_runtime.options import ConfigurationError, UnsupportedModel


class Family(NamedTuple):
    model_type: str
    # Gives the fields of `ModelConfig` that are not `COMMON`, and the keys whose defaults are its own.
    read: Callable[[Config], Config]


class _Sizes(TypedDict, total=False):
    """The types that the readers rely on, so that a wrong one is reported under its own key."""

    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size
    layer_types: list[str]
    rope_parameters: Config
    rope_scaling: Config


FAMILIES = {
    "DeepseekV2ForCausalLM": Family("deepseek_v2", deepseek.deepseek_v2),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek.deepseek_v3),
    "Gemma2ForCausalLM": Family("gemma2", gemma.gemma2),
    "GlmForCausalLM": Family("glm", glm.glm),
    "Glm4ForCausalLM": Family("glm4", glm.glm4),
    "Glm4MoeForCausalLM": Family("glm4_moe", glm.glm4_moe),
    "GraniteForCausalLM": Family("granite", granite.granite),
    "GraniteMoeForCausalLM": Family("granitemoe", granite.granite_moe),
    "LlamaForCausalLM": Family("llama", llama.llama),
    "Llama4ForCausalLM": Family("llama4_text", llama4.llama4),
    "Llama4ForConditionalGeneration": Family("llama4", llama4.llama4),
    "MinistralForCausalLM": Family("ministral", llama.mistral),
    "MistralForCausalLM": Family("mistral", llama.mistral),
    "MixtralForCausalLM": Family("mixtral", llama.mixtral),
    "Phi3ForCausalLM": Family("phi3", phi.phi3),
    "Qwen2ForCausalLM": Family("qwen2", qwen.qwen2),
    "Qwen2MoeForCausalLM": Family("qwen2_moe", qwen.qwen2_moe),
    "Qwen3ForCausalLM": Family("qwen3", qwen.qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen.qwen3_moe),
    "Idefics3ForConditionalGeneration": Family("idefics3", vision.idefics3),
    "Qwen2VLForConditionalGeneration": Family("qwen2_vl", vision.qwen2_vl),
    "Qwen2_5_VLForConditionalGeneration": Family("qwen2_5_vl", vision.qwen2_5_vl),
    "SmolVLMForConditionalGeneration": Family("smolvlm", vision.idefics3),
}
# The same decoders without a head, which is how embedding models are saved.
HEADLESS = {f"{name.partition('For')[0]}Model": family for name, family in FAMILIES.items()} | {
    "Llama4TextModel": FAMILIES["Llama4ForCausalLM"]
}
MODEL_TYPES = {family.model_type: family for family in FAMILIES.values()} | {
    "kimi_k2": FAMILIES["DeepseekV3ForCausalLM"]
}
# These keep the decoder's keys in a `text_config`. Their readers find the rest of config.json under `outer`.
NESTED = ("idefics3", "llama4", "qwen2_vl", "qwen2_5_vl", "smolvlm")
# The only keys that become fields without their family's word. Others may mean nothing to transformers.
COMMON = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "hidden_act",
    "rms_norm_eps",
    "tie_word_embeddings",
)
# Leaving one of these out means its family's default. Null turns it off, or derives it from the sizes.
NULLS: Config = {
    "attention_chunk_size": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "head_dim": 0,
    "is_causal": False,
    "n_shared_experts": 0,
    "norm_topk_prob": False,
    "num_key_value_heads": 0,
    "q_lora_rank": 0,
    "rope_interleave": False,
    "sliding_window": 0,
}
# transformers reads these in every family, or in some. Baton has nothing for them.
UNSUPPORTED = ("configuration_files", "per_layer_config", "use_bidirectional_attention")
# Other names for the same functions.
ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}


def read_config(raw: Config, context_length: int | None) -> ModelConfig:
    """It means what it means to transformers, or is refused by the name of the key."""
    try:
        family, needs_head = _choose_family(raw)
        config = outer = _stated(raw)
        if not needs_head and any(key.startswith("AutoModel") for key in outer.get("auto_map", ())):
            raise UnsupportedModel(
                "unsupported model: an embedding checkpoint with code of its own (auto_map), "
                f"which may attend otherwise than transformers' {family.model_type}"
            )
        if family.model_type in NESTED:
            config = _stated(outer.get("text_config", raw)) | {"outer": outer}
        for level in (outer, config):
            _refuse_unsupported(level)
        stated = outer.get("quantization_config") or config.get("quantization_config")
        quantization = read_quantization(stated) if stated else None
        msgspec.convert(config, _Sizes)
        own = family.read(config)
        fields = _completed({key: config[key] for key in COMMON if key in config} | own)
        rope, longest = read_rope(config, own)
        if context_length and context_length > longest:
            raise ConfigurationError(f"--context-length {context_length} is more than the model's {longest}")
        fields |= {
            "rope_parameters": rope,
            "context_length": context_length or longest,
            "needs_head": needs_head,
            "quantization": quantization,
            "dtype": _dtype_of(outer) or _dtype_of(config),
        }
        model = msgspec.convert(fields, ModelConfig)
        rotation_table(rope, model.rotary_dim, 1, torch.device("cpu"))  # finds missing RoPE parameters now
        rotation_table(rope | {"long": True}, model.rotary_dim, 1, torch.device("cpu"))
    except KeyError as error:
        raise ConfigurationError(f"the model's config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigurationError(f"the model's config.json is not valid: {error}") from None
    return model


def _choose_family(raw: Config) -> tuple[Family, bool]:
    """`model_type` chooses the code, as in transformers. `architectures` says whether there is a head."""
    known, kind = FAMILIES | HEADLESS, raw.get("model_type") or ""
    stated = raw.get("architectures") or [name for name in FAMILIES if known[name] == MODEL_TYPES.get(kind)]
    # FSDP renames the class that it wraps, and the first Llama checkpoints have "LLaMA".
    spelt = [each.removeprefix("FSDP").replace("LLaMA", "Llama") for each in stated]
    if not (name := next((name for name in spelt if name in known), None)):
        raise UnsupportedModel(
            f"unsupported model: architecture {(stated or [kind])[0]!r}. Baton runs {', '.join(FAMILIES)}"
        )
    if kind and kind not in MODEL_TYPES:
        raise UnsupportedModel(
            f"unsupported model: model_type {kind!r}. That of {name} is {known[name].model_type!r}"
        )
    return MODEL_TYPES.get(kind, known[name]), name in FAMILIES and not raw.get("sentence_transformers")


def _stated(raw: Config) -> Config:
    off = {key: value for key, value in NULLS.items() if key in raw}
    return off | {key: value for key, value in raw.items() if value is not None}


def _refuse_unsupported(config: Config) -> None:
    if not config.get("is_causal", True):
        raise UnsupportedModel("unsupported model: bidirectional attention (is_causal is not true)")
    if key := next(filter(config.get, UNSUPPORTED), None):
        raise UnsupportedModel(f"unsupported model: {key}")


def _dtype_of(config: Config) -> object:
    return config.get("dtype", config.get("torch_dtype"))


def _completed(fields: Config) -> Config:
    stated, heads = fields.get("hidden_act", "silu"), fields["num_attention_heads"]
    activation = ACTIVATIONS.get(stated, stated)
    if activation != "silu" and (activation != "gelu_pytorch_tanh" or "moe" in fields):
        raise UnsupportedModel(f"unsupported model: activation {stated!r}")
    width = llama.head_dim_of(fields)
    return fields | {
        "hidden_act": activation,
        "num_key_value_heads": fields.get("num_key_value_heads") or heads,
        "head_dim": width,
        "rotary_dim": fields.get("rotary_dim", width),
    }
