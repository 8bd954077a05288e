"""Copying a checkpoint's tensors into a model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton_runtime.layers.config import ModelConfig
from baton_runtime.layers.linear import Placement, Weighted
from baton_runtime.models.decoder import Decoder
from baton_runtime.options import ConfigurationError

THREADS = 8
HEAD = "lm_head.weight"
# Some checkpoints store what can be derived: RoPE's frequencies, and a head that is tied to the embeddings.
DERIVED = ("rotary_emb.inv_freq", HEAD)


def destinations(model: nn.Module) -> dict[str, Tensor]:
    return {name: view for m in model.modules() if isinstance(m, Weighted) for name, view in m.destinations()}


def load_model(config: ModelConfig, at: Placement, files: list[Path]) -> Decoder:
    sources = _open(files)
    bare = "embed_tokens.weight" in sources  # saved from the decoder alone, as embedding models are
    stored = {f"model.{name}" if bare and name != HEAD else name: name for name in sources}
    model = Decoder(config, at, stores_head=HEAD in stored or (config.needs_head and not bare))
    wanted, layers = destinations(model), config.num_hidden_layers
    drafting = tuple(f"model.layers.{layers + i}." for i in range(config.num_nextn_predict_layers))
    if missing := sorted(wanted.keys() - stored.keys()):
        raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    unused = stored.keys() - wanted.keys()
    if extra := sorted(stored[n] for n in unused if not n.endswith(DERIVED) and not n.startswith(drafting)):
        raise ConfigurationError(f"unsupported model: its architecture has no place for tensor {extra[0]}")

    def copy(name: str, target: Tensor) -> None:
        tensor = sources[name].get_tensor(name)
        if tensor.shape != target.shape:
            raise ConfigurationError(
                f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(target.shape)}"
            )
        target.copy_(tensor)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(copy, map(stored.__getitem__, wanted), wanted.values()))
    return model


def _open(files: list[Path]) -> dict[str, Any]:
    """The open file of each tensor."""
    sources = {}
    for file in files:
        try:
            handle = safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise ConfigurationError(f"{file} is damaged or unreadable: {error}") from None
        sources.update(dict.fromkeys(handle.keys(), handle))
    return sources
