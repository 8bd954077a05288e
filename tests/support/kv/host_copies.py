"""A round trip of a real KV pool's pages and states through host slots, on any device."""

import random

import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.kv_transfer.tiers.commands import SlotPlan
from baton_runtime.kv_transfer.tiers.host_memory import HostSlots
from baton_runtime.kv_transfer.tiers.load_buffer import LoadBuffer
from baton_runtime.model_runner.kv_pool import KVPool
from baton_runtime.protocol.worker_info import KVRegion

PLACES = 40


def _keys_and_values(layers, dtype, group=0, heads=(2, 4)):
    return tuple(KVRegion(name, layers, heads, 64, dtype, group) for name in "kv")


REGIONS = {
    "fp8": _keys_and_values((3, 7), "float8_e4m3fn"),
    "mla": (KVRegion("latent", (0, 3), (0, 1), 576, "bfloat16"),),
    "groups": (
        *_keys_and_values((0, 2), "bfloat16"),
        *_keys_and_values((0, 3), "bfloat16", group=1),
        *_keys_and_values((0, 3), "bfloat16", group=2, heads=(0, 1)),
    ),
    "hybrid": (
        *_keys_and_values((0, 2), "bfloat16"),
        KVRegion("conv", (0, 3), (0, 2), 3 * 96, "bfloat16", 1, is_state=True),
        KVRegion("state", (0, 3), (0, 2), 128 * 128, "float32", 1, is_state=True),
    ),
}


def kernels_for(device):
    if device.type != "cuda":
        return Kernels()
    from baton_runtime.kernels.fused import FusedKernels

    return FusedKernels(device)


def assert_round_trip(regions, device, buffer_bytes):
    """Some pages go to scattered slots in several segments, and come back into other pages."""
    pool, rng = KVPool(regions, PLACES, 16, device, kernels_for(device), PLACES), random.Random(0)
    buffers = [torch.empty(size * buffer_bytes, dtype=torch.uint8, device=device) for size in (1, 2)]
    loads = LoadBuffer(buffers[1], torch.cuda if device.type == "cuda" else None)
    for is_state in {region.is_state for region in regions}:
        own = (pool.layers[region.group, region.name] for region in regions if region.is_state == is_state)
        layers = [layer.view(torch.uint8) for each in own for layer in each]
        for layer in layers:
            layer.random_(256)
        before = [layer.clone() for layer in layers]
        slots = HostSlots(
            pool, is_state, SlotPlan(22, 8, sum(each.slot_bytes for each in pool.rows_of(is_state)))
        )
        for number in range(3):
            slots.add(number)
        sources, targets, on_host = (rng.sample(range(count), 17) for count in (PLACES, PLACES, 22))
        slots.write(sources, on_host, buffers[0])
        slots.load(targets, on_host, loads)
        for layer, old in zip(layers, before, strict=True):
            old[targets] = old[sources]
            assert torch.equal(layer, old)
        assert sum(map(len, slots.views(on_host[0]))) == slots.slot_bytes
        for number in range(3):
            slots.drop(number)
