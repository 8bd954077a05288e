"""The FlashInfer attention backend: its paged decode and prefill kernels."""

from typing import Any

import flashinfer
import numpy as np
import torch
from flashinfer.decode import fast_decode_plan
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.kernels.launching import processors
from baton_runtime.layers.attention.interface import (
    MAX_GRAPH_EXTENDS,
    MAX_GRAPH_SEQUENCES,
    AttendInto,
    AttentionMetadata,
    AttentionShape,
)

MIN_WORKSPACE_BYTES = 256 << 20
DECODE_PLAN_BYTES = 1 << 20
# As in FlashInfer's planner for FlashAttention-2, which every GPU but Hopper uses for prompts too.
PARTS_PER_PROCESSOR, LARGEST_TILE, ALIGNMENT_BYTES = 2, 128, 32


class _FlashInferKernel:
    name = "flashinfer"

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        if dtype == torch.float32 or shape.width not in (64, 128, 256):
            raise ValueError(f"it has no kernel for {dtype} heads of size {shape.width}")
        self._shape = shape.heads, shape.kv_heads, shape.width, shape.page_size
        self._settings = {"q_data_type": dtype, "kv_data_type": dtype, "sm_scale": shape.scale}
        # Where it splits the keys, it keeps a float32 tile of queries for each head and each part.
        parts = PARTS_PER_PROCESSOR * processors(device) // shape.kv_heads
        size = shape.heads * self._queries(shape, parts) * (shape.width + 1) * 4 + ALIGNMENT_BYTES
        self._workspace = torch.zeros(max(MIN_WORKSPACE_BYTES, size), dtype=torch.uint8, device=device)

    def _queries(self, shape: AttentionShape, parts: int) -> int:
        """In all of those tiles together. Without a graph, it makes no more than that many `parts`."""
        return parts * LARGEST_TILE


class FlashInferDecode(_FlashInferKernel):
    in_mixed_graphs = False

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(shape, dtype, device)
        self._eager = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, use_tensor_cores=True)
        self._graphs: dict[int, Any] = {}
        self._graph_plan = torch.zeros(DECODE_PLAN_BYTES, dtype=torch.uint8, device=device)

    def _queries(self, shape: AttentionShape, parts: int) -> int:
        """A tile holds the heads that share a KV head. A graph has a spare one for each sequence."""
        group, sequences = shape.heads // shape.kv_heads, min(shape.max_sequences, MAX_GRAPH_SEQUENCES)
        smallest = 16 if torch.cuda.get_device_capability()[0] >= 8 else 64
        tile = smallest if group <= smallest else 64 if group <= 64 else LARGEST_TILE
        return max(parts * tile, sequences * (group + tile))

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        host, device = metadata.host, metadata.device
        count = len(host.lengths) if metadata.graph else metadata.decodes
        starts, last = torch.from_numpy(host.page_starts), torch.from_numpy(host.last_page_lengths)
        if metadata.graph and (wrapper := self._graphs.get(count)):
            # The wrapper's buffers are the step's own, so only the split of the work is left to upload.
            fast_decode_plan(wrapper, starts, device.pages, last, *self._shape, **self._settings)
        else:
            wrapper = self._add_graph(metadata) if metadata.graph else self._eager
            pages = device.pages[: int(starts[count])].clone()
            wrapper.plan(starts[: count + 1], pages, last[:count], *self._shape, **self._settings)
        return _running(wrapper, slice(count))

    def _add_graph(self, metadata: AttentionMetadata) -> Any:
        wrapper = self._graphs[len(metadata.host.lengths)] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=metadata.device.page_starts,
            paged_kv_indices_buffer=metadata.device.pages,
            paged_kv_last_page_len_buffer=metadata.device.last_page_lengths,
        )
        wrapper.reset_workspace_buffer(self._workspace, self._graph_plan)
        return wrapper


class FlashInferExtend(_FlashInferKernel):
    """Only the Hopper kernel can be captured: it takes all of its work from the plan, so it can start in the
    middle of the queries. The first graph planned must be the largest."""

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(shape, dtype, device)
        self.in_mixed_graphs = bool(flashinfer.utils.is_sm90a_supported(device))
        self._eager = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace)
        self._graphs: Any = None
        one = torch.arange(2, dtype=torch.int32)
        self._eager.plan(
            one, one, one[:1], one[1:], *self._shape, causal=True, **self._settings
        )  # compiles it
        torch.cuda.synchronize()

    def plan(self, metadata: AttentionMetadata) -> AttendInto:
        host, first, end = metadata.host, metadata.decodes, metadata.decodes + metadata.extends
        wrapper = self._graph_wrapper(metadata.device.pages) if metadata.graph else self._eager
        skipped, padding = (0, MAX_GRAPH_EXTENDS - metadata.extends) if metadata.graph else (first, 0)
        page_starts = host.page_starts[first : end + 1]
        wrapper.plan(
            _pinned(host.query_starts[first : end + 1] - skipped, padding),
            _pinned(page_starts - page_starts[0], padding),
            metadata.device.pages[int(page_starts[0]) : int(page_starts[-1])],
            _pinned(host.last_page_lengths[first:end], padding),
            *self._shape,
            causal=True,
            max_token_per_sequence=metadata.tokens,
            **self._settings,
        )
        return _running(wrapper, slice(skipped, None))

    def _graph_wrapper(self, pages: Tensor) -> Any:
        self._graphs = self._graphs or flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            qo_indptr_buf=pages.new_zeros(MAX_GRAPH_EXTENDS + 1),
            paged_kv_indptr_buf=pages.new_zeros(MAX_GRAPH_EXTENDS + 1),
            paged_kv_indices_buf=torch.zeros_like(pages),
            paged_kv_last_page_len_buf=pages.new_zeros(MAX_GRAPH_EXTENDS),
        )
        return self._graphs


def _running(wrapper: Any, tokens: slice) -> AttendInto:
    return lambda given: wrapper.run(given.queries[tokens], (given.keys, given.values), out=given.out[tokens])


def _pinned(array: NDArray[np.int32], padding: int) -> Tensor:
    """Repeating the last entry adds sequences with no queries and no pages."""
    return torch.from_numpy(np.concatenate([array, array[-1:].repeat(padding)])).pin_memory()
