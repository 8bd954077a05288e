"""A model's files, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
from tokenizers import Tokenizer

from baton_runtime.imaging import read_image_rules
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol import Region, TokenizerFiles

log = logging.getLogger(__name__)

WEIGHT_INDEX = "model.safetensors.index.json"
TORCH_WEIGHTS = "pytorch_model.bin"
POOLING_CONFIG = "1_Pooling/config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
SMALL_FILES = [
    "config.json",
    MODELOPT_CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    POOLING_CONFIG,
    WEIGHT_INDEX,
]
HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HUB_SECONDS = 10
SAMPLES_PER_TENSOR = 4
SAMPLE_BYTES = 1024
SAMPLING_THREADS = 16  # other ranks' tensors are not in the page cache, and a network's disk answers late


class _Vocabulary(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = msgspec.field(default_factory=list)


class Checkpoint:
    """Opening one fetches only its small files, so a model can be refused before its weights are."""

    CONFIG, WEIGHTS, FIRST_FILES = "config.json", "model.safetensors", SMALL_FILES

    def __init__(self, model: str, revision: str | None) -> None:
        self._model = model
        self._folder = Path(model).expanduser()
        self._on_hub = not self._folder.is_dir()
        if self._on_hub:
            if self._folder.is_file():
                raise ConfigurationError(f"model {model!r} was not found: it is a file; name its folder")
            if not HUB_ID.fullmatch(model):
                raise ConfigurationError(f"model {model!r} was not found: there is no such folder")
            self._folder = self._cached_if_offline(revision) or self._download(revision, self.FIRST_FILES)
        if not (self._folder / self.CONFIG).is_file():
            raise ConfigurationError(f"model {model!r} has no {self.CONFIG}")
        self.config = self._json(self.CONFIG)
        if isinstance(modelopt := self._json(MODELOPT_CONFIG).get("quantization"), dict):
            self.config["quantization_config"] = modelopt | {"quant_method": "modelopt"}
        if "vision_config" in self.config:  # transformers 5 nests what 4 kept in a file of its own
            nested = self._json("processor_config.json").get("image_processor")
            self.config["image_processor"] = nested or self._json("preprocessor_config.json")

    @classmethod
    def from_source(cls, source: str) -> Self:
        """A folder, whose name may have an @ too, or a Hugging Face id with an optional @revision."""
        name, _, revision = source.partition("@")
        if HUB_ID.fullmatch(name) and not Path(source).is_dir():
            return cls(name, revision or None)
        return cls(source, None)

    def tokenizer_files(self, options: EngineOptions) -> TokenizerFiles:
        if not (tokenizer := self._text("tokenizer.json")):
            raise ConfigurationError(
                f"model {self._model!r} has no tokenizer.json; save its tokenizer again with transformers"
            )
        config = self._json("special_tokens_map.json") | self._json("tokenizer_config.json")
        generation = self._json("generation_config.json")
        stated = self._json("chat_template.json") or config  # the first is a processor's
        template = self._text("chat_template.jinja") or stated.get("chat_template")
        if isinstance(template, list):
            template = next((t["template"] for t in template if t["name"] == "default"), None)
        eos: set[int] = set()
        for source in (generation, self.config):
            ids = source.get("eos_token_id")
            eos.update([] if ids is None else ids if isinstance(ids, list) else [ids])
        # A chat fine-tune may name its end of turn only here, and keep the base model's id in its config.
        word = config.get("eos_token")
        eos.update(self._added_ids(tokenizer, word.get("content") if isinstance(word, dict) else word))
        return TokenizerFiles(
            tokenizer,
            json.dumps(config),
            json.dumps(generation),
            _template_text(options.chat_template) if options.chat_template else template,
            (*sorted(eos),),
            str(self.config.get("model_type", "")),
            options.tool_call_parser,
            options.reasoning_parser,
            self._pooling(),
            images=read_image_rules(self.config),
        )

    def vocabulary(self) -> dict[str, int]:
        """The id of each token. It is empty without a tokenizer.json."""
        text = self._text("tokenizer.json")
        try:
            return dict(Tokenizer.from_str(text).get_vocab()) if text else {}
        except Exception as error:  # the library raises nothing narrower
            raise self._invalid_tokenizer(error) from None

    def weight_files(self) -> list[Path]:
        names = sorted(set(self._json(WEIGHT_INDEX).get("weight_map", {}).values())) or [self.WEIGHTS]
        files = [self._folder / name for name in names]
        if self._on_hub and not all(file.is_file() for file in files):
            log.info("downloading the weights of %s", self._model)
            self._download(self._folder.name, names)  # the folder is named after its commit
        for file in files:
            if not file.is_file():
                raise ConfigurationError(
                    f"model {self._model!r} has no {file.name}; only safetensors are read"
                )
        return files

    def fingerprint(
        self, weights: list[Path], tokenizer: TokenizerFiles, regions: tuple[Region, ...], *more: object
    ) -> str:
        """Equal for workers that can exchange KV and continue each other's requests.

        Hashing whole weights would double the time to start, so it takes a few pieces of every tensor.
        `more` is what else decides the KV, and that the checkpoint does not say.
        """
        config = {key: value for key, value in self.config.items() if key != "transformers_version"}
        formats = [(region.name, region.width, region.dtype) for region in regions]
        digest = hashlib.sha256(
            msgspec.json.encode([config, tokenizer, formats, *filter(None, more)], order="sorted")
        )
        with ThreadPoolExecutor(SAMPLING_THREADS) as threads:
            samples = dict(pair for found in threads.map(_sample_tensors, weights) for pair in found.items())
        digest.update(msgspec.msgpack.encode(samples, order="sorted"))
        return digest.hexdigest()[:16]

    def _added_ids(self, tokenizer: str, word: object) -> list[int]:
        try:
            added = msgspec.json.decode(tokenizer, type=_Vocabulary).added_tokens
        except msgspec.DecodeError as error:
            raise self._invalid_tokenizer(error) from None
        return [token["id"] for token in added if token.get("content") == word]

    def _invalid_tokenizer(self, error: Exception) -> ConfigurationError:
        return ConfigurationError(f"tokenizer.json of model {self._model!r} is not valid: {error}")

    def _pooling(self) -> str:
        """How sentence-transformers would make an embedding. Its releases spell that in two ways."""
        config = self._json(POOLING_CONFIG)
        modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if "mode_" in key and on]
        pooling = str(config.get("pooling_mode") or "+".join(modes) or "lasttoken")
        return f"{pooling}+dense" if '.Dense"' in (self._text("modules.json") or "") else pooling

    def head_files(self) -> list[Path]:
        """Those of a drafting head, which may have been published only as torch's own file."""
        try:
            return self.weight_files()
        except ConfigurationError:
            if self._on_hub and not (self._folder / TORCH_WEIGHTS).is_file():
                self._download(self._folder.name, [TORCH_WEIGHTS])
            if not (self._folder / TORCH_WEIGHTS).is_file():
                raise ConfigurationError(
                    f"model {self._model!r} has neither model.safetensors nor {TORCH_WEIGHTS}"
                ) from None
            return [self._folder / TORCH_WEIGHTS]

    def _cached_if_offline(self, revision: str | None) -> Path | None:
        """The Hub's client would wait for ever on a proxy that accepts and never answers."""
        from huggingface_hub import model_info, try_to_load_from_cache

        with suppress(ValueError):  # not a valid id, which `_download` reports
            cached = try_to_load_from_cache(self._model, self.CONFIG, revision=revision)
            if isinstance(cached, str):
                try:
                    model_info(self._model, revision=revision, timeout=HUB_SECONDS)
                except Exception as error:
                    log.warning("using the cached %s, as the Hub failed: %r", self._model, str(error)[:200])
                    return Path(cached).parent
        return None

    def _download(self, revision: str | None, names: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(str(snapshot_download(self._model, revision=revision, allow_patterns=names)))
        except errors.GatedRepoError:
            problem = "is gated: accept its terms on the Hub, and give a token (hfTokenSecretRef or HF_TOKEN)"
        except errors.RevisionNotFoundError:
            problem = f"was not found at revision {revision!r}"
        except errors.RepositoryNotFoundError:
            problem = "was not found: it is no folder, and the Hub has no such model or needs a token for it"
        except Exception as error:  # the Hub's client passes on those of its HTTP library and of the disk
            problem = f"could not be downloaded: {' '.join(str(error).split())}"
        raise ConfigurationError(f"model {self._model!r} {problem}")

    def _text(self, name: str) -> str | None:
        try:
            return (self._folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigurationError(f"{name} of model {self._model!r} cannot be read: {error}") from None

    def _json(self, name: str) -> dict[str, Any]:
        text = self._text(name)
        try:
            return {} if text is None else dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"{name} of model {self._model!r} is no JSON object: {error}") from None


def _template_text(option: str) -> str:
    if "{{" in option or "{%" in option:
        return option
    try:
        return Path(option).read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigurationError(f"--chat-template is neither Jinja nor a readable file: {error}") from None


def _sample_tensors(path: Path) -> dict[str, bytes]:
    """A safetensors file is the length of a JSON header, that header, and the tensors' bytes."""
    samples = {}
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            size, digest = min(SAMPLE_BYTES, end - start), hashlib.sha256()
            for index in range(SAMPLES_PER_TENSOR):
                file.seek(8 + length + start + (end - start - size) * index // (SAMPLES_PER_TENSOR - 1))
                digest.update(file.read(size))
            samples[name] = digest.digest()
    return samples
