"""The packing of tensors with equally many rows into one, so that one collective carries them all."""

from collections.abc import Sequence

import torch
from torch import Tensor


def join_rows(parts: Sequence[Tensor]) -> Tensor:
    """Each part is [rows, its width], of any type. Returns bytes."""
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def split_rows(joined: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Contiguous parts with the widths and types of `like`, and the rows of `joined`."""
    parts = [part.new_empty(len(joined), part.shape[1]) for part in like]
    widths = [part.shape[1] * part.itemsize for part in parts]
    for part, columns in zip(parts, joined.split(widths, 1), strict=True):
        part.view(torch.uint8).copy_(columns)
    return parts
