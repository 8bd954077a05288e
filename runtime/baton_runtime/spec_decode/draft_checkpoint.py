"""A draft model's checkpoint, and the checks of the speculation options that need no weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from msgspec import structs

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_vocabulary
from baton_runtime.layers.config import ModelConfig
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.models.registry import read_config
from baton_runtime.options import NEED_DRAFT_MODEL, ConfigurationError, EngineOptions
from baton_runtime.spec_decode.eagle_config import Eagle3Config, read_eagle_config

VOCABULARY_PADDING = 1024  # by how much the sizes of one family differ
RENAMED_TOKENS = 0.05  # the share that may differ within a family, whose fine-tunes rename reserved ones


@dataclass(frozen=True)
class DraftCheckpoint:
    """A draft model whose config suits the model's, and has the model's context length."""

    checkpoint: Checkpoint
    config: ModelConfig
    is_eagle: bool  # or else it is a whole model
    eagle3: Eagle3Config | None

    def weight_files(self) -> list[Path]:
        with naming_flag():
            return self.checkpoint.weight_files()

    def check_tokenizer(self, model: Checkpoint) -> None:
        """Another family's vocabulary can have the same size. Its draft tokens would never be accepted."""
        with naming_flag():
            own = {} if self.is_eagle else read_vocabulary(self.checkpoint)
        theirs = read_vocabulary(model) if own else {}
        others = [token for token in own if theirs.get(token) != own[token]]
        if len(others) > RENAMED_TOKENS * len(own):
            with naming_flag():
                raise ConfigurationError(
                    f"the draft model has another tokenizer: {len(others)} of its {len(own)} tokens, "
                    f"such as {min(others, key=own.__getitem__)!r}, do not have the model's ids"
                )


def check_speculation(
    config: ModelConfig, options: EngineOptions, device: torch.device
) -> DraftCheckpoint | None:
    """It needs only the config.json of each model, so it comes before the weights are fetched."""
    algorithm, path = options.speculative_algorithm, options.speculative_draft_model_path
    flag, needs_path = f"--speculative-algorithm {algorithm}", algorithm in NEED_DRAFT_MODEL
    if needs_path != bool(path):
        raise ConfigurationError(
            f"{flag} {'needs' if needs_path else 'takes no'} --speculative-draft-model-path"
        )
    if algorithm == "NONE":
        return None
    if options.pp_size > 1:
        raise ConfigurationError(f"{flag} cannot be used with --pp-size {options.pp_size}")
    if config.fallback and algorithm not in ("NGRAM", "STANDALONE"):
        raise ConfigurationError(
            f"{flag} is not for a model that runs through transformers. Use NGRAM or STANDALONE"
        )
    if algorithm == "NEXTN" and not config.mtp_layers:
        raise ConfigurationError(
            f"{flag} needs a model with num_nextn_predict_layers or mtp_num_hidden_layers, "
            "such as DeepSeek-V3 or Qwen3.5"
        )
    with naming_flag():
        return _open_draft(path, algorithm, config, device) if path else None


@contextmanager
def naming_flag(flag: str = "--speculative-draft-model-path") -> Iterator[None]:
    """So that an error about the draft model is not taken for one about the model."""
    try:
        yield
    except ConfigurationError as error:
        raise error.reworded(f"{error} ({flag})") from None


def _open_draft(source: str, algorithm: str, target: ModelConfig, device: torch.device) -> DraftCheckpoint:
    checkpoint, eagle3 = Checkpoint.from_source(source), None
    if is_eagle := algorithm != "STANDALONE":
        config, eagle3 = read_eagle_config(checkpoint.config, algorithm, target)
    else:
        config = _with_context_of(target, read_config(checkpoint.config, None))
    fault = None
    if abs(config.vocab_size - target.vocab_size) > (0 if is_eagle else VOCABULARY_PADDING):
        fault = f"has a vocabulary of {config.vocab_size}, and the model one of {target.vocab_size}"
    elif is_eagle and (config.num_hidden_layers != 1 or config.quantization):
        fault = f"is no {algorithm} model, which has num_hidden_layers 1 and no quantization_config"
    elif config.fallback:
        fault = "must be of one of Baton's own families, and this one would run through transformers"
    elif config.is_hybrid:
        fault = "has recurrent layers, which only the model itself may have. Use NEXTN or NGRAM"
    elif config.moe or config.mla or config.vision or not config.needs_head:
        fault = "must be a dense text model with a language-model head"
    if fault:
        raise ConfigurationError(f"the draft model {fault}")
    as_stored = EngineOptions.model_validate({})
    return DraftCheckpoint(checkpoint, resolve_quantization(config, as_stored, device), is_eagle, eagle3)


def _with_context_of(target: ModelConfig, own: ModelConfig) -> ModelConfig:
    """A page has one variant, so LongRoPE switches where the model's does, or is always long."""
    own = structs.replace(own, context_length=target.context_length)
    return own if own.rope_switch in (0, target.rope_switch) else own.with_long_rope()
