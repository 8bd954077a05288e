"""The launches of `kernels.attention.paged` for one cache group: its tiles, and its work on the device."""

import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention import paged
from baton_runtime.kernels.launching import launch_options, processors, shared_bytes
from baton_runtime.layers.attention.interface import AttentionOperands, AttentionShape
from baton_runtime.layers.attention.work import Division, Work

PARTS_BYTES, MOST_PARTS = 48 << 20, 8192  # of the partial results of one launch
SHARED_ROWS, PROMPT_ROWS = 64, 128  # the most in an item
SPANS = 4  # entries before the table


class AttentionTile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    transposed: bool = False
    per_processor: int = 2  # so many programs keep one busy


class DeviceWork(NamedTuple):
    spans: Tensor  # 0, the end of the items of single sequences, and that of the shared ones
    table: Tensor
    items: Tensor

    @property
    def capacity(self) -> int:
        return self.table.shape[1]

    @staticmethod
    def size(queries: int, items: int) -> int:
        size: int = SPANS + col.QUERY_COLUMNS * queries + col.ITEM_COLUMNS.value * items
        return size

    @classmethod
    def within(cls, memory: Tensor, capacity: int) -> "DeviceWork":
        end = SPANS + col.QUERY_COLUMNS * capacity
        return cls(memory[:SPANS], memory[SPANS:end].view(-1, capacity), memory[end:])


class WorkBuffer:
    """A graph finds its work where it did, since the places depend only on the table's capacity."""

    def __init__(self, queries: int, items: int, device: torch.device) -> None:
        self._host = torch.zeros(
            DeviceWork.size(queries, items), dtype=torch.int32, pin_memory=device.type == "cuda"
        )
        self._device = self._host.to(device)

    def upload(self, work: Work, capacity: int) -> None:
        """The last upload must have reached the device. Unused queries have no parts."""
        host, count, end = self._host.numpy(), len(work.items), SPANS + col.QUERY_COLUMNS * capacity
        host[1:3] = count - work.shared, count
        table, used = host[SPANS:end].reshape(-1, capacity), work.table.shape[1]
        table[:, :used], table[:, used:] = work.table, 0
        host[end : (size := end + work.items.size)] = work.items.ravel()
        self._device[:size].copy_(self._host[:size], non_blocking=True)

    def on_device(self, capacity: int) -> DeviceWork:
        return DeviceWork.within(self._device, capacity)


