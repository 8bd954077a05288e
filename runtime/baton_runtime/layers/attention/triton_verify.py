"""Triton attention for draft tokens. Its kernel metadata is made on the device, inside the CUDA graph."""

import torch
import triton
from torch import Tensor

from baton_runtime.kernels.attention import mla, paged
from baton_runtime.kernels.attention.projection import project
from baton_runtime.kernels.attention.verify import attend as attend_parts
from baton_runtime.kernels.launching import launch_options, processors
from baton_runtime.layers.attention.interface import Attend, AttentionShape, MLAShape
from baton_runtime.layers.attention.mla_work import PART_KEYS
from baton_runtime.layers.attention.triton import tile_shrink
from baton_runtime.layers.attention.triton_mla import PARTS_PER_PROCESSOR, TritonAbsorbed
from baton_runtime.layers.attention.verify import VerifyMetadata

MAX_PARTS = 32
MAX_ROWS = 64


def _parts(programs: int, device: torch.device) -> int:
    """How many parts each sequence's keys are split into. One part of every sequence takes `programs`."""
    return max(2, min(MAX_PARTS, PARTS_PER_PROCESSOR * processors(device) // programs))


def plan_per_head(shape: AttentionShape, metadata: VerifyMetadata) -> Attend:
    (count, queries), device = metadata.positions.shape, metadata.positions.device
    parts, launch = _parts(count * shape.kv_heads, device), launch_options(device)
    part_starts = torch.arange(0, (count * queries + 1) * parts, parts, dtype=torch.int32, device=device)
    rows, block_width = queries * shape.heads // shape.kv_heads, max(16, triton.next_power_of_2(shape.width))

    def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        shrink = tile_shrink(block_width * q.itemsize, device)
        block_rows = max(16, min(MAX_ROWS // shrink, triton.next_power_of_2(rows)))
        outs = q.new_empty(len(q) * parts, shape.heads, shape.width, dtype=torch.float32)
        out, scores = q.new_empty(q.shape), outs.new_empty(outs.shape[:2])
        attend_parts[(parts * shape.kv_heads, count, triton.cdiv(rows, block_rows))](
            q, keys, values, outs, scores, metadata.positions, metadata.sequences.page_starts,
            metadata.sequences.pages, parts, q.stride(0), queries, metadata.first, shape.heads,
            shape.kv_heads, shape.width, shape.page_size, shape.window, shape.chunked,
            shape.scale or shape.width**-0.5, shape.cap, block_width, block_rows, max(16, 64 // shrink),
            num_warps=4, num_stages=3, **launch,
        )  # fmt: skip
        heads, at_once = (1, 32) if parts > 4 else (8, 4)
        paged.merge[(len(q), triton.cdiv(shape.heads, heads))](
            out, outs, scores, part_starts, shape.heads, shape.width, block_width, heads, at_once, **launch
        )
        return out

    return attend


def plan_mla(
    shape: AttentionShape, widths: MLAShape, kernel: TritonAbsorbed, metadata: VerifyMetadata
) -> Attend:
    """Each query is absorbed, and attends by itself."""
    device, tokens = metadata.positions.device, metadata.positions.numel()
    launch, (rank, nope, _, value) = launch_options(device), widths
    work, part_starts = _mla_work(metadata, _parts(tokens * kernel.across, device))

    def attend(q: Tensor, cache: Tensor, expansion: Tensor) -> Tensor:
        absorbed = project(q, expansion[:, :nope].mT, q.new_empty(tokens, shape.heads, rank), launch)
        outs = q.new_empty(len(work), shape.heads, rank, dtype=torch.float32)
        mixed, scores = torch.empty_like(absorbed), outs.new_empty(outs.shape[:2])
        mla.absorbed[(len(work) * kernel.across,)](
            absorbed, q, cache, mixed, outs, scores, work, metadata.sequences.pages, q.stride(0),
            **kernel.constants, **launch,
        )  # fmt: skip
        together, at_once = (1, 32) if tokens <= 8 else (4, 4)
        paged.merge[(tokens, triton.cdiv(shape.heads, together))](
            mixed, outs, scores, part_starts, shape.heads, rank, triton.next_power_of_2(rank), together,
            at_once, num_warps=8, **launch,
        )  # fmt: skip
        return project(mixed, expansion[:, nope:], q.new_empty(tokens, shape.heads, value), launch)

    return attend


def _mla_work(metadata: VerifyMetadata, parts: int) -> tuple[Tensor, Tensor]:
    """As `mla_work.parts_of`, but with `parts` rows for each query, of which the last may be empty."""
    positions, queries = metadata.positions.view(-1, 1), metadata.positions.shape[1]
    tokens = torch.arange(len(positions), device=positions.device)[:, None]
    numbers = torch.arange(parts, device=positions.device)
    low = positions.clamp(max=metadata.first)
    size = ((positions - low) // (parts * PART_KEYS) + 1) * PART_KEYS
    counts = (positions - low) // size + 1
    ends, begins = counts.cumsum(0), low + numbers * size
    page_starts = metadata.sequences.page_starts[tokens // queries]
    part_rows = (ends - counts + numbers).masked_fill_(counts == 1, -1)
    columns = tokens, tokens, page_starts, begins, (begins + size).minimum(positions + 1), part_rows
    work = torch.stack([column.int().expand_as(begins) for column in columns], 2).flatten(0, 1)
    return work, torch.cat([ends.new_zeros(1), ends[:, 0]]).int()
