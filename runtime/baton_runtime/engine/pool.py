"""The memory behind the KV pages."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from baton_runtime.protocol import Region


def _shape(region: Region) -> tuple[int, int, int]:
    return len(range(*region.layers)), len(range(*region.heads)), region.width


def token_bytes(regions: tuple[Region, ...]) -> int:
    return sum(int(np.prod(_shape(region))) * getattr(torch, region.dtype).itemsize for region in regions)


class KVPool:
    """One tensor of [layers, pages, page_size, heads, width] for each region.

    Packed, a run of tokens is each region's [layers, tokens, heads, width] in turn, whatever the page size.
    """

    def __init__(self, regions: tuple[Region, ...], pages: int, page_size: int, device: torch.device) -> None:
        self.regions, self.page_size, self.device = regions, page_size, device
        self.token_bytes = token_bytes(regions)
        self.scratch_page = pages  # one more than the scheduler has, for padding
        # GPU kernels read whole tiles, which must not hold NaNs. The CPU's memory stays untouched until used.
        create = torch.zeros if device.type == "cuda" else torch.empty
        self.layers: dict[str, tuple[Tensor, ...]] = {}
        self._rows: list[Tensor] = []
        for region in regions:
            layers, heads, width = _shape(region)
            dtype = getattr(torch, region.dtype)
            memory = create(layers, pages + 1, page_size, heads, width, dtype=dtype, device=device)
            self.layers[region.name] = memory.unbind()
            rows = memory.view(layers, -1, heads * width).view(torch.uint8)
            # Indexed copies move one element at a time, so they get the widest that fits.
            self._rows.append(rows if rows.shape[2] % 8 else rows.view(torch.int64))

    def pack(self, pages: list[int], start: int, end: int, packed: Tensor) -> None:
        """Gather positions [start, end) of a request with these pages into the bytes `packed`."""
        near = packed if packed.device == self.device else torch.empty_like(packed, device=self.device)
        slots = self._slots(pages, start, end)
        for rows, part in self._parts(near, len(slots)):
            torch.index_select(rows, 1, slots, out=part)
        if near is not packed:
            packed.copy_(near)

    def unpack(self, pages: list[int], start: int, end: int, packed: Tensor) -> None:
        slots = self._slots(pages, start, end)
        for rows, part in self._parts(packed.to(self.device), len(slots)):
            rows.index_copy_(1, slots, part)

    def _slots(self, pages: list[int], start: int, end: int) -> Tensor:
        size = self.page_size
        touched = np.array(pages[start // size : (end - 1) // size + 1], dtype=np.int64)
        slots = (touched[:, None] * size + np.arange(size)).ravel()[start % size :][: end - start]
        return torch.from_numpy(slots).to(self.device)

    def _parts(self, packed: Tensor, tokens: int) -> Iterator[tuple[Tensor, Tensor]]:
        sizes = [len(rows) * tokens * rows.shape[2] * rows.itemsize for rows in self._rows]
        for rows, part in zip(self._rows, packed.split(sizes), strict=True):
            yield rows, part.view(rows.dtype).view(len(rows), tokens, -1)
