"""A matrix with a row for each token: the embeddings, the head, or both."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.plain import Norm
from baton_runtime.layers.linear import Piece, Placement, Weighted
from baton_runtime.parallel.groups import Cut

ALIGNMENT = 8  # of a rank's rows, without which cuBLAS takes slower kernels


class Vocabulary(Weighted):
    """The ranks of a lane hold equally many rows, of which the last ones may be padding.

    Other lanes have their own copy, so that an idle lane need not take part and logits never cross lanes.
    """

    def __init__(self, name: str, tokens: int, hidden: int, at: Placement) -> None:
        super().__init__()
        self._name, self._kernels, self._lane = name, at.kernels, at.groups.lane
        rank, size = self._lane.rank, self._lane.size
        rows = tokens if size == 1 else -(-tokens // (size * ALIGNMENT)) * ALIGNMENT
        self._held = Cut(tokens, min(tokens, rank * rows), min(tokens, (rank + 1) * rows))
        self.weight = at.empty(rows, hidden)
        if self._held.size < rows:
            self.weight[self._held.size :] = 0

    def destinations(self) -> Iterator[Piece]:
        held, hidden = self._held, self.weight.shape[1]
        yield Piece(f"{self._name}.weight", self.weight[: held.size], (held.whole, hidden), (held.span,))

    def embed(self, tokens: Tensor) -> Tensor:
        if self._lane.size == 1:
            return F.embedding(tokens, self.weight)
        rows = tokens - self._held.start
        held = rows.clamp(0, len(self.weight) - 1)
        return self._lane.sum(F.embedding(held, self.weight).masked_fill_((held != rows)[:, None], 0))

    def forward(self, hidden: Tensor, norm: Norm | None) -> Tensor:
        """hidden: [rows, hidden]. Returns the logits of all tokens."""
        logits = self._kernels.linear(hidden, self.weight, norm=norm)
        if self._lane.size == 1:
            return logits
        parts: Tensor = self._lane.gather(logits).unflatten(0, (self._lane.size, -1))
        return parts.transpose(0, 1).flatten(1)[:, : self._held.whole].contiguous()
