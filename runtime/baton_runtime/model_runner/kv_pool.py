"""The KV pool: the device memory behind the pages, and copies between it and staging slots."""

from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_cache.spec import CacheLayout
from baton_runtime.layers.forward_batch import LayerCache
from baton_runtime.model_runner.devices import upload
from baton_runtime.protocol.worker_info import KVRegion

# One GPU program copies one row, and a layer's state has up to a million values.
MAX_STATE_ROW = 4096


def _format(region: KVRegion) -> tuple[object, ...]:
    return region.name, region.heads, region.width, region.dtype


def _allocations(regions: tuple[KVRegion, ...]) -> dict[tuple[object, ...], KVRegion]:
    """The deepest region of each format. A page is in one cache group at a time, so the others share it."""
    return {_format(region): region for region in sorted(regions, key=lambda region: region.shape[0])}


def page_token_bytes(regions: tuple[KVRegion, ...]) -> int:
    """The memory that a page takes for each of its tokens."""
    return sum(region.token_bytes for region in _allocations(regions).values() if not region.is_state)


def state_bytes(regions: tuple[KVRegion, ...]) -> int:
    """The memory of one state slot."""
    return sum(region.token_bytes for region in regions if region.is_state)


def _slots(pages: list[int], page_size: int, start: int, end: int) -> NDArray[np.int64]:
    """Where the positions [start, end) lie in a layer's memory."""
    touched = np.array(pages[start // page_size : (end - 1) // page_size + 1], dtype=np.int64)
    return (touched[:, None] * page_size + np.arange(page_size)).ravel()[start % page_size :][: end - start]


class PoolRows(NamedTuple):
    """One of the pool's tensors, as the rows that a kernel copies. A slot is a page or a state slot."""

    rows: Tensor  # [1, rows, width]
    offsets: Tensor  # the numbers of the first slot's rows, in all layers
    stride: int  # from a slot's rows to the next one's

    @property
    def width(self) -> int:
        return self.rows.shape[2]

    @property
    def slot_bytes(self) -> int:
        return len(self.offsets) * self.width * self.rows.itemsize

    def numbers(self, slots: Tensor) -> Tensor:
        """Of the rows of these slots, one slot after another."""
        return torch.add(self.offsets, slots[:, None], alpha=self.stride).view(-1)


class KVPool:
    """`layers` has each region's tensors of [pages, page_size, heads, width], by cache group and name.

    A state's region has a page of one token for each state slot.

    Packed, a run of tokens is each part's [layers, tokens, heads, width] in turn, whatever the page size. A
    part is some layers and heads of a region, and by default the parts are the regions that have pages. A
    part of a state has one token, whatever the run.
    """

    def __init__(
        self,
        regions: tuple[KVRegion, ...],
        pages: int,
        page_size: int,
        device: torch.device,
        kernels: Kernels,
        states: int = 0,
    ) -> None:
        self.kernels = kernels
        self.regions, self.page_size, self.device = regions, page_size, device
        self._paged = tuple(region for region in regions if not region.is_state)
        self.token_bytes = sum(region.token_bytes for region in self._paged)  # of a token in every group
        self.scratch_page = pages  # one more than the scheduler has, for padding
        self.scratch_slot, self._scratch_state = pages * page_size, states
        # GPU kernels read whole tiles, which must not hold NaNs. The CPU's memory stays untouched until used.
        create, allocated = torch.zeros if device.type == "cuda" else torch.empty, {}
        for key, region in _allocations(regions).items():
            (layers, heads, width), dtype = region.shape, getattr(torch, region.dtype)
            slots = (states + 2, 1) if region.is_state else (pages + 1, page_size)
            allocated[key] = create(layers, *slots, heads, width, dtype=dtype, device=device)
            if region.is_state:
                allocated[key][:, states:] = 0  # see `zero_state_slot`
        self.bytes = sum(tensor.nbytes for tensor in allocated.values())
        self.layers: dict[tuple[int, str], tuple[Tensor, ...]] = {}
        self._memory: dict[tuple[int, str], tuple[KVRegion, Tensor]] = {}
        for region in regions:
            memory = allocated[_format(region)][: region.shape[0]]
            self.layers[region.group, region.name] = memory.unbind()
            # Torch cannot copy FP8 by index.
            raw = memory.view(torch.uint8) if memory.dtype.itemsize == 1 else memory
            self._memory[region.group, region.name] = region, raw

    def layer_caches(self, layout: CacheLayout, layers: range) -> list[LayerCache]:
        """For the layers of the pipeline stage whose regions the pool has."""
        caches = []
        for group, index in layout.layers[layers.start : layers.stop]:
            names = [tensor.name for tensor in layout.groups[group].tensors]
            first = self._memory[group, names[0]][0].layers[0]
            caches.append(LayerCache(group, tuple(self.layers[group, name][index - first] for name in names)))
        return caches

    def rows_of(self, is_state: bool) -> list[PoolRows]:
        """All the memory of the pages or of the states, whichever cache group has it."""
        found = []
        for region in _allocations(self.regions).values():
            if region.is_state == is_state:
                memory, (layers, heads, width) = self._memory[region.group, region.name][1], region.shape
                row = gcd(width, MAX_STATE_ROW) if is_state else heads * width  # as for `pack`
                stride = memory.shape[2] * heads * width // row
                offsets = np.arange(layers)[:, None] * memory.shape[1] * stride + np.arange(stride)
                found.append(
                    PoolRows(
                        memory.view(1, -1, row), torch.tensor(offsets.ravel(), device=self.device), stride
                    )
                )
        return found

    def warm_up(self, cache_groups: int) -> None:
        """Compile the kernels of `pack` and `unpack`."""
        pages = [[self.scratch_page]] * cache_groups + [[self._scratch_state]]
        for region in self.regions:
            part = replace(region, layers=(region.layers[0], region.layers[0] + 1))
            packed = torch.empty(part.token_bytes, dtype=torch.uint8, device=self.device)
            for copy in (self.pack, self.unpack):
                copy(pages, 0, 1, packed, (part,))

    def pack(
        self,
        pages: Sequence[list[int]],
        start: int,
        end: int,
        packed: Tensor,
        parts: tuple[KVRegion, ...] = (),
    ) -> Tensor:
        """Gather positions [start, end) of a request with these pages, by group, into the bytes `packed`.

        This and `unpack` return each part's checksum, in the host's memory. On a GPU they only start the
        work, on the current stream, so wait for that before reading the checksums.
        """
        near = packed if packed.device == self.device else torch.empty_like(packed, device=self.device)
        checksums = self._copy(pages, start, end, near, parts or self._paged, into_pool=False)
        if near is not packed:
            packed.copy_(near, non_blocking=True)
        return checksums

    def unpack(
        self,
        pages: Sequence[list[int]],
        start: int,
        end: int,
        packed: Tensor,
        parts: tuple[KVRegion, ...] = (),
    ) -> Tensor:
        near = packed.to(self.device, non_blocking=True)
        return self._copy(pages, start, end, near, parts or self._paged, into_pool=True)

    def _copy(
        self,
        pages: Sequence[list[int]],
        start: int,
        end: int,
        packed: Tensor,
        parts: tuple[KVRegion, ...],
        into_pool: bool,
    ) -> Tensor:
        uploaded: dict[tuple[int, ...], Tensor] = {}  # keys and values have the same rows
        pieces = packed.split([part.bytes_for(end - start) for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            region, memory = self._memory[part.group, part.name]
            low, high = (layer - region.layers[0] for layer in part.layers)
            first, last = (head - region.heads[0] for head in part.heads)
            # The kernel copies whole rows, so cut a token into the widest that the part does not split.
            size, heads = memory.shape[2:4]
            row = gcd(part.width, MAX_STATE_ROW) if part.is_state else gcd(heads, first, last) * part.width
            per_token, first, last = (count * part.width // row for count in (heads, first, last))
            if (rows := uploaded.get(key := (part.group, per_token, first, last))) is None:
                slots = _slots(pages[part.group], size, *((0, 1) if part.is_state else (start, end)))
                numbers = slots[:, None] * per_token + np.arange(first, last)
                rows = uploaded[key] = upload(numbers.ravel(), self.device)
            self.kernels.copy_slots(
                memory[low:high].view(high - low, -1, row),
                rows,
                piece.view(memory.dtype).view(high - low, len(rows), -1),
                into_pool,
            )
        return torch.stack([self.kernels.checksum(piece) for piece in pieces]).to("cpu", non_blocking=True)
