"""The Triton attention backend's two halves: one for queries that are few, and one for prompts."""

from functools import cache

import numpy as np
import torch
import triton

from baton_runtime.layers.attention.hopper import launcher_for
from baton_runtime.layers.attention.interface import AttendInto, AttentionMetadata, AttentionShape, Queries
from baton_runtime.layers.attention.launcher import WorkBuffer
from baton_runtime.layers.attention.work import divide_decodes, divide_prompts


class TritonDecode:
    """Cuts the keys into parts that fill the GPU, and reads once those that sequences share."""

    name = "triton"
    in_mixed_graphs = True

    def __init__(
        self, shape: AttentionShape, dtype: torch.dtype, device: torch.device, extra_queries: int = 0
    ) -> None:
        self._launcher, most = launcher_for(shape, dtype, device), shape.max_sequences + extra_queries
        self._division = cache(self._launcher.division)
        division = self._division(most)
        self._buffer = WorkBuffer(
            most, division.parts * triton.cdiv(division.group, division.own_rows), device
        )

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        host, count = metadata.host, metadata.decodes
        tokens = host.query_starts[:count]
        queries = Queries(tokens, tokens, host.lengths[:count] - 1, host.page_starts[:count])
        return self.plan_queries(metadata, queries, len(host.lengths) if metadata.graph else count)

    def plan_queries(self, metadata: AttentionMetadata, queries: Queries, capacity: int) -> AttendInto:
        """A graph has room for `capacity` of them."""
        division = self._division(capacity)
        self._buffer.upload(work := divide_decodes(division, queries, metadata.host.pages), capacity)
        shares = capacity > 1 and division.can_share if metadata.graph else work.shared > 0
        return lambda operands: self._launcher.attend_decodes(
            operands, self._buffer.on_device(capacity), metadata.device.pages, division, shares
        )


class TritonExtend:
    """A program takes a tile of a prompt's queries through all their keys."""

    name = "triton"
    in_mixed_graphs = True

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._launcher = launcher = launcher_for(shape, dtype, device)
        tokens = shape.max_tokens + shape.max_sequences
        self._buffer = WorkBuffer(
            tokens, tokens * launcher.group // launcher.prompt_tile.rows + shape.max_sequences, device
        )

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        launcher, host, first, capacity = self._launcher, metadata.host, metadata.decodes, metadata.tokens
        members = np.arange(first, first + metadata.extends, dtype=np.int32)
        counts, rows = np.diff(host.query_starts)[members], launcher.prompt_tile.rows
        self._buffer.upload(divide_prompts(launcher.shape, Queries.of(host, members), counts, rows), capacity)
        return lambda operands: launcher.attend_prompts(
            operands, self._buffer.on_device(capacity), metadata.device.pages
        )
