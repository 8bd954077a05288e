"""The Triton attention backend: its kernels' metadata and tiles."""

from functools import cache

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels.attention import paged
from baton_runtime.kernels.launching import launch_options, processors, shared_bytes
from baton_runtime.layers.attention.interface import AttendInto, AttentionMetadata, AttentionShape

PART_KEYS = 64  # a part of a decode is a multiple of this
PARTS_PER_PROCESSOR = 2
EXTEND_TILE = {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3}


def decode_tile(programs_per_sm: float) -> dict[str, int]:
    """Few programs a processor need deep pipelines to keep memory busy; many are better off small."""
    block, stages = (64, 5) if programs_per_sm < 2 else (64, 3) if programs_per_sm < 8 else (32, 3)
    return {"BLOCK_KEYS": block, "num_warps": 2, "num_stages": stages}


@cache  # it asks the driver, and the attention of draft tokens calls it for each layer
def tile_shrink(head_bytes: int, device: torch.device) -> int:
    """By how much tiles must have fewer rows. They are sized for heads of 256 bytes, in 96 KiB."""
    return max(1, head_bytes * (1 if shared_bytes(device) >= 96 << 10 else 2) // 256)


class _TritonKernel:
    name = "triton"
    in_mixed_graphs = True

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self._shape, self._launch = shape, launch_options(device)
        self._processors = processors(device)
        self._spare_parts = max(1, PARTS_PER_PROCESSOR * self._processors // shape.kv_heads)
        self._block_width = max(16, triton.next_power_of_2(shape.width))
        self._shrink = tile_shrink(self._block_width * dtype.itemsize, device)
        self._constants = {
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "WIDTH": shape.width,
            "PAGE_SIZE": shape.page_size,
            "WINDOW": shape.window,
            "CHUNKED": shape.chunked,
            "SCALE": shape.scale or shape.width**-0.5,
            "CAP": shape.cap,
            "BLOCK_WIDTH": self._block_width,
        }
        size = 5 * (shape.max_sequences + self._spare_parts) + shape.max_tokens
        self._work = torch.zeros(size, dtype=torch.int32, device=device)
        self._host_work = torch.zeros(size, dtype=torch.int32, pin_memory=on_gpu)

    def _blank_work(self, size: int) -> NDArray[np.int32]:
        work: NDArray[np.int32] = self._host_work.numpy()[:size]
        work[:] = 0
        return work

    def _upload(self, size: int) -> None:
        self._work[:size].copy_(self._host_work[:size], non_blocking=True)

    def _fit(self, tile: dict[str, int]) -> dict[str, int]:
        return {key: max(16, n // self._shrink) if key.startswith("BLOCK") else n for key, n in tile.items()}


class TritonDecode(_TritonKernel):
    """Cuts the keys into parts of equal length, so that few or uneven sequences still fill the GPU."""

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        shape, sequences = self._shape, metadata.device
        capacity = len(sequences.lengths) if metadata.graph else metadata.decodes
        parts = capacity + self._spare_parts
        self._split(metadata.host.lengths[: metadata.decodes], capacity, parts)

        def attend(q: Tensor, keys: Tensor, values: Tensor, out: Tensor) -> None:
            tile = self._fit(decode_tile(capacity * shape.kv_heads / self._processors))
            outs = q.new_empty(parts, shape.heads, shape.width, dtype=torch.float32)
            scores = outs.new_empty(parts, shape.heads)
            paged.decode[(parts * shape.kv_heads,)](
                q, keys, values, out, outs, scores, self._work,
                sequences.page_starts, sequences.lengths, sequences.pages, q.stride(0),
                BLOCK_HEADS=max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)),
                **self._constants, **tile, **self._launch,
            )  # fmt: skip
            heads, at_once = (1, 32) if capacity <= 8 else (8, 4)
            paged.merge[(capacity, triton.cdiv(shape.heads, heads))](
                out, outs, scores, self._work[4 * parts :],
                shape.heads, shape.width, self._block_width, heads, at_once, **self._launch,
            )  # fmt: skip

        return attend

    def _split(self, lengths: NDArray[np.int32], capacity: int, parts: int) -> None:
        """Upload a row for each part, unused ones included, and then where each sequence's rows start."""
        seen = lengths
        if window := self._shape.window:
            seen = (lengths - 1) % window + 1 if self._shape.chunked else np.minimum(lengths, window)
        size = max(1, -(-int(seen.sum()) // (self._spare_parts * PART_KEYS))) * PART_KEYS
        counts = -(-seen // size)
        ends = counts.cumsum()
        owners = np.arange(len(lengths)).repeat(counts)
        begins = (lengths - seen - (ends - counts) * size)[owners] + np.arange(len(owners)) * size
        work = self._blank_work(4 * parts + capacity + 1)
        rows = work[: 4 * len(owners)].reshape(-1, 4)
        rows[:, 0], rows[:, 1] = owners, begins
        rows[:, 2], rows[:, 3] = np.minimum(begins + size, lengths[owners]), counts[owners] == 1
        work[4 * parts + 1 :][: len(ends)] = ends
        self._upload(len(work))


class TritonExtend(_TritonKernel):
    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        tile, sequences = self._fit(EXTEND_TILE), metadata.device
        step, starts = tile["BLOCK_QUERIES"], metadata.host.query_starts.tolist()
        tiles = [
            (sequence, row, min(row + step, starts[sequence + 1] - starts[sequence]))
            for sequence in range(metadata.decodes, metadata.decodes + metadata.extends)
            for row in range(0, starts[sequence + 1] - starts[sequence], step)
        ]
        capacity = metadata.tokens // step + len(sequences.lengths) if metadata.graph else len(tiles)
        work = self._blank_work(3 * capacity)
        work.reshape(-1, 3)[: len(tiles)] = tiles[::-1]  # a sequence's last tile has the most keys
        self._upload(len(work))
        return lambda q, keys, values, out: paged.extend[(capacity * self._shape.heads,)](
            q, keys, values, out, self._work, sequences.query_starts, sequences.page_starts,
            sequences.lengths, sequences.pages, q.stride(0), **self._constants, **tile,
        )  # fmt: skip
