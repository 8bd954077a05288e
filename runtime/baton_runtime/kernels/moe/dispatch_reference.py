"""The torch reference for what MoE dispatchers do to tokens: assign slots, compress and pack."""

from typing import NamedTuple

import torch
from torch import Tensor

from baton_runtime.kernels.moe.reference import NO_EXPERT

FP8_GROUP = 128  # the values that share a scale, as in DeepEP
FP8_MAX = 448.0
FP8_FLOOR = 1e-4  # the least magnitude that a group is scaled for, so that zeros stay zeros


class ExpertMap(NamedTuple):
    """The slots of a layer's experts. It changes in place, because graphs hold its addresses."""

    slots: Tensor  # int32 [experts, most copies]
    copies: Tensor  # int32 [experts]: how many of an expert's `slots` count
    tokens: Tensor  # int64 [slots]: how many each has been given


class UnpackedTokens(NamedTuple):
    """The rows that arrived for each slot, one slot after another. Those past them hold anything."""

    x: Tensor  # [rows, hidden]
    slots: Tensor  # int32 [rows, 1], and NO_EXPERT past the rows that arrived
    sums: Tensor  # [rows, hidden]: zeros


class DispatchKernels:
    def assign(self, experts: Tensor, expert_map: ExpertMap, first_copy: int) -> Tensor:
        """The slot for each of `experts`, [tokens, top_k], which is counted.

        An expert's copies take tokens in rotation, which starts at `first_copy`.
        """
        copies = torch.arange(len(experts), device=experts.device)[:, None] + first_copy
        valid = experts != NO_EXPERT
        slots = expert_map.slots[experts, copies % expert_map.copies[experts]]
        expert_map.tokens.index_add_(0, slots.flatten(), valid.flatten().long())
        return slots.where(valid, NO_EXPERT)

    def compress(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """x: [tokens, hidden]. Returns it in FP8, and float32 scales: [tokens, hidden / FP8_GROUP]."""
        groups = x.float().unflatten(1, (-1, FP8_GROUP))
        peaks = groups.abs().amax(2, keepdim=True).clamp_(min=FP8_FLOOR)
        return (groups * (FP8_MAX / peaks)).flatten(1).to(torch.float8_e4m3fn), peaks[..., 0] / FP8_MAX

    def expand(self, x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
        return (x.float() * scales.repeat_interleave(FP8_GROUP, -1)).to(dtype)

    def unpack(
        self, packed: Tensor, scales: Tensor | None, counts: Tensor, rows: int, dtype: torch.dtype
    ) -> UnpackedTokens:
        """packed: [slots, capacity, hidden], in FP8 if it has `scales`. `counts` has each slot's rows."""
        filled = _filled(packed, counts)
        arrived = packed[filled] if scales is None else self.expand(packed[filled], scales[filled], dtype)
        x = packed.new_zeros(rows, packed.shape[2], dtype=dtype)
        slots = counts.new_full((rows, 1), NO_EXPERT)
        x[: len(arrived)], slots[: len(arrived)] = arrived, filled.nonzero()[:, :1]
        return UnpackedTokens(x, slots, torch.zeros_like(x))

    def pack(self, x: Tensor, counts: Tensor, packed: Tensor) -> None:
        """Put the rows of `x` where `unpack` took them from."""
        packed[_filled(packed, counts)] = x[: int(counts.sum())]


def _filled(packed: Tensor, counts: Tensor) -> Tensor:
    return torch.arange(packed.shape[1], device=counts.device) < counts[:, None]
