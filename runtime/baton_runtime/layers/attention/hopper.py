"""The launches of the attention kernels for Hopper, which replace the portable one where they can."""

import math

import torch
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from baton_runtime.kernels.attention import hopper_decodes, hopper_prompts, paged
from baton_runtime.kernels.launching import is_hopper
from baton_runtime.kernels.rings import boxes_of
from baton_runtime.layers.attention.interface import AttentionOperands, AttentionShape
from baton_runtime.layers.attention.launcher import PROMPT_ROWS, AttentionTile, DeviceWork, PagedLauncher
from baton_runtime.layers.attention.work import Division

SMALLEST_BOX = 8  # rows, since a swizzle repeats after so many


def suits_hopper(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> bool:
    """float16 lacks the range for a peak that does not follow the scores."""
    has_kernel = shape.width in (64, 128, 256) and not (shape.mla or shape.fp8_kv) and dtype == torch.bfloat16
    return has_kernel and shape.page_size % SMALLEST_BOX == 0 and is_hopper(device)


def launcher_for(shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> PagedLauncher:
    return (HopperLauncher if suits_hopper(shape, dtype, device) else PagedLauncher)(shape, dtype, device)


class HopperLauncher(PagedLauncher):
    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(shape, dtype, device)
        self.prompt_tile = AttentionTile(PROMPT_ROWS, 32, 8, 2)  # it seldom runs, so only its rows matter

    def attend_prompts(self, operands: AttentionOperands, work: DeviceWork, pages: Tensor) -> None:
        shape, queries = self.shape, operands.queries
        keys = 128 if shape.width <= 128 else 64
        items = work.capacity * self.group // PROMPT_ROWS + shape.max_sequences
        redo = pages.new_empty(items * shape.kv_heads * paged.REDO_FLAGS.value)
        hopper_prompts.attend_prompts[(self.processors,)](
            queries, *self._boxes(operands, keys), operands.out, operands.sinks, redo, *work, pages,
            queries.stride(0), BLOCK_KEYS=keys, COLUMNS=min(128, shape.width), maxnreg=168,
            **self._constants, **self.options,
        )  # fmt: skip
        self._launch(operands, work, pages, self.prompt_tile, self.processors, redo=redo)

    def _attend_parts(
        self,
        operands: AttentionOperands,
        work: DeviceWork,
        pages: Tensor,
        parts: Tensor,
        division: Division,
        shares: bool,
    ) -> None:
        if self.shape.width > 128:  # its sums would not fit the registers
            return super()._attend_parts(operands, work, pages, parts, division, shares)
        hopper_decodes.attend_decodes[(2 * self.processors,)](
            operands.queries, *self._boxes(operands, hopper_decodes.KEYS.value), operands.out,
            operands.sinks, parts, *work, pages, work.capacity, operands.queries.stride(0), maxnreg=128,
            **self._constants, **self.options,
        )  # fmt: skip

    def _boxes(self, operands: AttentionOperands, keys: int) -> list[TensorDescriptor]:
        """Of the keys and of the values, for tiles of so many `keys`. No box is larger than a page."""
        assert operands.values is not None
        columns, rows = self.shape.kv_heads * self.shape.width, math.gcd(keys, self.shape.page_size)
        return [boxes_of(cache.view(-1, columns), rows) for cache in (operands.keys, operands.values)]
