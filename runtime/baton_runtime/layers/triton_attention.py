"""Paged attention on Baton's own Triton kernels."""

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels import attention
from baton_runtime.kernels.launching import launch_options
from baton_runtime.layers.batch import Attend, AttentionShape, Sequences

DECODE_TILE = {"BLOCK_KEYS": 64, "num_warps": 4, "num_stages": 3}
DECODE_PROGRAMS_PER_PROCESSOR = 2


class TritonAttention:
    """Decodes are cut into parts of equal length, so that few or uneven sequences still fill the GPU.

    `window` is how many keys a query sees, and `soft_cap` bounds its scores; 0 turns each off.
    """

    name = "triton"
    capturable = True

    def __init__(
        self, shape: AttentionShape, device: torch.device, window: int = 0, soft_cap: float = 0
    ) -> None:
        self._shape, self._window, self._on_gpu = shape, window, device.type == "cuda"
        processors = torch.cuda.get_device_properties(device).multi_processor_count if self._on_gpu else 8
        self._spare_parts = max(1, DECODE_PROGRAMS_PER_PROCESSOR * processors // shape.kv_heads)
        most = shape.max_sequences + self._spare_parts
        self._plan = torch.zeros(5 * most + 4, dtype=torch.int32, device=device)
        self._host_plan = torch.zeros(len(self._plan), dtype=torch.int32, pin_memory=self._on_gpu)
        self._part_outs = torch.empty(most, shape.heads, shape.width, device=device)
        self._part_scores = torch.empty(most, shape.heads, device=device)
        self._launch = launch_options(device)
        self._block_width = max(16, triton.next_power_of_2(shape.width))
        self._constants = {
            "HEADS": shape.heads,
            "KV_HEADS": shape.kv_heads,
            "WIDTH": shape.width,
            "PAGE_SIZE": shape.page_size,
            "WINDOW": window,
            "CAP": soft_cap,
            "BLOCK_WIDTH": self._block_width,
        }

    def plan(
        self, host: Sequences[NDArray[np.int32]], device: Sequences[Tensor], decodes: int, graph: bool
    ) -> Attend:
        if decodes:
            self._split(host.lengths[:decodes])
        longest = int(np.diff(host.query_starts).max()) if decodes < len(host.lengths) else 0

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            out = q.new_empty(q.shape)
            if decodes:
                self.decode(q, keys, values, out, device, decodes)
            if longest:
                self._extend(q, keys, values, out, device, decodes, longest)
            return out

        return attend

    def _split(self, lengths: NDArray[np.int32]) -> None:
        """Upload the rows of `parts`, empty ones included, and then where each sequence's rows start."""
        seen = np.minimum(lengths, self._window) if self._window else lengths
        tile = DECODE_TILE["BLOCK_KEYS"]
        size = -(-int(seen.sum()) // (self._spare_parts * tile)) * tile
        counts = -(-seen // size)
        ends = counts.cumsum()
        sequences = np.arange(len(lengths)).repeat(counts)
        begins = (lengths - seen - (ends - counts) * size)[sequences] + np.arange(ends[-1]) * size
        rows = len(lengths) + self._spare_parts
        plan = self._host_plan.numpy()[: 4 * rows + len(lengths) + 1]
        plan[:] = 0
        parts = plan[: 4 * ends[-1]].reshape(-1, 4)
        parts[:, 0], parts[:, 1] = sequences, begins
        parts[:, 2], parts[:, 3] = np.minimum(begins + size, lengths[sequences]), counts[sequences] == 1
        plan[4 * rows + 1 :] = ends
        self._plan[: len(plan)].copy_(self._host_plan[: len(plan)], non_blocking=True)

    def decode(
        self, q: Tensor, keys: Tensor, values: Tensor, out: Tensor, sequences: Sequences[Tensor], decodes: int
    ) -> None:
        shape, rows = self._shape, decodes + self._spare_parts
        partials = self._part_outs, self._part_scores
        attention.decode[(rows * shape.kv_heads,)](
            q, keys, values, out, *partials, self._plan,
            sequences.page_starts, sequences.lengths, sequences.pages, q.stride(0),
            BLOCK_HEADS=max(16, triton.next_power_of_2(shape.heads // shape.kv_heads)),
            **self._constants, **_fit(DECODE_TILE, self._block_width * q.itemsize), **self._launch,
        )  # fmt: skip
        heads, parts = (1, 32) if decodes <= 8 else (8, 4)
        attention.merge[(decodes, triton.cdiv(shape.heads, heads))](
            out, *partials, self._plan[4 * rows :], shape.heads, shape.width, self._block_width, heads, parts,
            **self._launch,
        )  # fmt: skip

    def _extend(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        out: Tensor,
        sequences: Sequences[Tensor],
        decodes: int,
        longest: int,
    ) -> None:
        tile = {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3}
        tile = _fit(tile, self._block_width * q.itemsize)
        grid = (
            self._shape.heads,
            triton.cdiv(longest, tile["BLOCK_QUERIES"]),
            len(sequences.lengths) - decodes,
        )
        attention.extend[grid](
            q, keys, values, out, sequences.query_starts, sequences.page_starts, sequences.lengths,
            sequences.pages, decodes, q.stride(0), **self._constants, **tile,
        )  # fmt: skip


def _fit(tile: dict[str, int], head_bytes: int) -> dict[str, int]:
    """Tiles are sized for heads of 256 bytes. Wider ones get fewer rows, to fit in shared memory."""
    factor = max(1, head_bytes // 256)
    return {name: max(16, n // factor) if name.startswith("BLOCK") else n for name, n in tile.items()}
