"""What a router needs of a checkpoint: its tokenizer, chat template and generation settings."""

import json
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from baton_runtime.checkpoint import POOLING_CONFIG, Checkpoint
from baton_runtime.imaging import read_image_rules
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol import TokenizerFiles


class _Vocabulary(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = msgspec.field(default_factory=list)


def read_tokenizer_files(checkpoint: Checkpoint, options: EngineOptions) -> TokenizerFiles:
    if not (tokenizer := checkpoint.read_text("tokenizer.json")):
        raise ConfigurationError(
            f"model {checkpoint.name!r} has no tokenizer.json; save its tokenizer again with transformers"
        )
    config = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    generation = checkpoint.read_json("generation_config.json")
    stated = checkpoint.read_json("chat_template.json") or config  # the first is a processor's
    template = checkpoint.read_text("chat_template.jinja") or stated.get("chat_template")
    if isinstance(template, list):
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    eos: set[int] = set()
    for source in (generation, checkpoint.config):
        ids = source.get("eos_token_id")
        eos.update([] if ids is None else ids if isinstance(ids, list) else [ids])
    # A chat fine-tune may name its end of turn only here, and keep the base model's id in its config.
    word = config.get("eos_token")
    eos.update(_added_ids(checkpoint, tokenizer, word.get("content") if isinstance(word, dict) else word))
    return TokenizerFiles(
        tokenizer,
        json.dumps(config),
        json.dumps(generation),
        _template_text(options.chat_template) if options.chat_template else template,
        (*sorted(eos),),
        str(checkpoint.config.get("model_type", "")),
        options.tool_call_parser,
        options.reasoning_parser,
        _pooling(checkpoint),
        images=read_image_rules(checkpoint.config),
    )


def read_vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    """The id of each token. It is empty without a tokenizer.json."""
    text = checkpoint.read_text("tokenizer.json")
    try:
        return dict(Tokenizer.from_str(text).get_vocab()) if text else {}
    except Exception as error:  # the library raises nothing narrower
        raise _invalid_tokenizer(checkpoint, error) from None


def _added_ids(checkpoint: Checkpoint, tokenizer: str, word: object) -> list[int]:
    try:
        added = msgspec.json.decode(tokenizer, type=_Vocabulary).added_tokens
    except msgspec.DecodeError as error:
        raise _invalid_tokenizer(checkpoint, error) from None
    return [token["id"] for token in added if token.get("content") == word]


def _invalid_tokenizer(checkpoint: Checkpoint, error: Exception) -> ConfigurationError:
    return ConfigurationError(f"tokenizer.json of model {checkpoint.name!r} is not valid: {error}")


def _pooling(checkpoint: Checkpoint) -> str:
    """How sentence-transformers would make an embedding. Its releases spell that in two ways."""
    config = checkpoint.read_json(POOLING_CONFIG)
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if "mode_" in key and on]
    pooling = str(config.get("pooling_mode") or "+".join(modes) or "lasttoken")
    return f"{pooling}+dense" if '.Dense"' in (checkpoint.read_text("modules.json") or "") else pooling


def _template_text(option: str) -> str:
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"--chat-template is neither Jinja nor a readable file: {error}") from None
