"""The Triton backend's half for prompts on a Hopper GPU."""

import math

import torch
from torch import Tensor

from baton_runtime.kernels.attention import hopper, paged
from baton_runtime.kernels.rings import boxes_of
from baton_runtime.layers.attention.interface import AttentionShape, Operands
from baton_runtime.layers.attention.launcher import AttentionTile, DeviceWork
from baton_runtime.layers.attention.triton import TritonExtend

SMALLEST_BOX = 8  # rows, since a swizzle repeats after so many
TURNS, REGS, KEYS = True, 240, 128


class HopperExtend(TritonExtend):
    @staticmethod
    def suits(shape: AttentionShape, dtype: torch.dtype) -> bool:
        """For a cache of the same `dtype`. float16 lacks the range for a peak that does not follow the scores."""
        return (
            dtype == torch.bfloat16 and shape.width in (64, 128, 256) and shape.page_size % SMALLEST_BOX == 0
        )

    def _choose_tile(self) -> AttentionTile:
        """It is seldom used, so only its rows matter."""
        return AttentionTile(2 * hopper.HALF_ROWS.value, 32, 8, 2)

    def _attend(self, operands: Operands, work: DeviceWork, pages: Tensor) -> None:
        launcher, shape, (queries, _, keys, values, out) = self._launcher, self._launcher.shape, operands
        assert values is not None
        block_keys = KEYS if shape.width <= 128 else 64
        rows = math.gcd(block_keys, shape.page_size)
        caches = (boxes_of(cache.view(-1, shape.kv_heads * shape.width), rows) for cache in (keys, values))
        redo = pages.new_empty(self._most_items * shape.kv_heads * paged.REDO_FLAGS.value)
        hopper.attend_prompts[(launcher.processors,)](
            queries, *caches, out, redo, *work, pages, work.table.shape[1], queries.stride(0),
            BLOCK_KEYS=block_keys, COLUMNS=min(128, shape.width), TURNS=TURNS, REGS=REGS, maxnreg=168,
            **launcher.constants, **launcher.options,
        )  # fmt: skip
        launcher.attend(operands, work, pages, self._tile, launcher.processors, redo=redo)
