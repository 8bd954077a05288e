"""Damaged KV is caught on the card, whether the slots are in its memory or in the host's."""

import random

import pytest
import torch

from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.protocol.worker_info import StagingEndpoint
from tests.support.kernels.compare import DEVICE, fused
from tests.support.kv.layouts import DENSE, MIXED, layout_of, random_hybrid_layouts, random_layouts
from tests.support.kv.staging import CPU, FP8, PLAIN, Replica, assert_damage_is_caught, assert_state_arrives

pytestmark = pytest.mark.gpu


def slots_in(home):
    """A transport within this process, whose own memory CUDA IPC would refuse to open."""
    exposed = []

    class Transport:
        def __init__(self, device):
            self._pinned = home == CPU and device != CPU

        def allocate(self, size):
            return torch.empty(size, dtype=torch.uint8, device=home, pin_memory=self._pinned)

        def expose(self, size):
            exposed.append(self.allocate(size))
            return exposed[-1], StagingEndpoint("test", "", len(exposed) - 1, size)

        def open(self, endpoint):
            def read(offset, into):
                into.copy_(exposed[endpoint.base][offset : offset + len(into)].cpu())

            return read

    return Transport


@pytest.mark.parametrize("formats", [DENSE, MIXED, FP8], ids=["dense", "mixed", "fp8"])
@pytest.mark.parametrize(
    ("sender", "home"), [(DEVICE, DEVICE), (DEVICE, CPU), (CPU, CPU)], ids=["card", "host", "from a CPU"]
)
def test_damaged_kv_is_refused_and_whole_kv_is_taken(sender, home, formats):
    rng, transport = random.Random(3), slots_in(home)
    source, destination = random_layouts(rng, formats)
    prefill = Replica(source, 4, True, transport, device=sender, kernels=PLAIN if sender == CPU else fused)
    decode = Replica(destination, 3, False, transport, device=DEVICE, kernels=fused)
    assert_damage_is_caught(prefill, decode, rng)


@pytest.mark.parametrize("home", [DEVICE, CPU], ids=["card", "host"])
@pytest.mark.parametrize("seed", range(4))
def test_a_state_arrives_whole(seed, home):
    rng, transport = random.Random(seed), slots_in(home)
    source, destination = random_hybrid_layouts(rng)
    prefill = Replica(source, 4, True, transport, device=DEVICE, kernels=fused)
    assert_state_arrives(
        prefill, Replica(destination, 3, False, transport, device=DEVICE, kernels=fused), rng
    )


def test_taking_checksums_does_not_wait_for_the_card():
    pool = KVPool(layout_of(DENSE, [0, 2], 2, 1)[0], 2, 16, DEVICE, fused)
    slot = torch.empty(32 * pool.token_bytes, dtype=torch.uint8, pin_memory=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        packed, unpacked = pool.pack([[0, 1]], 0, 32, slot), pool.unpack([[1, 0]], 0, 32, slot)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert packed.tolist() == unpacked.tolist() == [int(PLAIN.checksum(half)) for half in slot.chunk(2)]
