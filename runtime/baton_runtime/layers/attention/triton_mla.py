"""The Triton backend for MLA. Decodes take the absorbed form, and each extend the cheaper of the two."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from baton_runtime.kernels.attention import mla, paged
from baton_runtime.kernels.attention.projection import project
from baton_runtime.kernels.launching import launch_options, processors, shared_bytes
from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.layers.attention.interface import (
    MAX_GRAPH_EXTENDS,
    Attend,
    AttendInto,
    AttentionMetadata,
    AttentionShape,
    MLAShape,
)
from baton_runtime.layers.attention.mla_work import Ints, MLAPass, divide, parts_of, passes_of, tokens_of

PARTS_PER_PROCESSOR = 2
# The capacity of a graph with extends. A step that needs more runs without one.
GRAPH_ABSORBED = 256
GRAPH_KEYS_PER_TOKEN = 2
# The first of each is for 16-bit types in Hopper's shared memory.
ABSORBED_TILES = (
    {"BLOCK_HEADS": 16, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 3},  # two fit on a processor
    {"BLOCK_HEADS": 16, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 2},
)
MANY_HEADS_TILE = {"BLOCK_HEADS": 32, "BLOCK_KEYS": 32, "num_warps": 8, "num_stages": 4}
EXPANDED_TILES = (
    {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3},
    {"BLOCK_QUERIES": 32, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 2},
)

# Absorbed queries [rows, heads, rank], the step's queries and the cache -> like the absorbed queries
AttendAbsorbed = Callable[[Tensor, Tensor, Tensor], Tensor]


class AbsorbedKernel(Protocol):
    name: str
    in_mixed_graphs: bool

    def plan(self, metadata: AttentionMetadata, members: Ints, rows: int) -> AttendAbsorbed:
        """The queries of the sequences `members` are the first of `rows`."""


class _WorkUploads:
    """Lists of work on the device. A graph finds each where it did, padded to the same size."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[tuple[str, int], Tensor] = {}

    def __call__(
        self, metadata: AttentionMetadata, name: str, array: Ints, rows: int, padding: int = 0
    ) -> Tensor:
        shape, pinned = (rows, *array.shape[1:]), self._device.type == "cuda"
        host = torch.full(shape, padding, dtype=torch.int32, pin_memory=pinned)
        host.numpy()[: len(array)] = array
        if not metadata.graph:
            return host.to(self._device, non_blocking=True)
        if (name, rows) not in self._kept:
            self._kept[name, rows] = torch.empty_like(host, device=self._device)
        return self._kept[name, rows].copy_(host, non_blocking=True)


def _has_small_shared_memory(dtype: torch.dtype, device: torch.device) -> bool:
    return shared_bytes(device) // dtype.itemsize < 100_000


def _constants(shape: AttentionShape, widths: MLAShape) -> dict[str, float]:
    sizes = {"HEADS": shape.heads, "RANK": widths.rank, "NOPE": widths.nope, "ROTARY": widths.rotary}
    return sizes | {"SCALE": shape.scale or shape.width**-0.5}


