"""FlashAttention-2, which FlashInfer uses for prompts on every GPU but Hopper, has room to split its keys."""

from functools import partial

import pytest
import torch

from baton_runtime.layers.attention.interface import AttentionShape, SplitAttention
from baton_runtime.layers.attention.reference import TorchAttention
from tests.support.kernels.compare import DEVICE, DTYPE, assert_close, metadata_of, random

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("heads", "kv_heads"), [(48, 2), (32, 2), (16, 1), (96, 8)])
def test_every_length_of_prompt_fits_when_many_heads_share_a_kv_head(monkeypatch, heads, kv_heads):
    import flashinfer

    from baton_runtime.layers.attention.flashinfer import FlashInferDecode, FlashInferExtend

    wrapper = partial(flashinfer.BatchPrefillWithPagedKVCacheWrapper, backend="fa2")
    monkeypatch.setattr(flashinfer, "BatchPrefillWithPagedKVCacheWrapper", wrapper)
    given = (shape := AttentionShape(heads, kv_heads, 128, 16, 256, 512)), DTYPE, DEVICE
    backend = SplitAttention(FlashInferExtend(*given), FlashInferDecode(*given))
    for count in range(2, 513):
        for cached in (0, 4096):
            backend.plan(metadata_of([count], [cached + count], 16))
            torch.cuda.synchronize()  # the next plan reuses its pinned memory
    layout, q = metadata_of([256], [4352], 16), random(256, heads, 128)
    cache = random(2, 272, 16, kv_heads, 128)
    assert_close(
        backend.plan(layout)(q, *cache), TorchAttention(shape).plan(layout)(q.float(), *cache.float())
    )
    backend.plan(metadata_of([1] * 255, [9] * 255, 16, padding=1))  # the largest graph of decodes
