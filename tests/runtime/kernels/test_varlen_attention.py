"""The fused attention among packed images, against its twin."""

import pytest
import torch

from baton_runtime.kernels.attention.varlen import FusedSegments
from baton_runtime.layers.vision.attention import Segments
from tests.support.kernels.compare import DEVICE, assert_close, exact, random


@pytest.mark.parametrize(("width", "turns"), [(80, True), (72, False), (64, False), (8, True)])
def test_the_kernel_equals_its_twin(width, turns):
    torch.manual_seed(0)
    lengths = [4, 70, 1, 16] if turns else [64, 130]
    qkv, angles = random(sum(lengths), 3, 2, width), torch.randn(sum(lengths), width // 2, device=DEVICE)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1) if turns else None
    twin = Segments(lengths)(exact(qkv), rotations)
    assert_close(FusedSegments(lengths, DEVICE)(qkv, rotations), twin)
