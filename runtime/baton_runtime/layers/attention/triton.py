"""The Triton attention backend's two halves: one for queries that are few, and one for prompts."""

import numpy as np
import torch
import triton
from torch import Tensor

from baton_runtime.layers.attention.interface import (
    AttendInto,
    AttentionMetadata,
    AttentionShape,
    Operands,
    Queries,
)
from baton_runtime.layers.attention.launcher import AttentionTile, DeviceWork, PagedLauncher, WorkBuffer
from baton_runtime.layers.attention.work import divide_decodes, divide_prompts

SHARED_ROWS, PROMPT_ROWS = 64, 128


class TritonDecode:
    """Cuts the keys into parts that fill the GPU, and reads once those that sequences share."""

    name = "triton"
    in_mixed_graphs = True

    def __init__(
        self, shape: AttentionShape, dtype: torch.dtype, device: torch.device, extra_queries: int = 0
    ) -> None:
        self._launcher = launcher = PagedLauncher(shape, dtype, device)
        self._shared_tile, own = launcher.tile(SHARED_ROWS), launcher.tile(launcher.group)
        most = shape.max_sequences + extra_queries
        items = (launcher.division(most, own, own).parts + most) * triton.cdiv(launcher.group, own.rows)
        self._buffer = WorkBuffer(most, items, device)

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        host, count = metadata.host, metadata.decodes
        tokens = host.query_starts[:count]
        queries = Queries(tokens, tokens, host.lengths[:count] - 1, host.page_starts[:count])
        return self.plan_queries(metadata, queries, len(host.lengths) if metadata.graph else count)

    def plan_queries(self, metadata: AttentionMetadata, queries: Queries, capacity: int) -> AttendInto:
        """A graph has room for `capacity` of them."""
        launcher, kv_heads, shared = self._launcher, self._launcher.shape.kv_heads, self._shared_tile
        own = launcher.tile(launcher.group, capacity * kv_heads)
        division = launcher.division(capacity, own, shared)
        work = divide_decodes(division, queries, metadata.host.pages)
        self._buffer.upload(work, capacity)
        may_share = capacity > 1 and division.can_share if metadata.graph else work.shared

        def attend(operands: Operands) -> None:
            on_device, pages, parts = (
                self._buffer.on_device(capacity),
                metadata.device.pages,
                launcher.new_parts(division),
            )
            programs = (capacity * triton.cdiv(launcher.group, own.rows) + division.items) * kv_heads
            launcher.attend(operands, on_device, pages, own, programs, parts=parts)
            if may_share:
                programs = shared.per_processor * launcher.processors
                launcher.attend(operands, on_device, pages, shared, programs, parts=parts, shared=True)
            launcher.merge(operands.out, parts, on_device)

        return attend


class TritonExtend:
    """A program takes a tile of a prompt's queries through all their keys."""

    name = "triton"
    in_mixed_graphs = True

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._launcher = launcher = PagedLauncher(shape, dtype, device)
        self._tile, tokens = self._choose_tile(), shape.max_tokens + shape.max_sequences
        self._most_items = tokens * launcher.group // self._tile.rows + shape.max_sequences
        self._buffer = WorkBuffer(tokens, self._most_items, device)

    def _choose_tile(self) -> AttentionTile:
        return self._launcher.tile(PROMPT_ROWS)

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        host, members = (
            metadata.host,
            np.arange(metadata.decodes, metadata.decodes + metadata.extends, dtype=np.int32),
        )
        counts, capacity = np.diff(host.query_starts)[members], metadata.tokens
        work = divide_prompts(self._launcher.shape, Queries.of(host, members), counts, self._tile.rows)
        self._buffer.upload(work, capacity)
        return lambda operands: self._attend(
            operands, self._buffer.on_device(capacity), metadata.device.pages
        )

    def _attend(self, operands: Operands, work: DeviceWork, pages: Tensor) -> None:
        launcher = self._launcher
        tiles = triton.cdiv(work.table.shape[1] * launcher.group, self._tile.rows)
        launcher.attend(
            operands, work, pages, self._tile, tiles * launcher.shape.kv_heads + launcher.processors
        )
