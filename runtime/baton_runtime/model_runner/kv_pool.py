"""The memory behind the KV pages."""

from math import gcd

import numpy as np
import torch
from torch import Tensor

from baton_runtime.kernels.reference import Kernels
from baton_runtime.protocol.messages import KVRegion


def token_bytes(regions: tuple[KVRegion, ...]) -> int:
    return sum(region.token_bytes for region in regions)


class KVPool:
    """One tensor of [layers, pages, page_size, heads, width] for each region.

    Packed, a run of tokens is each part's [layers, tokens, heads, width] in turn, whatever the page size. A
    part is some layers and heads of a region, and by default the parts are the regions.
    """

    def __init__(
        self,
        regions: tuple[KVRegion, ...],
        pages: int,
        page_size: int,
        device: torch.device,
        kernels: Kernels,
    ) -> None:
        self._kernels = kernels
        self.regions, self.page_size, self.device = regions, page_size, device
        self.token_bytes = token_bytes(regions)
        self.scratch_page = pages  # one more than the scheduler has, for padding
        # GPU kernels read whole tiles, which must not hold NaNs. The CPU's memory stays untouched until used.
        create = torch.zeros if device.type == "cuda" else torch.empty
        self.layers: dict[str, tuple[Tensor, ...]] = {}
        self._memory: dict[str, tuple[KVRegion, Tensor]] = {}
        for region in regions:
            layers, heads, width = region.shape
            dtype = getattr(torch, region.dtype)
            memory = create(layers, pages + 1, page_size, heads, width, dtype=dtype, device=device)
            self.layers[region.name] = memory.unbind()
            # Torch cannot copy FP8 by index.
            self._memory[region.name] = region, memory.view(torch.uint8) if dtype.itemsize == 1 else memory

    def pack(
        self, pages: list[int], start: int, end: int, packed: Tensor, parts: tuple[KVRegion, ...] = ()
    ) -> Tensor:
        """Gather positions [start, end) of a request with these pages into the bytes `packed`.

        This and `unpack` return each part's checksum, in the host's memory. On a GPU they only start the
        work, on the current stream, so wait for that before reading the checksums.
        """
        near = packed if packed.device == self.device else torch.empty_like(packed, device=self.device)
        checksums = self._copy(pages, start, end, near, parts or self.regions, into_pool=False)
        if near is not packed:
            packed.copy_(near, non_blocking=True)
        return checksums

    def unpack(
        self, pages: list[int], start: int, end: int, packed: Tensor, parts: tuple[KVRegion, ...] = ()
    ) -> Tensor:
        near = packed.to(self.device, non_blocking=True)
        return self._copy(pages, start, end, near, parts or self.regions, into_pool=True)

    def _copy(
        self,
        pages: list[int],
        start: int,
        end: int,
        packed: Tensor,
        parts: tuple[KVRegion, ...],
        into_pool: bool,
    ) -> Tensor:
        size, tokens = self.page_size, end - start
        touched = np.array(pages[start // size : (end - 1) // size + 1], dtype=np.int64)
        slots = (touched[:, None] * size + np.arange(size)).ravel()[start % size :][:tokens]
        uploaded: dict[tuple[int, int, int], Tensor] = {}  # keys and values have the same rows
        pieces = packed.split([tokens * part.token_bytes for part in parts])
        for part, piece in zip(parts, pieces, strict=True):
            region, memory = self._memory[part.name]
            low, high = (layer - region.layers[0] for layer in part.layers)
            first, last = (head - region.heads[0] for head in part.heads)
            # The kernel copies whole rows, so cut a token into the widest that the part does not split.
            heads = memory.shape[3]
            row = gcd(heads, first, last)
            if (rows := uploaded.get((heads, first, last))) is None:
                numbers = slots[:, None] * (heads // row) + np.arange(first // row, last // row)
                rows = uploaded[heads, first, last] = self._upload(torch.from_numpy(numbers.ravel()))
            self._kernels.copy_slots(
                memory[low:high].view(high - low, -1, row * part.width),
                rows,
                piece.view(memory.dtype).view(high - low, len(rows), -1),
                into_pool,
            )
        return torch.stack([self._kernels.checksum(piece) for piece in pieces]).to("cpu", non_blocking=True)

    def _upload(self, rows: Tensor) -> Tensor:
        return rows.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else rows
