"""Attention among the patches of images that are packed into one sequence."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

# qkv [patches, 3, heads, width], which may be overwritten, and perhaps float32 cos_sin [patches, width]
# of cosines and then sines -> [patches, heads, width]
AttendPacked = Callable[[Tensor, Tensor | None], Tensor]


class SegmentAttention:
    """A patch sees all of its segment, which is an image or a window of one, and nothing else."""

    def __init__(self, lengths: list[int]) -> None:
        self._lengths = lengths

    def __call__(self, qkv: Tensor, cos_sin: Tensor | None) -> Tensor:
        if cos_sin is not None:
            cos, sin = cos_sin[:, None, None].chunk(2, dim=-1)
            low, high = qkv[:, :2].chunk(2, dim=-1)
            qkv[:, :2] = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
        segments = qkv.permute(1, 2, 0, 3)[:, None].split(self._lengths, dim=3)
        return torch.cat([F.scaled_dot_product_attention(*each)[0].transpose(0, 1) for each in segments])


def packed_attention(lengths: list[int], device: torch.device) -> AttendPacked:
    if device.type != "cuda":
        return SegmentAttention(lengths)
    from baton_runtime.kernels.attention.varlen import FusedSegmentAttention

    return FusedSegmentAttention(lengths, device)
