"""Tensor names: the mapping from the spellings that transformers accepts to Baton's own."""

import re
from collections.abc import Iterable

from baton_runtime.layers.config import ModelConfig
from baton_runtime.options import UnsupportedModel

LM_HEAD, EMBEDDINGS = "lm_head.weight", "model.embed_tokens.weight"
# A model that was saved without its LM head, as embedding models are, has no "model." prefix.
# Nemotron-H has other names for that prefix, its embeddings and its final norm.
RENAMES = {
    r"^language_model\.(?=model\.|lm_head\.)": "",
    r"^((model|backbone)\.)?embeddings?\.": "embed_tokens.",
    r"^((model|backbone)\.)?norm_f\.": "norm.",
    r"^((model\.)?language_model\.|backbone\.)?(?=(embed_tokens|layers|norm)\.)": "model.",
}
VISION_RENAMES = {
    r"^(model\.)?(language|text)_model\.": "model.",
    r"^model\.visual\.": "visual.",
    r"^(?=(vision_model|connector)\.)": "model.",
    r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_model.",
    r"^(model\.)?multi_modal_projector\.": "model.connector.",
    r"\.mm_input_projection_weight$": ".mm_input_projection.weight",
}
# Mixtral, Granite, Kimi Linear and MiniMax have other names in their files than in transformers' memory.
EXPERT_RENAMES = {
    r"\.mlp\.": ".block_sparse_moe.",
    r"\.router\.layer\.": ".router.",
    r"_moe\.input_linear\.weight": "_moe.experts.gate_up_proj",
    r"_moe\.output_linear\.weight": "_moe.experts.down_proj",
    r"_moe\.e_score_correction_bias": "_moe.gate.e_score_correction_bias",
    r"\.shared_mlp\.": ".block_sparse_moe.shared_mlp.",
}
DECODER = ("model.embed_tokens.", "model.layers.", "model.norm.", "lm_head.")
MTP = "mtp."  # in other families, those layers follow the decoder's
VISION_ENCODER = ("visual.", "model.vision_model.", "model.connector.")
# Buffers that can be derived, which earlier releases of transformers and other trainers saved.
DERIVED = ("inv_freq", "cos_cached", "sin_cached", "position_ids", "_extra_state")
# Fixed scales of activations. Only an FP8 cache uses some: matmuls find better ones as they run.
CALIBRATED = tuple(
    f"{kind}_scale" for kind in ("input", "output", "activation", ".q", ".prob", ".k", ".v", ".kv")
)
UNQUANTIZED = (".weight", ".bias", "correction_bias", ".layer_scalar")
STACKS = (".experts.gate_up_proj", ".experts.up_proj", ".experts.down_proj")
RECURRENT = (".A_log", ".dt_bias", ".D")
AWQ, SCALED = (".qweight", ".qzeros", ".scales"), ("weight_scale", "_scale_inv", "_proj_scale", ".scales")


def own_names(config: ModelConfig, stored: Iterable[str]) -> dict[str, str]:
    """The checkpoint's name for each of Baton's."""
    names = {name: name for name in stored}
    if (prefix := config.text_prefix) and any(name.startswith(prefix) for name in names):
        names = {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
    renames = RENAMES | (VISION_RENAMES if config.vision else {})
    if config.moe and config.moe.names.module == "block_sparse_moe":
        renames |= EXPERT_RENAMES
    for pattern, replacement in renames.items():
        rename = re.compile(pattern).sub
        names = {rename(replacement, name): theirs for name, theirs in names.items()}
    if (
        config.tie_word_embeddings and EMBEDDINGS not in names and LM_HEAD in names
    ):  # either may stand for both
        names[EMBEDDINGS] = names.pop(LM_HEAD)
    return names


def is_outside_model(config: ModelConfig, name: str) -> bool:
    """Whether it belongs to none of the model's modules, as a trainer's value head does."""
    others = (VISION_ENCODER if config.vision else ()) + ((MTP,) if config.mtp_layers else ())
    return not name.startswith(DECODER + others)


def must_be_used(config: ModelConfig, name: str) -> bool:
    """Without such a tensor, the model would not be the one that was saved."""
    drafting = range(config.num_hidden_layers, config.num_hidden_layers + config.num_nextn_predict_layers)
    return not (
        is_outside_model(config, name)
        or name.endswith((*DERIVED, *CALIBRATED, LM_HEAD))
        or name.startswith((MTP, *(f"{config.mtp_names.layer.format(layer)}." for layer in drafting)))
    )


def check_names(config: ModelConfig, stored: Iterable[str]) -> None:
    """Refuses the parts of a quantized layout that Baton does not read. It needs only their names."""
    if config.fallback:  # transformers has names of its own
        return
    quantization, kinds = config.quantization, [*UNQUANTIZED, *STACKS, *RECURRENT]
    if quantization and not quantization.at_start:
        kinds += AWQ if quantization.method == "awq" else SCALED
    moe, block = config.moe, quantization and quantization.block
    for name, theirs in sorted(own_names(config, stored).items()):
        if not name.endswith(tuple(kinds)) and must_be_used(config, name):
            raise unused_tensor_error(theirs)
        if moe and block and ".experts.gate_up_proj_" in name and name.endswith(SCALED):
            # ModelOpt 0.49 rounds such blocks with the scales of others. Qwen's are named `_scale_inv`.
            if moe.names.inputs_first and not name.endswith("_scale_inv"):
                raise UnsupportedModel(
                    f"unsupported model: transposed stacks of experts that are scaled in blocks ({theirs})"
                )
            if moe.intermediate_size % block[0]:
                raise UnsupportedModel(
                    f"unsupported model: a block of {block[0]} in {theirs} spans an expert's gate and value"
                )


def unused_tensor_error(name: str) -> UnsupportedModel:
    return UnsupportedModel(f"unsupported model: its architecture has no place for tensor {name}")
