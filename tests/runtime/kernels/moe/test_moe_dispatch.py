"""The kernels on the way to other ranks' experts, against their references."""

import pytest
import torch

from baton_runtime.kernels.moe.dispatch import FusedDispatchKernels
from baton_runtime.kernels.moe.dispatch_reference import DispatchKernels
from baton_runtime.kernels.moe.tiles import MoETiles, Tile
from baton_runtime.layers.moe.expert_slots import ExpertSlots
from baton_runtime.topology import Topology
from tests.support.kernels.compare import DEVICE, DTYPE, ON_GPU, assert_close, random
from tests.support.kernels.moe import assert_runs_like_torch, fused_with, random_weights, routing_for

reference, fused = DispatchKernels(), FusedDispatchKernels(DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("tokens", "load"), [(1, "even"), (200, "padded"), (200, "hot")])
def test_tokens_are_given_to_copies_in_turn_and_counted(tokens, load):
    routing, held, found = routing_for(load, tokens, 6, 3), [5, 0, 1, 2, 5, 3, 4, 5, 0, 2], []
    for kernels in (fused, reference):
        slots = ExpertSlots(6, 10, kernels, Topology(tp_size=2, dp_size=2, ep_size=2, rank=1), DEVICE)
        slots.hold(held)
        found.append((slots.assign(routing).experts.tolist(), slots.expert_map.tokens.tolist()))
    assert found[0] == found[1]
    assert [[[*held, -1][slot] for slot in row] for row in found[0][0]] == routing.experts.tolist()
    assert sum(found[0][1]) == (routing.experts >= 0).sum()


@pytest.mark.parametrize("tokens", [0, 1, 11])
def test_fp8_keeps_each_group_to_its_own_scale(tokens):
    x = random(tokens, 384) * torch.tensor([1e3, 0, 1e-2], device=DEVICE).repeat_interleave(128).to(DTYPE)
    (values, scales), theirs = fused.compress(x), reference.compress(x)
    torch.testing.assert_close(scales, theirs[1])
    torch.testing.assert_close(fused.expand(*theirs, DTYPE), reference.expand(*theirs, DTYPE))
    if ON_GPU:  # the interpreter does not round to FP8 as a GPU does
        error = (reference.expand(values, scales, torch.float32) - x).abs()
        assert (error <= x.float().abs() / 15.9 + scales.repeat_interleave(128, 1) / 1000).all()


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("counts", [[0, 0, 0], [9, 0, 4]])
def test_the_rows_that_arrived_are_unpacked_and_go_back_to_their_places(counts, fp8):
    packed, scales, arrived = random(3, 9, 384), None, sum(counts)
    if fp8:
        values, scales = reference.compress(packed.flatten(0, 1))
        packed, scales = values.view_as(packed), scales.view(3, 9, 3).mT.contiguous().mT  # as DeepEP has them
    counts = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    ours, theirs = (kernels.unpack(packed, scales, counts, 16, DTYPE) for kernels in (fused, reference))
    assert ours.slots.tolist() == theirs.slots.tolist()
    assert_close(ours.x[:arrived], theirs.x[:arrived].float())
    assert not ours.sums[:arrived].any()
    buffers = torch.zeros(2, 3, 9, 384, dtype=DTYPE, device=DEVICE)
    for kernels, buffer in zip((fused, reference), buffers, strict=True):
        kernels.pack(theirs.x, counts, buffer)
    assert torch.equal(*buffers)


def test_unpacked_rows_go_through_one_expert_each_and_empty_ones_through_none():
    kernels = fused_with(MoETiles(*[Tile(16, 32, 32, 4, 2)] * 2))
    assert_runs_like_torch(kernels, routing_for("padded", 20, 3, 1), random_weights(3, 64, 32))
