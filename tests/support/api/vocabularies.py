"""Tokenizers of each family that a checkpoint may bring."""

import json
from functools import cache
from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_runtime.api.model import ModelFrontend
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.fakes.worker import word_files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def smol_folder() -> Path:
    try:
        folder = snapshot_download(
            SMOL, allow_patterns=["*config.json", "tokenizer.json"], local_files_only=True
        )
    except LocalEntryNotFoundError:
        folder = snapshot_download(SMOL, allow_patterns=["*config.json", "tokenizer.json"])
    return Path(folder)


def smol_files() -> TokenizerFiles:
    """As they are on the Hub, which is how a worker of 0.1.0 sends them."""
    names = ("tokenizer", "tokenizer_config", "generation_config")
    tokenizer, config, generation = ((smol_folder() / f"{name}.json").read_text() for name in names)
    return TokenizerFiles(tokenizer, config, generation, json.loads(config)["chat_template"], (2,))


@cache
def smol_model() -> ModelFrontend:
    return ModelFrontend(smol_files(), 49152)


def _sentencepiece(decoder: decoders.Decoder, byte_fallback: bool) -> Tokenizer:
    names = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256) if byte_fallback)]
    names += ["▁", "▁▁", "a", "b", "é", "▁a", "▁b", "ab", "▁ab", ".", "\n"]
    merges = [("▁", "▁"), ("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b")]
    vocabulary = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=byte_fallback))
    tokenizer.add_special_tokens(["<unk>", "<s>"])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoder
    return tokenizer


@cache
def tokenizer_of(family: str) -> Tokenizer:
    if family == "byte-level":
        tokenizer = Tokenizer.from_str(smol_files().tokenizer)
        tokenizer.add_tokens(["<think>", "<｜end▁of▁turn｜>", "two words"])  # noqa: RUF001
        return tokenizer
    if family == "words":
        return Tokenizer.from_str(word_files().tokenizer)
    if family == "metaspace":
        return _sentencepiece(decoders.Metaspace(prepend_scheme="first"), byte_fallback=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = {"llama-2": [decoders.Strip(" ", 1, 0)], "gemma": []}[family]
    return _sentencepiece(decoders.Sequence(steps + strip), byte_fallback=True)
