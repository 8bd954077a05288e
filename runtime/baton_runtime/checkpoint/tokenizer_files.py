"""The `TokenizerFiles` that a worker sends to routers: tokenizer, chat template and generation settings."""

import json
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from baton_runtime.checkpoint.deepseek_template import DEEPSEEK_V32_TEMPLATE
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.generation_config import check_generation_config
from baton_runtime.checkpoint.pooling import read_pooling
from baton_runtime.checkpoint.tokenizer_cache import BuiltTokenizer, built_tokenizer, has_tokenizer
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.images import read_image_rules
from baton_runtime.protocol.worker_info import TokenizerFiles

# The settings that act on each text, and so are no part of the built tokenizer.
_ROUTER_SETTINGS = ("split_special_tokens", "chat_control_tokens")
# Harmony's model waits for a result after it, or else invents one. Not every checkpoint lists it as an end.
_HARMONY_CALL = "<|call|>"


def read_tokenizer_files(checkpoint: Checkpoint, options: EngineOptions) -> TokenizerFiles:
    generation = checkpoint.read_json("generation_config.json")
    check_generation_config(generation)
    built = built_tokenizer(checkpoint)
    stated = checkpoint.read_json("special_tokens_map.json") | checkpoint.read_json("tokenizer_config.json")
    config: dict[str, Any] = {name: stated[name] for name in _ROUTER_SETTINGS if stated.get(name)}
    for name, token in built.special_tokens.items():
        (config if name.endswith("_token") else config.setdefault("extra_special_tokens", {}))[name] = token
    eos: set[int] = set()
    text_config = checkpoint.config.get("text_config") or checkpoint.config
    # transformers looks into `text_config` only for what the rest leaves unsaid.
    sources = [source for source in (generation, checkpoint.config) if source.get("eos_token_id") is not None]
    for source in sources or [text_config]:
        ids = source.get("eos_token_id")
        listed = [] if ids is None else ids if isinstance(ids, list) else [ids]
        if not all(isinstance(each, int) for each in listed):
            raise ConfigurationError(
                f"model {checkpoint.name!r} has eos_token_id {ids!r}; give whole numbers"
            )
        eos.update(listed)
    # A chat fine-tune may name its end of turn only here, and keep the base model's id in its config.
    if stated.get("eos_token") and built.eos_token_id is not None:
        size = text_config.get("vocab_size")  # transformers appends a token that it does not find
        if not isinstance(size, int) or built.eos_token_id < size:
            eos.add(built.eos_token_id)
    template = (
        _template_text(options.chat_template) if options.chat_template else _template(checkpoint, built)
    )
    if _HARMONY_CALL in (template or ""):
        added = json.loads(built.tokenizer)["added_tokens"]
        eos.update(token["id"] for token in added if token["content"] == _HARMONY_CALL)
    return TokenizerFiles(
        built.tokenizer,
        json.dumps(config),
        json.dumps(generation),
        template,
        (*sorted(eos),),
        str(checkpoint.config.get("model_type", "")),
        options.tool_call_parser,
        options.reasoning_parser,
        read_pooling(checkpoint),
        images=read_image_rules(checkpoint.config),
    )


def read_vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    """The id of each token. It is empty without a tokenizer."""
    if not has_tokenizer(checkpoint):
        return {}
    return dict(Tokenizer.from_str(built_tokenizer(checkpoint).tokenizer).get_vocab())


def _template(checkpoint: Checkpoint, built: BuiltTokenizer) -> str | None:
    """One template, which makes transformers' choice between the named ones."""
    named = built.templates
    if not (checkpoint.folder / "chat_template.jinja").is_file():
        for file in ("processor_config.json", "chat_template.json"):  # a processor's goes first
            if isinstance(theirs := checkpoint.read_json(file).get("chat_template"), str):
                named = named | {"default": theirs}
    if not named and checkpoint.config.get("model_type") == "deepseek_v32":
        return DEEPSEEK_V32_TEMPLATE
    if "tool_use" not in named:
        return named.get("default")
    default = named.get("default", "{{ raise_exception('it is only for requests that have tools') }}")
    # Jinja drops a template's last newline. The newlines and `+` here leave all other whitespace as it was.
    with_tools, without = (re.sub(r"\r?\n\Z", "", source) for source in (named["tool_use"], default))
    return "{% if tools is not none %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"


def _template_text(option: str) -> str:
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"--chat-template is neither Jinja nor a readable file: {error}") from None
