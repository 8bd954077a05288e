"""The fused attention among packed images, against its reference."""

import pytest
import torch

from baton_runtime.kernels.attention.varlen import FusedSegmentAttention
from baton_runtime.layers.vision.attention import SegmentAttention
from tests.support.kernels.compare import DEVICE, assert_close, exact, random


@pytest.mark.parametrize(("width", "rotates"), [(80, True), (72, False), (64, False), (8, True)])
def test_the_kernel_equals_its_reference(width, rotates):
    torch.manual_seed(0)
    lengths = [4, 70, 1, 16] if rotates else [64, 130]
    qkv, angles = random(sum(lengths), 3, 2, width), torch.randn(sum(lengths), width // 2, device=DEVICE)
    cos_sin = torch.cat([angles.cos(), angles.sin()], dim=1) if rotates else None
    theirs = SegmentAttention(lengths)(exact(qkv), cos_sin)
    assert_close(FusedSegmentAttention(lengths, DEVICE)(qkv, cos_sin), theirs)
