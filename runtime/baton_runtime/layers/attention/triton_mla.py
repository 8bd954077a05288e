"""The Triton backend for MLA. Decodes take the absorbed form, and each extend the cheaper of the two."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.attention import mla
from baton_runtime.kernels.attention.projection import project
from baton_runtime.kernels.launching import launch_options, shared_bytes
from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.layers.attention.interface import (
    MAX_GRAPH_EXTENDS,
    Attend,
    AttentionMetadata,
    AttentionOperands,
    AttentionShape,
    Ints,
    MLAShape,
    Queries,
    SplitAttention,
)
from baton_runtime.layers.attention.mla_work import MAX_ABSORBED, MLAPass, divide, passes_of
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend

# The capacity of a graph with extends. A step that needs more runs without one.
GRAPH_ABSORBED = 256
GRAPH_KEYS_PER_TOKEN = 2
# The first is for 16-bit types in Hopper's shared memory.
EXPANDED_TILES = (
    {"BLOCK_QUERIES": 128, "BLOCK_KEYS": 64, "num_warps": 8, "num_stages": 3},
    {"BLOCK_QUERIES": 32, "BLOCK_KEYS": 32, "num_warps": 4, "num_stages": 2},
)

# Absorbed queries [rows, heads, rank], the step's queries and the cache -> like the absorbed queries
AttendAbsorbed = Callable[[Tensor, Tensor, Tensor], Tensor]
# Writes the rows of its queries: the queries, the cache, the expansion and the result
_Form = Callable[[Tensor, Tensor, Tensor, Tensor], None]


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


class TritonAbsorbed:
    name = "triton"
    in_mixed_graphs = True

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._kernel = TritonDecode(shape, dtype, device, MAX_ABSORBED)

    def plan(self, metadata: AttentionMetadata, members: Ints, rows: int) -> AttendAbsorbed:
        queries = Queries.of(metadata.host, members)
        queries = queries._replace(outputs=np.arange(len(queries.tokens), dtype=np.int32))
        into = self._kernel.plan_queries(metadata, queries, rows)

        def attend(absorbed: Tensor, q: Tensor, cache: Tensor) -> Tensor:
            into(AttentionOperands(q, absorbed, cache, None, out := torch.empty_like(absorbed)))
            return out

        return attend


class AbsorbedMLA(SplitAttention):
    """Every query takes the absorbed form. That is slow for prompts, but gives them the bits of decodes."""

    def __init__(
        self, shape: AttentionShape, widths: MLAShape, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(TritonExtend(shape, dtype, device), TritonDecode(shape, dtype, device))
        self._widths, self._launch = widths, launch_options(device)

    def plan(self, metadata: AttentionMetadata) -> Attend:
        return absorbing(self.plan_halves(metadata), self._widths, self._launch)


def absorbing(
    attend: Callable[[AttentionOperands], Tensor], widths: MLAShape, launch: dict[str, Any]
) -> Attend:
    """Attention in which all of a step's queries are absorbed."""

    def attend_absorbed(q: Tensor, cache: Tensor, expansion: Tensor) -> Tensor:
        rank, nope, _, value = widths
        absorbed = project(q, expansion[:, :nope].mT, q.new_empty(*q.shape[:2], rank), launch)
        mixed = attend(AttentionOperands(q, absorbed, cache, None, torch.empty_like(absorbed)))
        return project(mixed, expansion[:, nope:], q.new_empty(*q.shape[:2], value), launch)

    return attend_absorbed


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
        self._tile = EXPANDED_TILES[shared_bytes(device) // dtype.itemsize < 100_000]
        self._constants = shape.heads, *widths, shape.scale or shape.width**-0.5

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

    def _plan_absorbed(self, metadata: AttentionMetadata, members: Ints) -> _Form:
        rank, nope, _, _ = self._widths
        own = Queries.of(metadata.host, members).tokens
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

    def _plan_expanded(self, metadata: AttentionMetadata, members: list[int]) -> _Form:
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
                    q, keys, latents, out, totals, tiles, q.stride(0), *self._constants, **self._tile
                )
                del keys  # before the next pass makes its own

        return attend
