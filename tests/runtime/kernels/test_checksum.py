"""The checksum of KV in transit: on the GPU, or in Triton's interpreter."""

from itertools import combinations

import pytest
import torch

from baton_runtime.kernels.checksum_reference import ROW_BYTES
from tests.support.kernels.compare import DEVICE, ON_GPU, fused, torch_kernels


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))


@pytest.mark.parametrize("offset", [0, 1, 4])
@pytest.mark.parametrize("size", [1, 18, ROW_BYTES, 33 * ROW_BYTES + 48, *[(128 << 20) - 16] * ON_GPU])
def test_every_device_and_kernel_gives_the_same_checksum_wherever_the_bytes_lie(size, offset):
    data = noise(size + 8)
    expected, there = int(torch_kernels.checksum(data[offset : offset + size].clone())), data.to(DEVICE)
    assert [int(each.checksum(there[offset : offset + size])) for each in (torch_kernels, fused)] == [
        expected
    ] * 2


def test_the_checksum_stays_what_workers_of_other_versions_compute():
    assert int(torch_kernels.checksum((torch.arange(10_000) % 251).to(torch.uint8))) == 3070860645149082398


@pytest.mark.parametrize("block", [1, 2, 4, 256, ROW_BYTES, 16 * ROW_BYTES])
def test_blocks_count_by_their_place(block):
    blocks, seen = noise(8 * block).view(8, block), set()
    orders = [torch.arange(8).roll(shift) for shift in range(8)]
    for pair in combinations(range(8), 2):
        orders.append(order := torch.arange(8))
        order[list(pair)] = order[list(pair)].flip(0)
    for order in orders:
        seen.add(int(torch_kernels.checksum(blocks[order].flatten())))
    assert len(seen) == len(orders)


def test_no_two_changes_of_sign_cancel():
    """They would in a sum or an XOR of words, with weights or without."""
    places = [row * ROW_BYTES + 4 * word + 3 for row in range(3) for word in range(12)]
    changes, seen = [(), *combinations(places, 1), *combinations(places, 2)], set()
    for change in changes:
        data = torch.zeros(3 * ROW_BYTES, dtype=torch.uint8)
        data[list(change)] = 0x80
        seen.add(int(torch_kernels.checksum(data)))
    assert len(seen) == len(changes)
