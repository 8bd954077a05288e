"""Modules that hold weights. Each says which tensors of a checkpoint go where."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from baton_runtime.kernels.plain import Kernels, Norm
from baton_runtime.kernels.plain_experts import ExpertKernels
from baton_runtime.layers.dispatch import Dispatcher


@dataclass(frozen=True)
class Placement:
    """Where and how a model runs. Layers get it as an argument."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    experts: ExpertKernels
    dispatcher: Dispatcher

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)


class Weighted(nn.Module):
    def destinations(self) -> Iterator[tuple[str, Tensor]]:
        """The name of each checkpoint tensor that it needs, and the view to copy it into."""
        yield from ()


class RMSNorm(Weighted):
    def __init__(self, name: str, width: int, eps: float, at: Placement) -> None:
        super().__init__()
        self._name = name
        self.norm = Norm(at.empty(width), eps)

    def destinations(self) -> Iterator[tuple[str, Tensor]]:
        yield f"{self._name}.weight", self.norm.weight


class Linear(Weighted):
    """One product for several of the checkpoint's matrices, stacked by output. `parts` has their heights."""

    def __init__(self, parts: dict[str, int], inputs: int, at: Placement, bias: bool = False) -> None:
        super().__init__()
        self._parts, self._kernels = parts, at.kernels
        self.weight = at.empty(sum(parts.values()), inputs)
        self.bias = at.empty(len(self.weight)) if bias else None

    def destinations(self) -> Iterator[tuple[str, Tensor]]:
        for kind, whole in (("weight", self.weight), ("bias", self.bias)):
            if whole is not None:
                views = whole.split(list(self._parts.values()))
                yield from zip((f"{name}.{kind}" for name in self._parts), views, strict=True)

    def forward(
        self, x: Tensor, norm: Norm | None = None, gated: bool = False, add_to: Tensor | None = None
    ) -> Tensor:
        """x: [tokens, inputs]. The rest is as in `Kernels.linear`."""
        return self._kernels.linear(x, self.weight, self.bias, norm=norm, gated=gated, add_to=add_to)
