"""A 64-bit checksum that a GPU and a CPU compute alike, in any order.

The bytes are rows of 32-bit words. Each row is multiplied by a fixed vector of odd numbers, the product is
mixed with the row's number, and the results are added up. So a word counts by its position, and a change to
one word always shows. It has no secret: it finds accidents, not forgeries.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

ROW_WORDS = 1024
ROW_BYTES = 4 * ROW_WORDS
FIRST_FACTOR, SECOND_FACTOR = 0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35  # odd, and within int64
ROWS_AT_ONCE = 2048  # torch's products take 16 MiB for these


def reference_checksum(data: Tensor) -> Tensor:
    """data: [bytes], uint8. Returns an int64 scalar."""
    whole = len(data) - len(data) % ROW_BYTES
    chunks = [aligned(data[:whole], 4), F.pad(data[whole:], (0, -len(data) % ROW_BYTES))]
    products = torch.cat([_multiply(p.view(torch.int32).view(-1, ROW_WORDS)) for p in chunks if len(p)])
    return _mix(products + _mix(torch.arange(len(products), device=data.device) + ROW_WORDS + 1)).sum()


def aligned(data: Tensor, unit: int) -> Tensor:
    """The same bytes, starting and ending at multiples of `unit`. Zeros at the end change no row."""
    if not data.storage_offset() % unit and not len(data) % unit:
        return data
    return torch.cat([data, data.new_zeros(-len(data) % unit)])


def _multiply(rows: Tensor) -> Tensor:
    weights = _weights(rows.device)
    if rows.device.type == "cpu":  # torch is several times slower with integers
        return torch.from_numpy(np.einsum("rw,w->r", rows.numpy(), weights.numpy()))
    return torch.cat([(some * weights).sum(1) for some in rows.split(ROWS_AT_ONCE)])


@cache
def _weights(device: torch.device) -> Tensor:
    return (_mix(torch.arange(ROW_WORDS, device="cpu") + 1) | 1).to(device)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 64-bit words. The masks make the shifts logical."""
    x = (x ^ (x >> 32 & 0xFFFFFFFF)) * FIRST_FACTOR
    x = (x ^ (x >> 32 & 0xFFFFFFFF)) * SECOND_FACTOR
    return x ^ (x >> 32 & 0xFFFFFFFF)
