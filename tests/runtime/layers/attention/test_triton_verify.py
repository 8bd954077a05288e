"""The attention kernels of steps that verify draft tokens, against the torch reference."""

import pytest
import torch

from baton_runtime.layers.attention.interface import AttentionShape, MLAShape, PagedSequences
from baton_runtime.layers.attention.triton_verify import TritonVerify
from baton_runtime.layers.attention.verify import VerifyMetadata, plan_reference
from tests.support.runners.in_process import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def fused(shape):
    return TritonVerify(shape, torch.float32, torch.device(DEVICE))


@pytest.fixture(params=[0, 1], ids=["all-keys", "from-the-second-key"])
def metadata(request):
    torch.manual_seed(0)
    positions = torch.tensor([[0, 0, 0], [62, 63, 64], [150, 151, 151]], dtype=torch.int32, device=DEVICE)
    starts = torch.tensor([0, 1, 6, 16], dtype=torch.int32, device=DEVICE)
    sequences = PagedSequences(None, starts, None, None, torch.randperm(16).int().to(DEVICE))
    return VerifyMetadata(positions, sequences, request.param)


@pytest.mark.parametrize(
    "kind", [{}, {"sinks": True}, {"window": 70, "cap": 2.0}, {"window": 64, "chunked": True}], ids=str
)
def test_per_head_attention_equals_the_reference(metadata, kind):
    shape = AttentionShape(6, 2, 24, 16, 3, 9, **kind)
    given = [torch.randn(size, device=DEVICE) for size in ((9, 6, 24), (16, 16, 2, 24), (16, 16, 2, 24))]
    given += [torch.linspace(0, 5, 6, device=DEVICE)] * shape.sinks
    expected = plan_reference(shape, None, metadata)(*given)
    torch.testing.assert_close(fused(shape)(metadata)(*given), expected, atol=1e-4, rtol=1e-4)


def test_mla_equals_the_reference(metadata):
    shape = AttentionShape(2, 1, 24, 16, 3, 9, mla=MLAShape(32, 16, 8, 20))
    given = [torch.randn(size, device=DEVICE) / 2 for size in ((9, 2, 24), (16, 16, 1, 40), (2, 36, 32))]
    expected = plan_reference(shape, shape.mla, metadata)(*given)
    torch.testing.assert_close(fused(shape)(metadata)(*given), expected, atol=1e-4, rtol=1e-4)
