"""Modules that hold weights. Each says which tensors of a checkpoint go where."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn

from baton_runtime.kernels.moe.reference import ExpertKernels
from baton_runtime.kernels.quantized.matrix import KVScales, Matrix, Quantized, Scheme
from baton_runtime.kernels.reference import Kernels, LoRAUpdate, Norm
from baton_runtime.layers.moe.dispatchers.interface import MoEDispatcher
from baton_runtime.parallel.groups import ParallelGroups, Shard


@dataclass(frozen=True)
class BuildContext:
    """Where and how a model runs. Layers get it as an argument."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    experts: ExpertKernels
    dispatcher: MoEDispatcher
    groups: ParallelGroups = field(default_factory=ParallelGroups)
    # How the checkpoint's matrices of these names, which one product takes, are quantized.
    scheme: Callable[[Iterable[str]], Scheme | None] = lambda names: None
    # Of the attention module of this name, if the cache is in FP8.
    kv_scales: Callable[[str], KVScales | None] = lambda name: None

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def matrix(self, scheme: Scheme | None, heights: list[int], inputs: int, *stack: int) -> Matrix:
        """Room for matrices of `heights`, one above the other. No scale is shared between two."""
        if not scheme:
            return self.empty(*stack, sum(heights), inputs)
        scheme = scheme._replace(rows=math.gcd(scheme.rows, *heights))
        return Quantized.empty((*stack, sum(heights), inputs), scheme, self.device)


class WeightShard(NamedTuple):
    """`target` gets the part `index` of the checkpoint's tensor `name`. Only that part is read."""

    name: str
    target: Matrix
    shape: tuple[int, ...] | None = None  # of the whole tensor; None is the target's
    index: tuple[int | slice, ...] = ()  # type: ignore[assignment]


class LoadableModule(nn.Module):
    def weight_shards(self) -> Iterator[WeightShard]:
        """What this rank needs of the checkpoint."""
        yield from ()

    def settle(self) -> None:
        """Called once, when the destinations are filled."""


class RMSNorm(LoadableModule):
    """With an `offset` the weight is float32, since the sum in 16 bits would lose a small weight's digits."""

    def __init__(self, name: str, width: int, eps: float, at: BuildContext, offset: float = 0.0) -> None:
        super().__init__()
        self._name, self._offset = name, offset
        self.norm = Norm(at.empty(width).to(torch.float32 if offset else at.dtype), eps)

    def weight_shards(self) -> Iterator[WeightShard]:
        yield WeightShard(f"{self._name}.weight", self.norm.weight)

    def settle(self) -> None:
        if self._offset:
            self.norm.weight.add_(self._offset)


class Linear(LoadableModule):
    """One product for several of the checkpoint's matrices, stacked by output. `parts` has their heights.

    A rank may hold a cut of each height, or of the inputs. In the second case the caller sums the ranks'
    results, so only the first has the bias. If not `quantized`, the weight is always a plain tensor.
    `joined` names the matrix that has all the parts, if the checkpoint stacks them too.
    """

    def __init__(
        self,
        parts: Mapping[str, int | Shard],
        inputs: int | Shard,
        at: BuildContext,
        bias: bool = False,
        quantized: bool = True,
        joined: str | None = None,
    ) -> None:
        super().__init__()
        self.rows = [(name, _as_cut(height)) for name, height in parts.items()]
        if joined:
            self.rows = [(joined, rows) for rows in _stacked([rows for _, rows in self.rows])]
        self.columns = _as_cut(inputs)
        self.heights = [rows.size for _, rows in self.rows]
        scheme = at.scheme([name for name, _ in self.rows]) if quantized else None
        self.weight = at.matrix(scheme, self.heights, self.columns.size)
        self._product = at.kernels.linear_for(self.weight)
        self._kernels = at.kernels
        self.update: LoRAUpdate | None = None  # if any adapter changes this product
        self.bias = at.empty(len(self.weight)) if bias and not self.columns.start else None

    def weight_shards(self) -> Iterator[WeightShard]:
        columns = self.columns
        for (name, rows), view in zip(self.rows, self.weight.split(self.heights), strict=True):
            yield WeightShard(f"{name}.weight", view, (rows.whole, columns.whole), (rows.span, columns.span))
        if self.bias is not None:
            for (name, rows), view in zip(self.rows, self.bias.split(self.heights), strict=True):
                yield WeightShard(f"{name}.bias", view, (rows.whole,), (rows.span,))

    def forward(
        self,
        x: Tensor,
        norm: Norm | None = None,
        gated: bool = False,
        add_to: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> Tensor:
        """x: [tokens, inputs]. `adapters` is as in `Batch`, and the rest as in `Kernels.linear`."""
        if adapters is None or not self.update:
            return self._product(x, self.weight, self.bias, norm=norm, gated=gated, add_to=add_to)
        if norm:
            x = self._kernels.rms_norm(x, norm)
        base = self._product(x, self.weight, self.bias, add_to=add_to)
        return self._kernels.add_low_rank(base, x, self.update, adapters, gated)


def _stacked(cuts: list[Shard]) -> list[Shard]:
    """The same cuts, of one matrix that has their wholes one above the other."""
    *tops, whole = accumulate((cut.whole for cut in cuts), initial=0)
    return [Shard(whole, top + cut.start, top + cut.stop) for top, cut in zip(tops, cuts, strict=True)]


def _as_cut(size: int | Shard) -> Shard:
    return size if isinstance(size, Shard) else Shard.of(size)
