"""The model registry: the families that Baton runs, and the reader of a checkpoint's config.json."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from baton_runtime.kernels.sizes import NonNegative, Size
from baton_runtime.layers.config import Config, ModelConfig
from baton_runtime.loader.quantization import read_quantization
from baton_runtime.models import (
    deepseek,
    gemma,
    gemma4,
    glm,
    granite,
    idefics,
    kimi,
    llama,
    llama4,
    minimax,
    mistral,
    nemotron,
    phi,
    qwen,
    qwen_hybrid,
    qwen_vl,
)
from baton_runtime.models.parts import check_types
from baton_runtime.options import ConfigurationError, UnsupportedModel


class ModelFamily(NamedTuple):
    model_type: str
    read: Callable[[Config], ModelConfig]
    is_hybrid: bool = False  # it has layer types of its own, and checks them
    own_keys: tuple[str, ...] = ()  # those of `UNSUPPORTED` that it reads
    covers: Callable[[Config], bool] = lambda decoder: True  # or else the fallback runs that model


GEMMA4 = ModelFamily("gemma4_text", gemma4.gemma4, own_keys=gemma4.OWN_KEYS, covers=gemma4.is_dense)
GEMMA4_UNIFIED = ModelFamily(
    "gemma4_unified_text", gemma4.gemma4_unified, own_keys=gemma4.OWN_KEYS, covers=gemma4.has_own_kv
)
FAMILIES = {
    "DeepseekV2ForCausalLM": ModelFamily("deepseek_v2", deepseek.deepseek_v2),
    "DeepseekV3ForCausalLM": ModelFamily("deepseek_v3", deepseek.deepseek_v3),
    "Gemma2ForCausalLM": ModelFamily("gemma2", gemma.gemma2),
    "Gemma3ForCausalLM": ModelFamily("gemma3_text", gemma.gemma3_text),
    "Gemma3ForConditionalGeneration": ModelFamily("gemma3", gemma.gemma3),
    "Gemma4ForCausalLM": GEMMA4,
    "Gemma4ForConditionalGeneration": GEMMA4._replace(model_type="gemma4"),
    "Gemma4UnifiedForCausalLM": GEMMA4_UNIFIED,
    "Gemma4UnifiedForConditionalGeneration": GEMMA4_UNIFIED._replace(model_type="gemma4_unified"),
    "GlmForCausalLM": ModelFamily("glm", glm.glm),
    "Glm4ForCausalLM": ModelFamily("glm4", glm.glm4),
    "Glm4MoeForCausalLM": ModelFamily("glm4_moe", glm.glm4_moe),
    "Glm4MoeLiteForCausalLM": ModelFamily("glm4_moe_lite", glm.glm4_moe_lite),
    "GraniteForCausalLM": ModelFamily("granite", granite.granite),
    "GraniteMoeForCausalLM": ModelFamily("granitemoe", granite.granite_moe),
    "GraniteMoeHybridForCausalLM": ModelFamily("granitemoehybrid", granite.granite_hybrid, True),
    "KimiK25ForConditionalGeneration": ModelFamily("kimi_k25", kimi.kimi_k25),
    "Kimi_K25ForConditionalGeneration": ModelFamily("kimi_k25", kimi.kimi_k25),  # as transformers saves it
    "KimiLinearForCausalLM": ModelFamily("kimi_linear", kimi.kimi_linear, True),
    "LlamaForCausalLM": ModelFamily("llama", llama.llama),
    "Llama4ForCausalLM": ModelFamily("llama4_text", llama4.llama4),
    "Llama4ForConditionalGeneration": ModelFamily("llama4", llama4.llama4),
    "MiniMaxM2ForCausalLM": ModelFamily("minimax_m2", minimax.minimax_m2),
    "Ministral3ForCausalLM": ModelFamily("ministral3", mistral.ministral3),
    "MinistralForCausalLM": ModelFamily("ministral", llama.mistral),
    "MistralForCausalLM": ModelFamily("mistral", llama.mistral),
    "Mistral3ForConditionalGeneration": ModelFamily("mistral3", mistral.mistral3),
    "Mistral4ForCausalLM": ModelFamily("mistral4", mistral.mistral4),
    "MixtralForCausalLM": ModelFamily("mixtral", llama.mixtral),
    "NemotronHForCausalLM": ModelFamily("nemotron_h", nemotron.nemotron_h, True),
    "Phi3ForCausalLM": ModelFamily("phi3", phi.phi3),
    "Qwen2ForCausalLM": ModelFamily("qwen2", qwen.qwen2),
    "Qwen2MoeForCausalLM": ModelFamily("qwen2_moe", qwen.qwen2_moe),
    "Qwen3ForCausalLM": ModelFamily("qwen3", qwen.qwen3),
    "Qwen3MoeForCausalLM": ModelFamily("qwen3_moe", qwen.qwen3_moe),
    "Qwen3NextForCausalLM": ModelFamily("qwen3_next", qwen_hybrid.qwen3_next, True),
    "Qwen3_5ForCausalLM": ModelFamily("qwen3_5_text", qwen_hybrid.qwen3_5, True),
    "Qwen3_5ForConditionalGeneration": ModelFamily("qwen3_5", qwen_vl.qwen3_5, True),
    "Qwen3_5MoeForCausalLM": ModelFamily("qwen3_5_moe_text", qwen_hybrid.qwen3_5_moe, True),
    "Qwen3_5MoeForConditionalGeneration": ModelFamily("qwen3_5_moe", qwen_vl.qwen3_5_moe, True),
    "Idefics3ForConditionalGeneration": ModelFamily("idefics3", idefics.idefics3),
    "Qwen2VLForConditionalGeneration": ModelFamily("qwen2_vl", qwen_vl.qwen2_vl),
    "Qwen2_5_VLForConditionalGeneration": ModelFamily("qwen2_5_vl", qwen_vl.qwen2_5_vl),
    "Qwen3VLForConditionalGeneration": ModelFamily("qwen3_vl", qwen_vl.qwen3_vl),
    "Qwen3VLMoeForConditionalGeneration": ModelFamily("qwen3_vl_moe", qwen_vl.qwen3_vl_moe),
    "SmolVLMForConditionalGeneration": ModelFamily("smolvlm", idefics.idefics3),
}
# The same decoders without an LM head, which is how embedding models are saved.
HEADLESS = {f"{name.partition('For')[0]}Model": family for name, family in FAMILIES.items()} | {
    "Gemma3TextModel": FAMILIES["Gemma3ForCausalLM"],
    "Llama4TextModel": FAMILIES["Llama4ForCausalLM"],
    "Qwen3_5TextModel": FAMILIES["Qwen3_5ForCausalLM"],
    "Qwen3_5MoeTextModel": FAMILIES["Qwen3_5MoeForCausalLM"],
}
MODEL_TYPES = {family.model_type: family for family in FAMILIES.values()} | {
    "kimi_k2": FAMILIES["DeepseekV3ForCausalLM"]
}
# These keep the decoder's keys in a `text_config`. Their readers find the rest of config.json under `outer`.
NESTED = (
    "gemma3",
    "gemma4",
    "gemma4_unified",
    "idefics3",
    "kimi_k25",
    "llama4",
    "mistral3",
    "qwen2_vl",
    "qwen2_5_vl",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5",
    "qwen3_5_moe",
    "smolvlm",
)
# The keys that all families read.
COMMON_TYPES = {
    "vocab_size": Size,
    "hidden_size": Size,
    "intermediate_size": Size,
    "num_hidden_layers": Size,
    "num_attention_heads": Size,
    "num_key_value_heads": NonNegative,
    "head_dim": NonNegative,
    "max_position_embeddings": Size,
    "rms_norm_eps": float,
    "layer_types": list[str],
    "rope_parameters": Config,
    "rope_scaling": Config,
}
# Any other entry of `layer_types` is refused, also in a family that does not read that key.
LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
# Leaving one of these out means its family's default. Null turns it off, or derives it from the sizes.
NULLS: Config = {
    "attention_chunk_size": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "head_dim": 0,
    "is_causal": False,
    "mamba_conv_bias": False,
    "n_shared_experts": 0,
    "norm_topk_prob": False,
    "num_key_value_heads": 0,
    "q_lora_rank": 0,
    "rope_interleave": False,
    "sliding_window": 0,
}
# transformers reads these in every family, or in some. Baton has nothing for them.
UNSUPPORTED = ("configuration_files", "per_layer_config", "use_bidirectional_attention")


def read_config(raw: Config, context_length: int | None, model_impl: str = "auto") -> ModelConfig:
    """Every key means what it means to transformers, or is refused by name."""
    try:
        if model_impl == "auto" and (chosen := _choose_family(raw)):
            model = _read_family(raw, *chosen)
        else:
            from baton_runtime.models.fallback.config import read_fallback

            model = read_fallback(raw, context_length)
        dtype = _dtype_of(_stated(raw)) or _dtype_of(_stated(raw.get("text_config") or {}))
    except KeyError as error:
        raise ConfigurationError(f"the model's config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigurationError(f"the model's config.json is not valid: {error}") from None
    if context_length and context_length > model.context_length:
        raise ConfigurationError(
            f"--context-length {context_length} is more than the model's {model.context_length}"
        )
    return structs.replace(model, context_length=context_length or model.context_length, dtype=dtype)


def _read_family(raw: Config, family: ModelFamily, needs_head: bool) -> ModelConfig:
    config = outer = _stated(raw)
    if not needs_head and any(key.startswith("AutoModel") for key in outer.get("auto_map", ())):
        raise UnsupportedModel(
            "unsupported model: an embedding checkpoint with code of its own (auto_map), "
            f"which may attend otherwise than transformers' {family.model_type}"
        )
    if family.model_type in NESTED:
        config = _stated(outer.get("text_config", raw)) | {"outer": outer}
    for level in (outer, config):
        _refuse_unsupported(level, family)
    stated = outer.get("quantization_config") or config.get("quantization_config")
    quantization = read_quantization(stated) if stated else None
    check_types(config, **COMMON_TYPES)
    if not family.is_hybrid:
        check_layer_types(config)
    return structs.replace(family.read(config), needs_head=needs_head, quantization=quantization)


def check_layer_types(config: Config) -> None:
    for kind in config.get("layer_types", ()):
        if kind not in LAYER_TYPES:
            raise UnsupportedModel(
                f"unsupported model: {kind!r} in layer_types. "
                f"In this family, Baton has {', '.join(LAYER_TYPES)}"
            )


def _choose_family(raw: Config) -> tuple[ModelFamily, bool] | None:
    """`model_type` chooses the code, as in transformers. `architectures` says whether there is an LM head.

    None leaves the model to the fallback.
    """
    known, kind = FAMILIES | HEADLESS, raw.get("model_type") or ""
    stated = raw.get("architectures") or [name for name in FAMILIES if known[name] == MODEL_TYPES.get(kind)]
    # FSDP renames the class that it wraps, and the first Llama checkpoints have "LLaMA".
    spelt = [each.removeprefix("FSDP").replace("LLaMA", "Llama") for each in stated]
    name = next((name for name in spelt if name in known), None)
    if not name or (kind and kind not in MODEL_TYPES):
        return None
    family = MODEL_TYPES.get(kind, known[name])
    if not family.covers(raw.get("text_config") or raw):
        return None
    return family, name in FAMILIES and not raw.get("sentence_transformers")


def _stated(raw: Config) -> Config:
    off = {key: value for key, value in NULLS.items() if key in raw}
    return off | {key: value for key, value in raw.items() if value is not None}


def _refuse_unsupported(config: Config, family: ModelFamily) -> None:
    if not config.get("is_causal", True):
        raise UnsupportedModel("unsupported model: bidirectional attention (is_causal is not true)")
    if key := next((key for key in UNSUPPORTED if config.get(key) and key not in family.own_keys), None):
        raise UnsupportedModel(f"unsupported model: {key}")


def _dtype_of(config: Config) -> str | None:
    key = "dtype" if "dtype" in config else "torch_dtype"
    check_types(config, **{key: str})
    return config.get(key)
