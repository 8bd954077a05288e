"""The pooling mode that sentence-transformers would use for a checkpoint's embeddings."""

import msgspec

from baton_runtime.checkpoint.files import MODULES, POOLING_CONFIG, Checkpoint
from baton_runtime.options import ConfigurationError, UnsupportedModel

# These leave the direction of a vector as it is.
PLAIN_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout")
# In sentence_bert_config.json, these hold arguments for the model, its config or its tokenizer.
ARGUMENTS = (
    "config_args",
    "config_kwargs",
    "model_args",
    "model_kwargs",
    "processing_kwargs",
    "processor_kwargs",
    "tokenizer_args",
)
HARMLESS = {
    "attn_implementation",
    "dtype",
    "model_max_length",
    "padding_side",
    "torch_dtype",
    "trust_remote_code",
}


class _PoolingModule(msgspec.Struct):
    type: str
    path: str = ""


def read_pooling(checkpoint: Checkpoint) -> str:
    """The mode, and after a + each other thing that changes the vector. Baton has only plain "lasttoken"."""
    try:
        modules = msgspec.json.decode(checkpoint.read_text(MODULES) or "[]", type=list[_PoolingModule])
    except msgspec.DecodeError as error:
        raise ConfigurationError(f"{MODULES} of model {checkpoint.name!r} is not valid: {error}") from None
    steps, mode = [], _mode(checkpoint, POOLING_CONFIG, "lasttoken")
    for module in modules:
        package, _, kind = module.type.rpartition(".")
        if not package.startswith("sentence_transformers."):  # the checkpoint's own code
            steps.append(module.type)
        elif kind not in PLAIN_MODULES:
            steps.append(kind.lower())
        elif kind == "Pooling":
            mode = _mode(checkpoint, f"{module.path}/config.json", "unknown")
    pooling = "+".join([mode, *steps, *(_settings(checkpoint) if modules else ())])
    names = checkpoint.config.get("architectures") or ()
    if pooling != "lasttoken" and names and all(str(name).endswith("Model") for name in names):
        raise UnsupportedModel(
            f"unsupported model: {checkpoint.name!r} is only for embeddings, and they need the pooling "
            f"{pooling!r}. Baton has only 'lasttoken'"
        )
    return pooling


def _mode(checkpoint: Checkpoint, file: str, absent: str) -> str:
    """The library's releases spell it in two ways."""
    if not (config := checkpoint.read_json(file)):
        return absent
    flagged = [key.removeprefix("pooling_mode_") for key, on in config.items() if "mode_" in key and on]
    modes = config.get("pooling_mode") or flagged or "mean"
    return "+".join(map(str, modes)) if isinstance(modes, list) else str(modes)


def _settings(checkpoint: Checkpoint) -> list[str]:
    """Those that the library applies to every input."""
    first = checkpoint.read_json("sentence_bert_config.json")
    whole = checkpoint.read_json("config_sentence_transformers.json")
    prompts, default = whole.get("prompts"), str(whole.get("default_prompt_name"))
    modalities = first.get("modality_config")
    found: dict[str, object] = {
        **{key: first[key].keys() - HARMLESS for key in ARGUMENTS if isinstance(first.get(key), dict)},
        "do_lower_case": first.get("do_lower_case"),
        "chat_template": isinstance(modalities, dict) and "message" in modalities,
        "default_prompt_name": isinstance(prompts, dict) and prompts.get(default),
        "truncate_dim": whole.get("truncate_dim"),
    }
    return [key for key, value in found.items() if value]
