"""The program that builds a checkpoint's tokenizer with transformers, without importing torch."""

import gc
import json
import os
import re
import sys
from pathlib import Path
from typing import Any


def build(folder: Path) -> dict[str, Any]:
    """The fields of `tokenizer_cache.BuiltTokenizer`, or an `error`."""
    try:
        tokenizer = _load(folder)
        if not tokenizer.is_fast:
            return {"error": f"{type(tokenizer).__name__} is not one of the tokenizers library"}
        templates = tokenizer.chat_template
        return {
            "tokenizer": tokenizer.backend_tokenizer.to_str(),
            "special_tokens": dict(sorted(tokenizer.special_tokens_map.items())),
            "eos_token_id": tokenizer.eos_token_id,
            "templates": {"default": templates} if isinstance(templates, str) else templates or {},
        }
    except Exception as error:  # damaged files raise anything
        words = " ".join(str(error).replace(f"{folder}/", "").replace(str(folder), "").split())
        return {"error": f"{type(error).__name__}: {words[:300]}"}


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig, TokenizersBackend
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING

    stated = json.loads((folder / "config.json").read_bytes())
    kind = stated.get("model_type")
    config = CONFIG_MAPPING[kind]() if kind in CONFIG_MAPPING else PreTrainedConfig()
    config.update(stated)
    if (file := folder / "tokenizer_config.json").is_file():
        file.write_text(json.dumps(dict(map(_typed, json.loads(file.read_bytes()).items()))))
    whole = folder / "tokenizer.json"
    # A family's class would read a vocabulary of whole words as its own kind, and lose all text.
    if not (whole.is_file() and re.search(rb'"type":\s*"WordLevel"', whole.read_bytes())):
        try:
            return AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=False, mistral_format=False, local_files_only=True
            )
        except ValueError as error:
            if "trust_remote_code" not in str(error):
                raise
            if not whole.is_file():
                raise ValueError("it needs the checkpoint's own code, which Baton never runs") from None
    return TokenizersBackend.from_pretrained(folder, local_files_only=True)


def _typed(setting: tuple[str, Any]) -> tuple[str, Any]:
    """transformers refuses a token in the form of special_tokens_map.json, though its meaning is plain."""
    name, value = setting
    is_token = name.endswith("_token") and isinstance(value, dict)
    return name, value | {"__type": "AddedToken"} if is_token else value


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]  # importing it would triple the cost
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # or tiktoken leaves a copy of the vocabulary behind
    gc.disable()
    Path(sys.argv[2]).write_text(json.dumps(build(Path(sys.argv[1]))))
    os._exit(0)
