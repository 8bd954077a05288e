"""The FP8 KV cache at the sizes of real models, and in whole seeded models."""

import pytest
import torch

from baton_runtime.layers.attention.interface import AttentionShape, MLAShape
from tests.support.kernels import fp8_kv
from tests.support.kernels.mla import assert_attends_like_torch
from tests.support.models.checkpoints import random_prompts, relative_errors
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

# counts, lengths
STEPS = {
    "one-long-decode": ([1], [30000]),
    "wide": ([1] * 256, [*range(1, 256), 9000]),
    "mixed": ([1, 1, 4, 300, 700], [70, 1, 3000, 5000, 700]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_storing_heads():
    fp8_kv.assert_stores_heads_like_torch(32, 8, 128)


@pytest.mark.parametrize("interleaved", [False, True])
def test_storing_latents(interleaved):
    fp8_kv.assert_stores_latents_like_torch(512, interleaved)


@pytest.mark.parametrize("step", STEPS)
def test_attending_to_heads(step):
    fp8_kv.assert_attends_to_heads_like_torch(AttentionShape(32, 8, 128, 16, 256, 8192), *STEPS[step])


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", [16, 128])
def test_attending_to_latents(heads, step):
    assert_attends_like_torch(heads, MLAShape(512, 128, 64, 128), 16, 8192, *STEPS[step], stored=fp8_kv.FP8)


@pytest.mark.parametrize("mla", [False, True], ids=["heads", "mla"])
def test_a_whole_model_in_graphs_and_its_packed_cache(tmp_path, mla):
    model, prompts = fp8_kv.write_calibrated(tmp_path, mla), random_prompts(1, 7, 33, 300)
    options = {"dtype": "float32", "chunked_prefill_size": 50, "max_total_tokens": 4096}
    runner, *recorded = recorded_logits(model, prompts, 6, "cuda:0", kv_cache_dtype="fp8_e4m3", **options)
    assert runner.graph_steps >= 5
    errors = relative_errors(model, prompts, *recorded, fp8_kv.RoundingCache)
    assert errors.isfinite().all() and errors.median() < 5e-3, errors  # a few values round the other way

    pool = runner.pool
    sent = torch.randint(0x7F, (9 * pool.token_bytes,), dtype=torch.uint8)
    pool.unpack([[3]], 0, 9, sent)
    pool.pack([[3]], 0, 9, back := torch.empty_like(sent))
    assert back.equal(sent)
