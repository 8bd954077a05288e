"""The memory behind the KV pages."""

import numpy as np
import torch
from torch import Tensor

from baton_runtime.kernels.plain import Kernels
from baton_runtime.protocol import Region


def _shape(region: Region) -> tuple[int, int, int]:
    return len(range(*region.layers)), len(range(*region.heads)), region.width


def token_bytes(regions: tuple[Region, ...]) -> int:
    return sum(int(np.prod(_shape(region))) * getattr(torch, region.dtype).itemsize for region in regions)


class KVPool:
    """One tensor of [layers, pages, page_size, heads, width] for each region.

    Packed, a run of tokens is each region's [layers, tokens, heads, width] in turn, whatever the page size.
    """

    def __init__(
        self, regions: tuple[Region, ...], pages: int, page_size: int, device: torch.device, kernels: Kernels
    ) -> None:
        self._kernels = kernels
        self.regions, self.page_size, self.device = regions, page_size, device
        self.token_bytes = token_bytes(regions)
        self.scratch_page = pages  # one more than the scheduler has, for padding
        # GPU kernels read whole tiles, which must not hold NaNs. The CPU's memory stays untouched until used.
        create = torch.zeros if device.type == "cuda" else torch.empty
        self.layers: dict[str, tuple[Tensor, ...]] = {}
        self._flat: list[Tensor] = []
        for region in regions:
            layers, heads, width = _shape(region)
            dtype = getattr(torch, region.dtype)
            memory = create(layers, pages + 1, page_size, heads, width, dtype=dtype, device=device)
            self.layers[region.name] = memory.unbind()
            self._flat.append(memory.view(layers, -1, heads * width))

    def pack(self, pages: list[int], start: int, end: int, packed: Tensor) -> None:
        """Gather positions [start, end) of a request with these pages into the bytes `packed`."""
        near = packed if packed.device == self.device else torch.empty_like(packed, device=self.device)
        self._copy(pages, start, end, near, into_pool=False)
        if near is not packed:
            packed.copy_(near)

    def unpack(self, pages: list[int], start: int, end: int, packed: Tensor) -> None:
        self._copy(pages, start, end, packed.to(self.device), into_pool=True)

    def _copy(self, pages: list[int], start: int, end: int, packed: Tensor, into_pool: bool) -> None:
        size, tokens = self.page_size, end - start
        touched = np.array(pages[start // size : (end - 1) // size + 1], dtype=np.int64)
        slots = torch.from_numpy((touched[:, None] * size + np.arange(size)).ravel()[start % size :][:tokens])
        parts = packed.split([len(flat) * tokens * flat.shape[2] * flat.itemsize for flat in self._flat])
        for flat, part in zip(self._flat, parts, strict=True):
            self._kernels.copy_slots(
                flat, slots, part.view(flat.dtype).view(len(flat), tokens, -1), into_pool
            )
