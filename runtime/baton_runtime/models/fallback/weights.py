"""A checkpoint's tensors in a transformers model, and their way to the device."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from baton_runtime.layers.config import Config
from baton_runtime.loader.packed import require_unquantized
from baton_runtime.loader.tensor_names import DERIVED, unused_tensor_error
from baton_runtime.models.fallback.skeleton import (
    class_and_config,
    drop_encoders,
    refusing_errors,
    used_modules,
)
from baton_runtime.options import ConfigurationError

log = logging.getLogger(__name__)

MASKS = ("attn.bias", "attention.bias", "masked_bias")  # buffers that earlier releases of transformers saved


def load_on_host(raw: Config, sources: Mapping[str, Tensor], dtype: torch.dtype) -> Any:
    """transformers renames the tensors and stacks the experts. Other weights stay views of their files.

    Where it would only warn and run another model than the one that was saved, this refuses.
    """
    kind, config = class_and_config(raw)
    tensors = dict(sources)
    for name in filter(lambda name: name.endswith(".weight"), tensors):
        require_unquantized(name, tensors[name])
    with refusing_errors(raw, "loading its weights"), _quietly():
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            use_kernels=False,  # which it would fetch from the Hub
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    drop_encoders(model.eval().requires_grad_(False))
    for name, stored, implied in sorted(report["mismatched_keys"])[:1]:
        raise ConfigurationError(
            f"tensor {name} has shape {list(stored)}, but config.json implies {list(implied)}"
        )
    held = model.state_dict()
    if missing := sorted(name for name in report["missing_keys"] if not held[name].is_meta):
        raise ConfigurationError(f"the checkpoint lacks {len(missing)} tensors, such as {missing[0]}")
    layers = set(layers_of(model))
    inside = tuple(f"{name}." for name, module in model.named_modules() if module in layers)
    extra = sorted(name for name in report["unexpected_keys"] if not name.endswith(DERIVED + MASKS))
    if unused := next((name for name in extra if name.startswith(inside)), None):
        raise unused_tensor_error(unused)
    if extra:
        log.warning("skipping %d tensors that are no part of the model, such as %s", len(extra), extra[0])
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """A worker's log has whole lines, and no tables or progress bars."""
    logs = transformers.logging
    with ExitStack() as stack:
        stack.callback(logs.set_verbosity, logs.get_verbosity())
        if logs.is_progress_bar_enabled():
            stack.callback(logs.enable_progress_bar)
        logs.set_verbosity_error()  # type: ignore[no-untyped-call]
        logs.disable_progress_bar()  # type: ignore[no-untyped-call]
        yield


def layers_of(model: Any) -> list[nn.Module]:
    lists = (child for child in model.get_decoder().children() if isinstance(child, nn.ModuleList))
    return [layer for each in lists for layer in each]


def tensors_of(modules: Iterable[nn.Module]) -> list[Tensor]:
    """Each once, though modules may share it."""
    own = (chain(module.parameters(recurse=False), module.buffers(recurse=False)) for module in modules)
    return list(dict.fromkeys(chain.from_iterable(own)))


def copy_to(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Also on the CPU, where a view would follow later changes to its file."""
    for tensor in tensors:
        tensor.data = tensor.data.to(device, copy=True, memory_format=torch.contiguous_format)


@contextmanager
def layer_by_layer(model: Any, device: torch.device) -> Iterator[None]:
    """The model computes on the device, which holds one layer at a time, and nothing afterwards."""
    layers, on_host = layers_of(model), {tensor: tensor.data for tensor in tensors_of(used_modules(model))}

    def fetch(tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = on_host[tensor].to(device)

    def release(tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = on_host[tensor]

    with ExitStack() as stack:
        stack.callback(release, on_host)
        fetch(on_host.keys() - tensors_of(module for layer in layers for module in layer.modules()))
        for layer in layers:
            own = tensors_of(layer.modules())
            stack.enter_context(layer.register_forward_pre_hook(lambda *_, own=own: fetch(own)))
            stack.enter_context(layer.register_forward_hook(lambda *_, own=own: release(own)))
        yield
