"""Triton attention for draft tokens. Its work is divided on the device, inside the CUDA graph."""

import numpy as np
import torch
import triton
from torch import Tensor

from baton_runtime.kernels.attention import verify
from baton_runtime.kernels.attention.softmax import SMALLEST_SEGMENT
from baton_runtime.layers.attention.hopper import launcher_for
from baton_runtime.layers.attention.interface import Attend, AttentionOperands, AttentionShape
from baton_runtime.layers.attention.launcher import DeviceWork
from baton_runtime.layers.attention.triton_mla import absorbing
from baton_runtime.layers.attention.verify import VerifyMetadata
from baton_runtime.layers.attention.work import BOUNDARIES


class TritonVerify:
    def __init__(self, shape: AttentionShape, dtype: torch.dtype, device: torch.device) -> None:
        self._launcher = launcher_for(shape, dtype, device)
        segments = np.arange(len(BOUNDARIES) - 1, dtype=np.int32).repeat(
            np.diff(BOUNDARIES) // SMALLEST_SEGMENT.value
        )
        self._segments, self._boundaries = (
            torch.from_numpy(each).to(device) for each in (segments, BOUNDARIES)
        )

    def __call__(self, metadata: VerifyMetadata) -> Attend:
        launcher, shape, (count, queries) = self._launcher, self._launcher.shape, metadata.positions.shape
        division = launcher.division(count, queries)
        items = division.parts // queries * triton.cdiv(queries * launcher.group, division.own_rows)
        work = DeviceWork.within(
            self._segments.new_empty(DeviceWork.size(count * queries, items)), count * queries
        )
        verify.divide[(count,)](
            metadata.positions, metadata.sequences.page_starts, self._segments, self._boundaries, *work,
            count, queries, division.items, division.parts, division.own_rows, metadata.first, launcher.group,
            shape.window, shape.chunked, max(128, triton.next_power_of_2(max(count, queries))),
        )  # fmt: skip

        def attend(operands: AttentionOperands) -> Tensor:
            return launcher.attend_decodes(operands, work, metadata.sequences.pages, division, shares=False)

        if shape.mla:
            return absorbing(attend, shape.mla, launcher.options)
        return lambda *given: attend(AttentionOperands.of(*given))
