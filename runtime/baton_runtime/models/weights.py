"""Copying a checkpoint's tensors into a model."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from baton_runtime.layers.linear import Weighted
from baton_runtime.options import ConfigurationError

THREADS = 8
# Some checkpoints store what can be derived: RoPE's frequencies, and a head that is tied to the embeddings.
DERIVED = ("rotary_emb.inv_freq", "lm_head.weight")


def destinations(model: nn.Module) -> dict[str, Tensor]:
    return {name: view for m in model.modules() if isinstance(m, Weighted) for name, view in m.destinations()}


def load_weights(model: nn.Module, files: list[Path]) -> None:
    wanted = destinations(model)
    sources = {}
    for file in files:
        try:
            handle = safe_open(file, "pt")
        except (SafetensorError, OSError) as error:
            raise ConfigurationError(f"{file} is damaged or unreadable: {error}") from None
        sources.update(dict.fromkeys(handle.keys(), handle))
    if missing := sorted(wanted.keys() - sources.keys()):
        raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    if extra := sorted(name for name in sources.keys() - wanted.keys() if not name.endswith(DERIVED)):
        raise ConfigurationError(f"unsupported model: its architecture has no place for tensor {extra[0]}")

    def copy(name: str) -> None:
        tensor, target = sources[name].get_tensor(name), wanted[name]
        if tensor.shape != target.shape:
            raise ConfigurationError(
                f"tensor {name} has shape {list(tensor.shape)}, but config.json implies {list(target.shape)}"
            )
        target.copy_(tensor)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(copy, wanted))
