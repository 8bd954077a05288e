"""Attention for draft tokens: equally many for each sequence, at positions that only the device knows."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend, AttentionShape, MLAShape, PagedSequences
from baton_runtime.layers.attention.reference import MAX_GATHERED_TOKENS, PaddedBatch, _attend
from baton_runtime.layers.attention.reference_mla import TorchMLA


class VerifyMetadata(NamedTuple):
    positions: Tensor  # [sequences, queries]: contiguous, int32, and never falling along a row
    sequences: PagedSequences[Tensor]  # of which only the pages count
    first: int = 0  # no query sees a key before this one, unless it is there itself


PlanVerify = Callable[[VerifyMetadata], Attend]


def plan_reference(shape: AttentionShape, mla: MLAShape | None, metadata: VerifyMetadata) -> Attend:
    by_size: dict[int, list[int]] = {}
    for index, position in enumerate(metadata.positions[:, -1].tolist()):  # padding at most doubles the work
        by_size.setdefault(position.bit_length(), []).append(index)
    groups = []
    for bits, members in by_size.items():
        most = max(1, MAX_GATHERED_TOKENS >> bits)
        groups += [_group(shape, metadata, members[i : i + most]) for i in range(0, len(members), most)]
    if mla:
        return partial(TorchMLA(shape, mla)._attend, groups)
    return partial(_attend, groups, shape.scale or shape.width**-0.5, shape.cap)


def _group(shape: AttentionShape, metadata: VerifyMetadata, members: list[int]) -> PaddedBatch:
    sequences, size, window, device = (
        metadata.sequences,
        shape.page_size,
        shape.window,
        metadata.positions.device,
    )
    chosen, width = torch.tensor(members, device=device), metadata.positions.shape[1]
    positions = metadata.positions[chosen]
    earliest = positions.clamp(max=metadata.first)
    if window:
        earliest = earliest.maximum(positions // window * window if shape.chunked else positions - window + 1)
    keys = torch.arange(int(earliest.min()), int(positions.max()) + 1, device=device)
    clamped = keys.clamp(
        earliest[:, :1], positions[:, -1:]
    )  # other memory may hold NaNs that no mask removes
    slots = (
        sequences.pages[sequences.page_starts[chosen, None] + clamped // size].long() * size + clamped % size
    )
    visible = (keys >= earliest[..., None]) & (keys <= positions[..., None])
    return PaddedBatch(chosen[:, None] * width + torch.arange(width, device=device), slots, visible[:, None])
