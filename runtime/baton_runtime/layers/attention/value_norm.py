"""The norm of each value head, which has no weights."""

from torch import Tensor, nn

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext


class ValueNorm(nn.Module):
    def __init__(self, heads: int, width: int, eps: float, ctx: BuildContext) -> None:
        super().__init__()
        self._heads, self._kernels = heads, ctx.kernels
        self._norm = NormWeights(ctx.empty(width).fill_(1), eps)

    def forward(self, qkv: Tensor) -> None:
        """qkv: [tokens, queries + keys + values], whose values are normed in place."""
        values = qkv.unflatten(1, (-1, len(self._norm.weight)))[:, -self._heads :]
        values.copy_(self._kernels.rms_norm(values.contiguous(), self._norm))
