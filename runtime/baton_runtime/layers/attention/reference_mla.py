"""The torch reference for MLA, which is also the CPU's backend."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.layers.attention.interface import Attend, AttentionMetadata, AttentionShape, MLAShape
from baton_runtime.layers.attention.reference import PaddedBatch, TorchAttention


class TorchMLA(TorchAttention):
    def __init__(self, shape: AttentionShape, mla: MLAShape) -> None:
        super().__init__(shape)
        self._mla = mla

    def plan(self, metadata: AttentionMetadata) -> Attend:
        return partial(self._attend, self._groups(metadata))

    def _attend(self, groups: list[PaddedBatch], q: Tensor, cache: Tensor, expansion: Tensor) -> Tensor:
        mla, out = self._mla, q.new_empty(*q.shape[:2], self._mla.value)
        for queries, slots, visible in groups:
            form = self._expanded if mla.expands(*visible.shape[2:]) else self._absorbed
            cached = read_rows(cache.flatten(0, 2), slots.flatten(), q.dtype).unflatten(0, slots.shape)
            out[queries] = form(q[queries], cached, expansion, visible)
        return out

    def _expanded(self, q: Tensor, cached: Tensor, expansion: Tensor, visible: Tensor) -> Tensor:
        """q: [sequences, queries, heads, width]; cached: [sequences, keys, rank + rotary]"""
        rank, nope, rotary, value = self._mla
        heads = F.linear(cached[..., :rank], expansion.flatten(0, 1)).unflatten(2, (len(expansion), -1))
        k = torch.cat([heads[..., :nope], cached[:, :, None, rank:].expand(-1, -1, len(expansion), -1)], -1)
        # Torch's fused kernel takes only values that are as wide as the keys.
        v = F.pad(heads[..., nope:], (0, max(0, nope + rotary - value)))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, visible, scale=self._scale).transpose(1, 2)[
            ..., :value
        ]

    def _absorbed(self, q: Tensor, cached: Tensor, expansion: Tensor, visible: Tensor) -> Tensor:
        """All heads attend to the same keys, so they act as more queries."""
        rank, nope, _, _ = self._mla
        q = torch.cat([torch.einsum("sqhp,hpr->sqhr", q[..., :nope], expansion[:, :nope]), q[..., nope:]], -1)
        keys, visible = cached[:, None], visible.repeat_interleave(len(expansion), dim=2)
        mixed = F.scaled_dot_product_attention(
            q.flatten(1, 2)[:, None], keys, keys, visible, scale=self._scale
        )
        return torch.einsum("sqhr,hvr->sqhv", mixed.reshape(q.shape)[..., :rank], expansion[:, nope:])
