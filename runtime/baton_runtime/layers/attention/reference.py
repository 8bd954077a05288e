"""The torch reference for paged attention, which is also the CPU's backend."""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.layers.attention.interface import (
    Attend,
    AttentionBackend,
    AttentionMetadata,
    AttentionShape,
    PagedSequences,
)

MAX_SCORES = 1 << 22  # of one head at a time, which bounds the memory of a long context
MAX_GATHERED_TOKENS = 1 << 15


class PaddedBatch(NamedTuple):
    """Sequences that are attended to as one padded batch."""

    queries: Tensor  # [sequences, queries]: indices into the step's tokens
    slots: Tensor  # [sequences, keys]
    visible: Tensor  # [sequences, 1, queries, keys]


class TorchAttention(AttentionBackend):
    name = "torch"
    captures_decodes = captures_extends = False

    def __init__(self, shape: AttentionShape) -> None:
        self._shape = shape
        self._scale = shape.scale or shape.width**-0.5

    def plan(self, metadata: AttentionMetadata) -> Attend:
        return partial(_attend, self._groups(metadata), self._scale, self._shape.cap)

    def _groups(self, metadata: AttentionMetadata) -> list[PaddedBatch]:
        host, device, decodes = metadata.host, metadata.device, metadata.decodes
        lengths, starts = host.lengths.tolist(), host.query_starts.tolist()
        by_size: dict[int, list[int]] = {}
        for index in range(decodes):  # padding at most doubles the work
            by_size.setdefault(lengths[index].bit_length(), []).append(index)
        groups = []
        for bits, members in by_size.items():
            most = max(1, MAX_GATHERED_TOKENS >> bits)
            groups += [self._group(device, members[i : i + most], 0, 1) for i in range(0, len(members), most)]
        for index in range(decodes, decodes + metadata.extends):
            count, most = starts[index + 1] - starts[index], max(1, MAX_SCORES // lengths[index])
            groups += [self._group(device, [index], i, min(i + most, count)) for i in range(0, count, most)]
        return groups

    def _group(
        self, sequences: PagedSequences[Tensor], members: list[int], first: int, end: int
    ) -> PaddedBatch:
        device, size = sequences.lengths.device, self._shape.page_size
        chosen = torch.tensor(members, device=device)[:, None]
        queries = sequences.query_starts[chosen] + torch.arange(first, end, device=device)
        positions = sequences.lengths[chosen] - (sequences.query_starts[chosen + 1] - queries)
        earliest = torch.zeros_like(positions)
        if window := self._shape.window:
            earliest = (
                positions // window * window if self._shape.chunked else (positions - window + 1).relu()
            )
        keys = torch.arange(int(earliest.min()), int(positions.max()) + 1, device=device)
        # Padding repeats a real key, because other memory may hold NaNs that no mask removes.
        clamped = keys.clamp(earliest[:, :1], positions[:, -1:])
        slots = (
            sequences.pages[sequences.page_starts[chosen] + clamped // size].long() * size + clamped % size
        )
        return PaddedBatch(
            queries, slots, ((keys >= earliest[..., None]) & (keys <= positions[..., None]))[:, None]
        )


def _attend(
    groups: list[PaddedBatch],
    scale: float,
    cap: float,
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    out = q.new_empty(q.shape)
    kv_heads, width = keys.shape[2:]
    for queries, slots, visible in groups:
        k, v = (
            read_rows(cache.flatten(0, 1), slots.flatten(), q.dtype).unflatten(0, slots.shape).transpose(1, 2)
            for cache in (keys, values)
        )
        softmax = partial(_softmax, k, v, visible, scale, cap, sinks)
        if queries.shape[1] == 1:  # the heads that share a KV head act as its queries
            grouped = q[queries[:, 0]].view(len(queries), kv_heads, -1, width)
            out[queries[:, 0]] = softmax(grouped).flatten(1, 2)
        else:
            out[queries] = softmax(q[queries].transpose(1, 2)).transpose(1, 2)
    return out


def _softmax(
    k: Tensor, v: Tensor, visible: Tensor, scale: float, cap: float, sinks: Tensor | None, q: Tensor
) -> Tensor:
    """q, k and v are [sequences, heads or kv_heads, queries or keys, width]."""
    if not cap and sinks is None:
        return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores).where(visible, -torch.inf)
    out = scores.softmax(-1) @ v
    if sinks is not None:
        out *= (scores.logsumexp(-1, keepdim=True) - sinks.view(q.shape[1], -1, 1)).sigmoid()
    return out.to(q.dtype)
