"""A disk cache of the tokenizers that transformers has built, since a build takes seconds."""

import codecs
import hashlib
import json
import logging
import os
import subprocess
import sys
import uuid
import zlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from baton_runtime.checkpoint import tokenizer_build
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.options import ConfigurationError, UnsupportedModel

log = logging.getLogger(__name__)

_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_OTHER_FILES = ("tokenizer.*.json", "merges.txt", "chat_template.jinja", "additional_chat_templates/*.jinja")
# All that transformers reads of config.json to choose a tokenizer.
_CONFIG_KEYS = ("model_type", "model_name", "tokenizer_class", "transformers_version")


class BuiltTokenizer(msgspec.Struct, frozen=True):
    tokenizer: str  # in the form of tokenizer.json
    special_tokens: dict[str, str]  # the variables of a chat template, such as `bos_token`
    eos_token_id: int | None
    templates: dict[str, str]  # by name


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    return any((checkpoint.folder / name).is_file() for name in _VOCABULARIES)


def built_tokenizer(checkpoint: Checkpoint) -> BuiltTokenizer:
    if not has_tokenizer(checkpoint):  # transformers would make up an empty one
        raise UnsupportedModel(
            f"model {checkpoint.name!r} has no tokenizer.json, nor a vocabulary such as tokenizer.model"
        )
    sources = _sources(checkpoint)
    path = _cache_path(sources)
    with suppress(OSError, msgspec.DecodeError):
        checksum, kept = msgspec.msgpack.decode(path.read_bytes(), type=tuple[int, bytes])
        if zlib.crc32(kept) == checksum:  # damage within the vocabulary would still decode
            return msgspec.msgpack.decode(kept, type=BuiltTokenizer)
    try:
        built = _build(sources)
    except OSError as error:  # no fault of the checkpoint's, so a restart may help
        raise RuntimeError(f"building the tokenizer in a temporary folder failed: {error}") from None
    except ValueError as error:
        raise ConfigurationError(
            f"the tokenizer of model {checkpoint.name!r} is not valid: {error}"
        ) from None
    _keep(built, path)
    return built


def _sources(checkpoint: Checkpoint) -> dict[str, bytes]:
    """transformers is shown these files alone, so nothing else can change the result or be run as code."""
    for name in _SETTINGS:
        checkpoint.read_json(name)  # for an error that names the file
    config = {key: checkpoint.config[key] for key in _CONFIG_KEYS if key in checkpoint.config}
    if not Path(checkpoint.name).expanduser().is_dir():
        config["_name_or_path"] = checkpoint.name  # transformers corrects a few checkpoints by their id
    sources = {"config.json": json.dumps(config).encode()}
    for pattern in (*_VOCABULARIES, *_SETTINGS, *_OTHER_FILES):
        for file in sorted(filter(Path.is_file, checkpoint.folder.glob(pattern))):
            name = str(file.relative_to(checkpoint.folder))
            try:
                sources[name] = file.read_bytes().removeprefix(codecs.BOM_UTF8)
            except OSError as error:
                raise ConfigurationError(
                    f"{name} of model {checkpoint.name!r} cannot be read: {error}"
                ) from None
    return sources


def _cache_path(sources: dict[str, bytes]) -> Path:
    builders = version("transformers"), version("tokenizers"), Path(tokenizer_build.__file__).read_bytes()
    key = hashlib.sha256(msgspec.msgpack.encode([builders, sources])).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "baton/tokenizers", key)


def _build(sources: dict[str, bytes]) -> BuiltTokenizer:
    with TemporaryDirectory(prefix="baton-tokenizer-") as scratch:
        folder, out = Path(scratch, "files"), Path(scratch, "built.json")
        for name, content in sources.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if "transformers" in sys.modules:  # another process would only repeat the import
            result = tokenizer_build.build(folder)
        else:
            command = [sys.executable, "-P", tokenizer_build.__file__, str(folder), str(out)]
            ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
            if ended.returncode:  # no fault of the checkpoint's, so a restart may help
                words = ended.stderr.decode(errors="replace")[-500:]
                raise RuntimeError(f"building the tokenizer ended with status {ended.returncode}: {words}")
            result = json.loads(out.read_bytes())
    if "error" in result:
        raise ValueError(result["error"])
    return msgspec.convert(result, BuiltTokenizer)


def _keep(built: BuiltTokenizer, path: Path) -> None:
    """Other workers, on other hosts too, may be reading or writing the same entry."""
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        kept = msgspec.msgpack.encode(built)
        draft.write_bytes(msgspec.msgpack.encode((zlib.crc32(kept), kept)))
        draft.replace(path)
    except OSError as error:
        log.info("the tokenizer is not cached, so the next start builds it again: %s", error)
        with suppress(OSError):
            draft.unlink()
