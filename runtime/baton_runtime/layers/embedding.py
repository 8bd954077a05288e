"""The vocabulary-parallel matrix that is a model's token embedding, its LM head, or both."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.build_context import BuildContext
from baton_runtime.layers.weight_shards import LoadableModule, WeightShard
from baton_runtime.parallel.groups import Shard

ALIGNMENT = 8  # of a rank's rows, without which cuBLAS takes slower kernels


class VocabEmbedding(LoadableModule):
    """The ranks of an attention TP group hold equally many rows, of which the last ones may be padding.

    Each DP rank has its own copy, so that an idle one need not take part and logits never leave it.
    """

    def __init__(self, name: str, tokens: int, hidden: int, ctx: BuildContext, is_lm_head: bool) -> None:
        super().__init__()
        self.is_lm_head = is_lm_head
        self._name, self._kernels, self._attn_tp = name, ctx.kernels, ctx.groups.attn_tp
        rank, size = self._attn_tp.rank, self._attn_tp.size
        rows = tokens if size == 1 else -(-tokens // (size * ALIGNMENT)) * ALIGNMENT
        self._held = Shard(tokens, min(tokens, rank * rows), min(tokens, (rank + 1) * rows))
        self.weight = ctx.empty(rows, hidden)
        if self._held.size < rows:
            self.weight[self._held.size :] = 0

    def weight_shards(self) -> Iterator[WeightShard]:
        held, hidden = self._held, self.weight.shape[1]
        yield WeightShard(
            f"{self._name}.weight", self.weight[: held.size], (held.whole, hidden), (held.span,)
        )

    def embed(self, tokens: Tensor) -> Tensor:
        if self._attn_tp.size == 1:
            return F.embedding(tokens, self.weight)
        rows = tokens - self._held.start
        held = rows.clamp(0, len(self.weight) - 1)
        return self._attn_tp.all_reduce(
            F.embedding(held, self.weight).masked_fill_((held != rows)[:, None], 0)
        )

    def forward(self, hidden: Tensor, norm: NormWeights | None = None) -> Tensor:
        """hidden: [rows, hidden]. Returns the logits of all tokens."""
        logits = self._kernels.linear(hidden, self.weight, norm=norm)
        if self._attn_tp.size == 1:
            return logits
        parts: Tensor = self._attn_tp.all_gather(logits).unflatten(0, (self._attn_tp.size, -1))
        return parts.transpose(0, 1).flatten(1)[:, : self._held.whole].contiguous()
