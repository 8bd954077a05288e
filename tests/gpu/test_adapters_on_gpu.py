"""LoRA's kernels at the sizes of an 8B model, and mixed batches in graphs against the CPU's logits."""

import pytest
import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.registry import read_config
from benchmarks.adapters import write_random_adapter
from tests.support.kernels.compare import assert_adapts_like_torch, assert_same_bits_in_any_batch_and_slot
from tests.support.models.checkpoints import random_prompts, write_checkpoint
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

# inputs, heights, each adapter's rank, gated
PRODUCTS = {
    "qkv": (4096, [4096, 1024, 1024], [16, 8, 0, 64, 16, 1, 16, 16, 16, 32], False),
    "gate-up": (4096, [14336, 14336], [16, 8, 0, 64], True),
    "down": (14336, [4096], [16] * 40, False),
    "ragged-high-rank": (1000, [700, 700], [512, 3, 130], True),
}


@pytest.mark.parametrize("tokens", [1, 64, 1500])
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_kernels_equal_torch(product, tokens):
    assert_adapts_like_torch(tokens, *PRODUCTS[product])


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_token_gets_the_same_bits_in_any_batch_and_slot(product):
    parts = slice(-1, None), slice(700, 767), slice(900, 1412), slice(301, 1400)
    assert_same_bits_in_any_batch_and_slot(1500, *PRODUCTS[product], parts)


@pytest.mark.parametrize(
    ("options", "most"),
    [({"dtype": "float32"}, 1e-3), ({"dtype": "bfloat16", "quantization": "fp8"}, 0.25)],
    ids=str,
)
def test_a_mixed_batch_in_graphs_follows_the_cpu(tmp_path, options, most):
    model = write_checkpoint(tmp_path / "model", hidden_size=128, intermediate_size=256, head_dim=32)
    config = read_config(Checkpoint(model, None).config, None)
    adapters = [write_random_adapter(tmp_path / str(rank), config, rank, size=1) for rank in (4, 16, 24)]
    shared = {
        "chunked_prefill_size": 50,
        "context_length": 256,
        "max_total_tokens": 2048,
        "adapters": adapters,
    }
    prompts, chosen = random_prompts(30, 9, 1, 120, 12), [1, 0, 3, 2, 1]
    runner, outputs, logits = recorded_logits(model, prompts, 5, "cuda:0", chosen, **shared, **options)
    assert runner.graph_steps >= 5

    forced = [
        prompt + output[:step] for prompt, output in zip(prompts, outputs, strict=True) for step in range(5)
    ]
    each = [adapter for adapter in chosen for _ in range(5)]
    expected = torch.cat(recorded_logits(model, forced, 1, "cpu", each, **shared)[2])
    errors = (torch.cat(logits).cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < 2 * most and errors.median() < most, errors
