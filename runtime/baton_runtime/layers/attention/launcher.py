"""The launches of `kernels.attention.paged` for one cache group: its tiles, and its work on the device."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.attention import columns as col
from baton_runtime.kernels.attention import paged
from baton_runtime.kernels.launching import launch_options, processors, shared_bytes
from baton_runtime.layers.attention.interface import AttentionShape, Operands
from baton_runtime.layers.attention.work import Division, Work

PARTS_BYTES, MOST_PARTS = 48 << 20, 8192  # of the partial results of one launch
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
    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.device, self.options = shape, device, launch_options(device)
        self.group, self.processors, mla = shape.heads // shape.kv_heads, processors(device), shape.mla
        self._width = mla.rank if mla else shape.width
        # Tiles are sized for 16-bit heads of 128 values, or latents of 512, in Hopper's shared memory.
        head_bytes = (
            paged.padded(self._width) * dtype.itemsize * (1 if shared_bytes(device) >= 160 << 10 else 2)
        )
        self._shrink = max(1, head_bytes // (1024 if mla else 256))
        self._lanes = self._fit(32) if mla else 16
        self._part_shape = shape.heads, self._width + self._lanes + col.PEAK_COLUMNS.value
        self.constants = {
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "WIDTH": self._width,
            "PAGE_SIZE": shape.page_size,
            "WINDOW": shape.window,
            "CHUNKED": shape.chunked,
            "SCALE": shape.scale or shape.width**-0.5,
            "CAP": shape.cap,
        }

    def tile(self, rows: int, jobs: int = 0) -> AttentionTile:
        """For items with up to so many `rows`. Few `jobs` need deep pipelines to keep memory busy."""
        if self.shape.mla:
            return (
                AttentionTile(16, self._fit(32), 4, 3, True)
                if rows <= 16 or self._shrink > 1
                else AttentionTile(32, 32, 8, 4, True, 1)
            )
        if rows > 64:
            return AttentionTile(self._fit(128), self._fit(64), 8, 3, per_processor=1)
        if rows > 16:
            return AttentionTile(min(self._fit(64), triton.next_power_of_2(rows)), self._fit(64), 4, 3)
        keys, stages = (64, 3) if jobs < 8 * self.processors else (32, 3)
        return AttentionTile(16, self._fit(keys), 2, stages, per_processor=3)

    def division(self, queries: int, own: AttentionTile, shared: AttentionTile) -> Division:
        """For a launch with room for so many `queries`."""
        part_bytes = 4 * self._part_shape[0] * self._part_shape[1]
        items = triton.cdiv(own.per_processor * self.processors, self.shape.kv_heads)
        return Division(
            self.shape, own.rows, shared.rows, items, max(queries, min(MOST_PARTS, PARTS_BYTES // part_bytes))
        )

    def new_parts(self, division: Division) -> Tensor:
        return torch.empty(division.parts, *self._part_shape, dtype=torch.float32, device=self.device)

    def attend(
        self,
        operands: Operands,
        work: DeviceWork,
        pages: Tensor,
        tile: AttentionTile,
        programs: int,
        *,
        parts: Tensor | None = None,
        redo: Tensor | None = None,
        shared: bool = False,
    ) -> None:
        """The `shared` items run beside the others, which must be the launch just before."""
        mla = self.shape.mla
        paged.attend[(programs,)](
            *operands, parts, redo, work.spans[shared:], work.table, work.items, pages, work.table.shape[1],
            operands.queries.stride(0), NOPE=mla.nope if mla else 0, ROTARY=mla.rotary if mla else 0,
            LANES=self._lanes, BLOCK_ROWS=tile.rows, BLOCK_KEYS=tile.keys, TRANSPOSED=tile.transposed,
            BESIDE=shared, num_warps=tile.warps, num_stages=tile.stages, **self.constants, **self.options,
        )  # fmt: skip

    def merge(self, out: Tensor, parts: Tensor, work: DeviceWork) -> None:
        heads, capacity = max(1, 256 // paged.padded(self._width)), work.table.shape[1]
        paged.merge[(capacity, triton.cdiv(self.shape.heads, heads))](
            out, parts, work.table, capacity, self.shape.heads, self._width, self._lanes,
            heads, 12, num_warps=4 if self._width > 256 else 2, **self.options,
        )  # fmt: skip

    def _fit(self, size: int) -> int:
        return max(16, size // self._shrink)
