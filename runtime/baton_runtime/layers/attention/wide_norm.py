"""The QK norm that takes all of a token's query heads as one vector, and all of its key heads as another."""

from collections.abc import Iterator

import torch
from torch import Tensor

from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.parallel.groups import Shard


class WideQKNorm(LoadableModule):
    """`queries` and `keys` are this rank's values of a token. Ranks add up their sums of squares."""

    def __init__(self, name: str, queries: Shard, keys: Shard, eps: float, ctx: BuildContext) -> None:
        super().__init__()
        self._name, self._shards, self._eps = name, (queries, keys), eps
        self._attn_tp, self._widths = ctx.groups.attn_tp, [queries.size, keys.size]
        self._weight = ctx.empty(sum(self._widths))

    def weight_shards(self) -> Iterator[WeightShard]:
        for of, shard, view in zip("qk", self._shards, self._weight.split(self._widths), strict=True):
            yield WeightShard(f"{self._name}.{of}_norm.weight", view, (shard.whole,), (shard.span,))

    def forward(self, qkv: Tensor) -> None:
        """qkv: [tokens, queries + keys + values], whose queries and keys are normed in place."""
        both = qkv[:, : len(self._weight)]
        parts = both.split(self._widths, dim=1)
        lengths = torch.stack([torch.linalg.vector_norm(part, dim=1, dtype=torch.float32) for part in parts])
        sums = self._attn_tp.all_reduce(lengths.square_())
        for part, squares in zip(parts, sums, strict=True):
            # Ranks that share a KV head each count it, in the sum and in the number of values.
            values = part.shape[1] * self._attn_tp.size
            part.mul_(squares.div_(values).add_(self._eps).rsqrt_()[:, None])
        both.mul_(self._weight)