class PagedLauncher:
    """Tiles are sized for 16-bit heads of 128 values, or latents of 512, in Hopper's shared memory."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.device, self.options = shape, device, launch_options(device)
        self.group, self.processors, mla = shape.heads // shape.kv_heads, processors(device), shape.mla
        self._width, halved = mla.rank if mla else shape.width, shared_bytes(device) < 160 << 10
        self._shrink = max(
            1, (paged.padded(self._width) * dtype.itemsize << halved) // (1024 if mla else 256)
        )
        self._lanes = self._fit(32) if mla else 16
        self._part_shape = shape.heads, self._width + self._lanes + col.PEAK_COLUMNS.value
        self.prompt_tile = self._tile(PROMPT_ROWS)
        self._constants = {
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "WIDTH": self._width,
            "PAGE_SIZE": shape.page_size,
            "WINDOW": shape.window,
            "CHUNKED": shape.chunked,
            "SCALE": shape.scale or shape.width**-0.5,
            "CAP": shape.cap,
        }

    def division(self, sequences: int, queries: int = 1) -> Division:
        """For a launch with room for so many `sequences`, each with so many `queries`."""
        own, shared = self._tile(min(queries * self.group, SHARED_ROWS)), self._tile(SHARED_ROWS)
        items = triton.cdiv(min(2, own.per_processor) * self.processors, self.shape.kv_heads)
        parts = min(MOST_PARTS, PARTS_BYTES // (4 * math.prod(self._part_shape)))
        return Division(self.shape, own.rows, shared.rows, items, max(sequences * queries, parts))

    def attend_prompts(self, operands: AttentionOperands, work: DeviceWork, pages: Tensor) -> None:
        tiles = triton.cdiv(work.capacity * self.group, self.prompt_tile.rows)
        self._launch(operands, work, pages, self.prompt_tile, tiles * self.shape.kv_heads + self.processors)

    def attend_decodes(
        self, operands: AttentionOperands, work: DeviceWork, pages: Tensor, division: Division, shares: bool
    ) -> Tensor:
        """Without `shares`, the work has no shared items."""
        parts = torch.empty(division.parts, *self._part_shape, dtype=torch.float32, device=self.device)
        self._attend_parts(operands, work, pages, parts, division, shares)
        # Few queries have many parts each, and need many programs.
        values, at_once = (256, 12) if work.capacity <= 16 else (1024, 4)
        heads = max(1, values // paged.padded(self._width))
        paged.merge[(work.capacity, triton.cdiv(self.shape.heads, heads))](
            operands.out, operands.sinks, parts, work.table, work.capacity, self.shape.heads, self._width,
            self._lanes, heads, at_once, num_warps=4 if max(values, self._width) > 256 else 2, **self.options,
        )  # fmt: skip
        return operands.out

    def _attend_parts(
        self,
        operands: AttentionOperands,
        work: DeviceWork,
        pages: Tensor,
        parts: Tensor,
        division: Division,
        shares: bool,
    ) -> None:
        own, shared = self._tile(division.own_rows, work.capacity), self._tile(division.shared_rows)
        programs = (work.capacity * triton.cdiv(self.group, own.rows) + division.items) * self.shape.kv_heads
        if self.shape.deterministic:  # there may be many more items, which a second wave would hold up
            programs = own.per_processor * self.processors
        self._launch(operands, work, pages, own, programs, parts=parts)
        if shares:
            self._launch(
                operands, work, pages, shared, shared.per_processor * self.processors, parts, shared=True
            )

    def _launch(
        self,
        operands: AttentionOperands,
        work: DeviceWork,
        pages: Tensor,
        tile: AttentionTile,
        programs: int,
        parts: Tensor | None = None,
        *,
        redo: Tensor | None = None,
        shared: bool = False,
    ) -> None:
        """The `shared` items run beside the others, which must be the launch just before."""
        mla = self.shape.mla
        paged.attend[(programs,)](
            *operands, parts, redo, work.spans[shared:], work.table, work.items, pages, work.capacity,
            operands.queries.stride(0), NOPE=mla.nope if mla else 0, ROTARY=mla.rotary if mla else 0,
            LANES=self._lanes, BLOCK_ROWS=tile.rows, BLOCK_KEYS=tile.keys, TRANSPOSED=tile.transposed,
            DETERMINISTIC=self.shape.deterministic, BESIDE=shared, num_warps=tile.warps,
            num_stages=tile.stages, **self._constants, **self.options,
        )  # fmt: skip

    def _tile(self, rows: int, queries: int = 0) -> AttentionTile:
        """For items with up to so many `rows`. Many `queries` are better off with small programs."""
        if self.shape.mla:
            if self.group <= 16 or self._shrink > 1:
                return AttentionTile(16, self._fit(32), 4, 3, transposed=True)
            return AttentionTile(32, 32, 8, 4, transposed=True, per_processor=1)
        if rows > SHARED_ROWS:
            return AttentionTile(self._fit(128), self._fit(64), 8, 3, per_processor=1)
        if rows > 16:
            return AttentionTile(min(self._fit(64), triton.next_power_of_2(rows)), self._fit(64), 4, 3)
        if queries * self.shape.kv_heads > 2 * self.processors:
            return AttentionTile(16, self._fit(32), 2, 3, per_processor=4)
        return AttentionTile(16, self._fit(64), 4, 3)

    def _fit(self, size: int) -> int:
        return max(16, size // self._shrink)
