"""Paged attention on FlashInfer's kernels."""

from typing import Any

import flashinfer
import numpy as np
import torch
from flashinfer.decode import fast_decode_plan
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.layers.batch import Attend, AttentionShape, Sequences

WORKSPACE_BYTES = 256 << 20
GRAPH_PLAN_BYTES = 1 << 20


class FlashInferAttention:
    """A step's decodes and prefills go to different kernels: the prefill kernel pads one query to a tile."""

    name = "flashinfer"
    capturable = True

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._shape = shape.heads, shape.kv_heads, shape.width, shape.page_size
        self._types = {"q_data_type": dtype, "kv_data_type": dtype}
        self._workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._graph_plans = torch.zeros(GRAPH_PLAN_BYTES, dtype=torch.uint8, device=device)
        self._prefill = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self._workspace)
        self._decode = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self._workspace, use_tensor_cores=True)
        self._graphs: dict[int, Any] = {}

    def plan(
        self, host: Sequences[NDArray[np.int32]], device: Sequences[Tensor], decodes: int, graph: bool
    ) -> Attend:
        if graph:
            wrapper = self._plan_graph(host, device)
            return lambda q, keys, values: wrapper.run(q, (keys, values))
        split, prefills = int(host.page_starts[decodes]), len(host.lengths) - decodes
        if decodes:
            starts, last = _pinned(host.page_starts[: decodes + 1]), _pinned(host.last_page_lengths[:decodes])
            self._decode.plan(starts, device.pages[:split], last, *self._shape, **self._types)
        if prefills:
            self._prefill.plan(
                _pinned(host.query_starts[decodes:] - decodes),
                _pinned(host.page_starts[decodes:] - split),
                device.pages[split : int(host.page_starts[-1])],
                _pinned(host.last_page_lengths[decodes:]),
                *self._shape,
                causal=True,
                **self._types,
            )

        def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            out = q.new_empty(q.shape)
            if not decodes:
                return self._prefill.run(q, (keys, values), out=out)  # type: ignore[no-any-return]
            self._decode.run(q[:decodes], (keys, values), out=out[:decodes])
            if prefills:
                self._prefill.run(q[decodes:], (keys, values), out=out[decodes:])
            return out

        return attend

    def _plan_graph(self, host: Sequences[NDArray[np.int32]], device: Sequences[Tensor]) -> Any:
        starts, last = torch.from_numpy(host.page_starts), torch.from_numpy(host.last_page_lengths)
        if wrapper := self._graphs.get(len(last)):
            # The wrapper's buffers are the step's own, so only the split of the work is left to upload.
            fast_decode_plan(wrapper, starts, device.pages, last, *self._shape, **self._types)
            return wrapper
        wrapper = self._graphs[len(last)] = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            self._workspace,
            use_cuda_graph=True,
            use_tensor_cores=True,
            paged_kv_indptr_buffer=device.page_starts,
            paged_kv_indices_buffer=device.pages,
            paged_kv_last_page_len_buffer=device.last_page_lengths,
        )
        wrapper.reset_workspace_buffer(self._workspace, self._graph_plans)
        wrapper.plan(starts, device.pages[: int(starts[-1])].clone(), last, *self._shape, **self._types)
        return wrapper


def _pinned(array: NDArray[np.int32]) -> Tensor:
    return torch.from_numpy(array).pin_memory()
