"""Tensors that hold all of a layer's experts, seen as a matrix and its scales for each expert."""

import re
from collections.abc import Callable, Iterable
from functools import partial

from torch import Tensor

from baton_runtime.layers.moe.layer import MoESpec
from baton_runtime.options import ConfigurationError

# Scales have the names of ModelOpt, of transformers, or of compressed-tensors.
STACK = re.compile(r"(.*)\.experts\.(gate_up|down)_proj(_weight_scale|_scale_inv|_scale)?")


def unstacked(
    moe: MoESpec, names: Iterable[str], tensor: Callable[[str], Tensor]
) -> dict[str, dict[str, Callable[[], Tensor]]]:
    """The views that replace each stack. They are named and laid out as if each expert had been saved."""
    experts, own = moe.routing.experts, moe.names

    def view(name: str, scales: bool, expert: int, part: int, parts: int) -> Tensor:
        stack = tensor(name)
        if scales and stack.numel() == 1:
            return stack
        if stack.dim() not in ((1, 2, 3) if scales else (3,)) or len(stack) != experts:
            raise ConfigurationError(f"tensor {name} has shape {list(stack.shape)}, for {experts} experts")
        if (matrix := stack[expert]).numel() == 1:
            return matrix
        return (matrix.t() if own.inputs_first else matrix).tensor_split(parts)[part]

    views: dict[str, dict[str, Callable[[], Tensor]]] = {}
    for found in filter(None, map(STACK.fullmatch, names)):
        name, (block, half, scales) = found[0], found.groups()
        matrices, kind = own.up if half == "gate_up" else (own.down,), "weight_scale" if scales else "weight"
        views[name] = {
            f"{block}.{matrix.format(expert)}.{kind}": partial(
                view, name, bool(scales), expert, part, len(matrices)
            )
            for expert in range(experts)
            for part, matrix in enumerate(matrices)
        }
    return views