class TritonAbsorbed:
    name = "triton"
    in_mixed_graphs = True

    def __init__(
        self, shape: AttentionShape, widths: MLAShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._heads, self._launch, self._upload = shape.heads, launch_options(device), _WorkUploads(device)
        small = _has_small_shared_memory(dtype, device)
        tile = ABSORBED_TILES[small] if small or shape.heads <= 16 else MANY_HEADS_TILE
        self.across = triton.cdiv(shape.heads, tile["BLOCK_HEADS"])
        self._spare = max(1, PARTS_PER_PROCESSOR * processors(device) // self.across)
        self.constants = _constants(shape, widths) | tile | {"PAGE_SIZE": shape.page_size}

    def plan(self, metadata: AttentionMetadata, members: Ints, rows: int) -> AttendAbsorbed:
        work, starts = parts_of(metadata.host, members, self._spare)
        parts = self._upload(metadata, "parts", work, rows + self._spare if metadata.graph else len(work))
        part_starts = self._upload(metadata, "starts", starts, rows + 1)

        def attend(absorbed: Tensor, q: Tensor, cache: Tensor) -> Tensor:
            out, (_, heads, rank) = torch.empty_like(absorbed), absorbed.shape
            outs = q.new_empty(2 * self._spare, heads, rank, dtype=torch.float32)
            scores = outs.new_empty(len(outs), heads)
            mla.absorbed[(len(parts) * self.across,)](
                absorbed, q, cache, out, outs, scores, parts, metadata.device.pages, q.stride(0),
                **self.constants, **self._launch,
            )  # fmt: skip
            together, at_once = (1, 32) if rows <= 8 else (4, 4)
            paged.merge[(rows, triton.cdiv(heads, together))](
                out, outs, scores, part_starts, heads, rank, triton.next_power_of_2(rank), together, at_once,
                num_warps=8, **self._launch,
            )  # fmt: skip
            return out

        return attend


class TritonMLA:
    captures_decodes = True

    def __init__(
        self,
        shape: AttentionShape,
        widths: MLAShape,
        dtype: torch.dtype,
        device: torch.device,
        absorbed: AbsorbedKernel,
    ) -> None:
        self.name = "triton" if absorbed.name == "triton" else f"triton+{absorbed.name}"
        self.captures_extends = absorbed.in_mixed_graphs
        self._shape, self._widths, self._absorbed = shape, widths, absorbed
        self._launch, self._upload = launch_options(device), _WorkUploads(device)
        self._tile = EXPANDED_TILES[_has_small_shared_memory(dtype, device)]
        self._constants = _constants(shape, widths) | self._tile | {"VALUE": widths.value}

    def fits_graph(self, counts: Sequence[int], lengths: Sequence[int], decodes: int, tokens: int) -> bool:
        absorbed, expanded = divide(self._widths, counts, lengths, decodes)
        queries, keys = sum(counts[i] for i in absorbed), sum(lengths[i] for i in expanded)
        return queries <= GRAPH_ABSORBED and keys <= GRAPH_KEYS_PER_TOKEN * tokens

    def plan(self, metadata: AttentionMetadata) -> Attend:
        host = metadata.host
        counts = np.diff(host.query_starts[: metadata.decodes + metadata.extends + 1]).tolist()
        absorbed, expanded = divide(self._widths, counts, host.lengths.tolist(), metadata.decodes)
        members = np.array([*range(metadata.decodes), *absorbed], np.int32)
        forms = [self._plan_absorbed(metadata, members)] if len(members) or metadata.graph else []
        if expanded or (metadata.graph and metadata.extends):
            forms.append(self._plan_expanded(metadata, expanded))

        def attend(q: Tensor, cache: Tensor, expansion: Tensor) -> Tensor:
            out = q.new_empty(*q.shape[:2], self._widths.value)
            for form in forms:
                form(q, cache, expansion, out)
            return out

        return attend

    def _plan_absorbed(self, metadata: AttentionMetadata, members: Ints) -> AttendInto:
        rank, nope, _, _ = self._widths
        own, _ = tokens_of(metadata.host, members)
        rows = (
            min(metadata.tokens, len(metadata.host.lengths) + GRAPH_ABSORBED) if metadata.graph else len(own)
        )
        tokens, kernel = (
            self._upload(metadata, "tokens", own, rows, -1),
            self._absorbed.plan(metadata, members, rows),
        )

        def attend(q: Tensor, cache: Tensor, expansion: Tensor, out: Tensor) -> None:
            absorbed = q.new_empty(rows, q.shape[1], rank)
            project(q, expansion[:, :nope].mT, absorbed, self._launch, gather=tokens)
            project(kernel(absorbed, q, cache), expansion[:, nope:], out, self._launch, scatter=tokens)

        return attend

    def _plan_expanded(self, metadata: AttentionMetadata, members: list[int]) -> AttendInto:
        shape, step = self._shape, self._tile["BLOCK_QUERIES"]
        # Without a graph, no more than the largest step without a prefix, whose memory the warm-up took.
        most = GRAPH_KEYS_PER_TOKEN * metadata.tokens if metadata.graph else shape.max_tokens
        passes = list(passes_of(metadata.host, members, shape.page_size, most, step))
        if metadata.graph:
            (only,) = passes or [MLAPass(np.zeros(0, np.int32), np.zeros((0, 6), np.int32))]
            tiles = metadata.tokens // step + min(len(metadata.host.lengths), MAX_GRAPH_EXTENDS)
            work = [
                (
                    self._upload(metadata, "slots", only.slots, most),
                    self._upload(metadata, "tiles", only.tiles, tiles),
                )
            ]
        else:
            work = [
                (self._upload(metadata, "", s, len(s)), self._upload(metadata, "", t, len(t)))
                for s, t in passes
            ]

        def attend(q: Tensor, cache: Tensor, expansion: Tensor, out: Tensor) -> None:
            totals = q.new_empty(q.shape[:2], dtype=torch.float32)
            for slots, tiles in work:
                latents = read_rows(cache.flatten(0, 2), slots, q.dtype)
                keys = F.linear(latents[:, : self._widths.rank], expansion.flatten(0, 1))
                mla.expanded[(len(tiles) * shape.heads,)](
                    q, keys, latents, out, totals, tiles, q.stride(0), **self._constants
                )
                del keys  # before the next pass makes its own

        return attend
