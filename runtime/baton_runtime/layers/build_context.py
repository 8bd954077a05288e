"""The build context: the device, kernels and ranks that a model's modules are built for."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton_runtime.kernels.moe.reference import ExpertKernels
from baton_runtime.kernels.quantized.matrix import KVScales, Matrix, QuantizedMatrix, QuantScheme
from baton_runtime.kernels.reference import Kernels
from baton_runtime.layers.moe.dispatchers.interface import MoEDispatcher
from baton_runtime.parallel.groups import ParallelGroups


@dataclass(frozen=True)
class BuildContext:
    """Every module gets it as an argument. The loader supplies the two functions."""

    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    experts: ExpertKernels
    dispatcher: MoEDispatcher
    groups: ParallelGroups = field(default_factory=ParallelGroups)
    max_step_tokens: int = 0  # M-RoPE needs a spare row of the cos/sin cache for each
    deterministic: bool = False  # a token's results must not depend on its step, even where that is slower
    # The quantization of the checkpoint's matrices of these names, which one matmul takes together.
    scheme: Callable[[Iterable[str]], QuantScheme | None] = lambda names: None
    # The scales of the attention module of this name, if the KV cache is in FP8.
    kv_scales: Callable[[str], KVScales | None] = lambda name: None

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def matrix(self, scheme: QuantScheme | None, heights: list[int], inputs: int, *stack: int) -> Matrix:
        """Allocates matrices of `heights`, one above the other. No scale is shared between two."""
        if not scheme:
            return self.empty(*stack, sum(heights), inputs)
        scheme = scheme._replace(rows=math.gcd(scheme.rows, *heights))
        return QuantizedMatrix.empty((*stack, sum(heights), inputs), scheme, self.device)
