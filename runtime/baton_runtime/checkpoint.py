"""A model's files, in a folder or on the Hugging Face Hub."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from baton_runtime.options import ConfigurationError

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


class Checkpoint:
    """Opening one fetches only its small files, so a model can be refused before its weights are."""

    CONFIG, WEIGHTS, FIRST_FILES = "config.json", "model.safetensors", SMALL_FILES

    def __init__(self, model: str, revision: str | None) -> None:
        self.name = model
        self.folder = Path(model).expanduser()
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            if self.folder.is_file():
                raise ConfigurationError(f"model {model!r} was not found: it is a file; name its folder")
            if not HUB_ID.fullmatch(model):
                raise ConfigurationError(f"model {model!r} was not found: there is no such folder")
            self.folder = self._cached_if_offline(revision) or self._download(revision, self.FIRST_FILES)
        if not (self.folder / self.CONFIG).is_file():
            raise ConfigurationError(f"model {model!r} has no {self.CONFIG}")
        self.config = self.read_json(self.CONFIG)
        if isinstance(modelopt := self.read_json(MODELOPT_CONFIG).get("quantization"), dict):
            self.config["quantization_config"] = modelopt | {"quant_method": "modelopt"}
        if "vision_config" in self.config:  # transformers 5 nests what 4 kept in a file of its own
            nested = self.read_json("processor_config.json").get("image_processor")
            self.config["image_processor"] = nested or self.read_json("preprocessor_config.json")

    @classmethod
    def from_source(cls, source: str) -> Self:
        """A folder, whose name may have an @ too, or a Hugging Face id with an optional @revision."""
        name, _, revision = source.partition("@")
        if HUB_ID.fullmatch(name) and not Path(source).is_dir():
            return cls(name, revision or None)
        return cls(source, None)

    def weight_files(self) -> list[Path]:
        names = sorted(set(self.read_json(WEIGHT_INDEX).get("weight_map", {}).values())) or [self.WEIGHTS]
        files = [self.folder / name for name in names]
        if self._on_hub and not all(file.is_file() for file in files):
            log.info("downloading the weights of %s", self.name)
            self._download(self.folder.name, names)  # the folder is named after its commit
        for file in files:
            if not file.is_file():
                raise ConfigurationError(f"model {self.name!r} has no {file.name}; only safetensors are read")
        return files

    def head_files(self) -> list[Path]:
        """Those of a drafting head, which may have been published only as torch's own file."""
        try:
            return self.weight_files()
        except ConfigurationError:
            if self._on_hub and not (self.folder / TORCH_WEIGHTS).is_file():
                self._download(self.folder.name, [TORCH_WEIGHTS])
            if not (self.folder / TORCH_WEIGHTS).is_file():
                raise ConfigurationError(
                    f"model {self.name!r} has neither model.safetensors nor {TORCH_WEIGHTS}"
                ) from None
            return [self.folder / TORCH_WEIGHTS]

    def _cached_if_offline(self, revision: str | None) -> Path | None:
        """The Hub's client would wait for ever on a proxy that accepts and never answers."""
        from huggingface_hub import model_info, try_to_load_from_cache

        with suppress(ValueError):  # not a valid id, which `_download` reports
            cached = try_to_load_from_cache(self.name, self.CONFIG, revision=revision)
            if isinstance(cached, str):
                try:
                    model_info(self.name, revision=revision, timeout=HUB_SECONDS)
                except Exception as error:
                    log.warning("using the cached %s, as the Hub failed: %r", self.name, str(error)[:200])
                    return Path(cached).parent
        return None

    def _download(self, revision: str | None, names: list[str]) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(str(snapshot_download(self.name, revision=revision, allow_patterns=names)))
        except errors.GatedRepoError:
            problem = "is gated: accept its terms on the Hub, and give a token (hfTokenSecretRef or HF_TOKEN)"
        except errors.RevisionNotFoundError:
            problem = f"was not found at revision {revision!r}"
        except errors.RepositoryNotFoundError:
            problem = "was not found: it is no folder, and the Hub has no such model or needs a token for it"
        except Exception as error:  # the Hub's client passes on those of its HTTP library and of the disk
            problem = f"could not be downloaded: {' '.join(str(error).split())}"
        raise ConfigurationError(f"model {self.name!r} {problem}")

    def read_text(self, name: str) -> str | None:
        try:
            return (self.folder / name).read_text("utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeDecodeError) as error:
            raise ConfigurationError(f"{name} of model {self.name!r} cannot be read: {error}") from None

    def read_json(self, name: str) -> dict[str, Any]:
        text = self.read_text(name)
        try:
            return {} if text is None else dict(json.loads(text))
        except (ValueError, TypeError) as error:
            raise ConfigurationError(f"{name} of model {self.name!r} is no JSON object: {error}") from None
