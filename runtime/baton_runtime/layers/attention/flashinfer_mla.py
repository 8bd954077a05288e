"""FlashInfer's kernel for MLA in its absorbed form."""

import flashinfer
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.layers.attention.interface import AttentionMetadata, AttentionShape, Ints, Queries
from baton_runtime.layers.attention.triton_mla import AttendAbsorbed

WORKSPACE_BYTES = 128 << 20


class FlashInferAbsorbed:
    """One wrapper serves every graph: its kernel reads only the plan, at a fixed address, and the pages.

    Its grid depends on the mean number of queries, so only graphs of decodes can hold it.
    """

    name = "flashinfer"
    in_mixed_graphs = False

    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        widths = shape.mla
        assert widths
        if dtype == torch.float32 or (widths.rank, widths.rotary) != (512, 64):
            raise ValueError(f"it has no kernel for {dtype} latents of size {widths.rank} + {widths.rotary}")
        self._widths, self._device = widths, device
        scale = shape.scale or shape.width**-0.5
        self._settings = shape.heads, widths.rank, widths.rotary, shape.page_size, True, scale, dtype, dtype
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace)
        one = torch.arange(2, dtype=torch.int32)
        self._wrapper.plan(one, one, one[:1], one[1:], *self._settings)  # compiles it
        torch.cuda.synchronize()

    def plan(self, metadata: AttentionMetadata, members: Ints, rows: int) -> AttendAbsorbed:
        host, (rank, nope, _, _), tokens = metadata.host, self._widths, None
        if len(members) == metadata.decodes:  # a padding sequence gets a query too, on the scratch page
            query_starts, page_starts = np.arange(rows + 1), host.page_starts[: rows + 1]
            pages, lengths = metadata.device.pages, host.lengths[:rows]
        else:
            held = [host.pages[host.page_starts[i] : host.page_starts[i + 1]] for i in members]
            query_starts = np.cumsum([0, *np.diff(host.query_starts)[members]])
            page_starts, lengths = np.cumsum([0, *map(len, held)]), host.lengths[members]
            pages = _pinned(np.concatenate(held))
            tokens = _pinned(Queries.of(host, members).tokens).to(self._device, non_blocking=True)
        self._wrapper.plan(
            _pinned(query_starts), _pinned(page_starts), pages, _pinned(lengths), *self._settings
        )

        def attend(absorbed: Tensor, q: Tensor, cache: Tensor) -> Tensor:
            rotary, cache = q[:rows, :, nope:] if tokens is None else q[tokens, :, nope:], cache[:, :, 0]
            out: Tensor = self._wrapper.run(absorbed, rotary, cache[..., :rank], cache[..., rank:])
            return out

        return attend


def _pinned(array: NDArray[np.integer]) -> Tensor:
    return torch.from_numpy(array.astype(np.int32)).pin_memory()
