"""LoRA adapters as PEFT saves them."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton_runtime.checkpoint import Checkpoint
from baton_runtime.options import ConfigurationError

Rank = Annotated[int, msgspec.Meta(ge=1, le=512)]

# A module's path in transformers depends on what wraps the decoder.
TENSOR = re.compile(
    r"base_model\.model\.(?P<path>(?:model\.|language_model\.|text_model\.)*(?P<module>layers\.\d+\..+))"
    r"\.lora_[AB]\.weight"
)
# Settings that change what an adapter computes, or the base model under it.
UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "velora_config",
    "monteclora_config",
)
# The other ways to start an adapter, such as PiSSA's, also change the base weights.
HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class Settings(msgspec.Struct):
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}


class Update(NamedTuple):
    """A matrix gains `scale * up @ down`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


class _Files(Checkpoint):
    CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
    FIRST_FILES = [CONFIG]  # noqa: RUF012

    def read_json(self, name: str) -> dict[str, Any]:
        """A merged model may share the folder, and its index of weights is not the adapter's."""
        return super().read_json(name) if name == self.CONFIG else {}


class Adapter:
    """`source` is a folder or a Hugging Face id[@revision]. `updates` are by the matrix that they change."""

    def __init__(self, name: str, source: str) -> None:
        self.name = name
        with self.blamed():
            files = _Files.from_source(source)
            settings, (path,) = _settings(files.config), files.weight_files()
            try:
                self.updates = dict(_updates(safe_open(path, "pt"), settings))
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256")
            except (SafetensorError, OSError) as error:
                raise ConfigurationError(f"{path} is damaged or unreadable: {error}") from None
        digest.update(msgspec.json.encode(settings))
        self.digest = digest.hexdigest()

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except ConfigurationError as error:
            raise ConfigurationError(f"adapter {self.name!r}: {error}") from None


def _settings(config: dict[str, Any]) -> Settings:
    config = {key: value for key, value in config.items() if value is not None}
    if isinstance(start := config.get("init_lora_weights"), str):
        config["init_lora_weights"] = start.lower()
    allowed = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": HARMLESS_STARTS}
    for key, value in config.items():
        if (key in UNSUPPORTED and value) or (key in allowed and value not in allowed[key]):
            raise ConfigurationError(f"{key} {value!r} is not supported")
    try:
        return msgspec.convert(config, Settings)
    except msgspec.ValidationError as error:
        raise ConfigurationError(f"its {_Files.CONFIG} is not valid: {error}") from None


def _updates(file: Any, settings: Settings) -> Iterator[tuple[str, Update]]:
    if not (names := set(file.keys())):
        raise ConfigurationError("it has no tensors")
    for name in sorted(names):
        if not (found := TENSOR.fullmatch(name)):
            raise ConfigurationError(
                f"tensor {name} is not supported: Baton takes only lora_A and lora_B of the decoder's layers"
            )
        path = found["path"]
        pair = [f"base_model.model.{path}.lora_{side}.weight" for side in "AB"]
        if not names.issuperset(pair):
            raise ConfigurationError(f"it has only one of lora_A and lora_B for {path}")
        if name == pair[0]:
            down, up = map(file.get_tensor, pair)
            rank = _for_module(settings.rank_pattern, path, settings.r)
            if down.shape[:-1] != (rank,) or up.shape[1:] != (rank,):
                raise ConfigurationError(
                    f"{path} has shapes {list(down.shape)} and {list(up.shape)}, but its rank is {rank}"
                )
            if not all(
                matrix.is_floating_point() and matrix.float().isfinite().all() for matrix in (down, up)
            ):
                raise ConfigurationError(f"{path} has values that are not finite floating-point numbers")
            alpha = _for_module(settings.alpha_pattern, path, settings.lora_alpha)
            yield (
                f"model.{found['module']}",
                Update(down, up, alpha / rank ** (0.5 if settings.use_rslora else 1)),
            )


def _for_module(patterns: dict[str, Any], path: str, default: float) -> float:
    """The first pattern that matches the path's end, from a dot on, decides."""
    try:
        return next(
            (v for pattern, v in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path)), default
        )
    except re.error as error:
        raise ConfigurationError(
            f"a key of rank_pattern or alpha_pattern is no regular expression: {error}"
        ) from None
