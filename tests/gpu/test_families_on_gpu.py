"""Windows, chunks and caps at the sizes of real heads, and whole seeded models in graphs."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention.interface import AttentionShape, SplitAttention
from baton_runtime.layers.attention.reference import TorchAttention
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from tests.support.kernels.compare import (
    DEVICE,
    DTYPE,
    assert_close,
    exact,
    fused,
    metadata_of,
    random,
    torch_kernels,
)
from tests.support.models.checkpoints import random_prompts, relative_errors
from tests.support.models.fallback import write_fallback
from tests.support.models.families import write_family
from tests.support.models.moe import write_moe
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

SHAPES = {
    "gemma2": AttentionShape(16, 8, 256, 16, 64, 2048, window=4096, cap=5.0),
    "gemma4-whole": AttentionShape(32, 4, 512, 16, 64, 2048, scale=0.05),
    "phi3": AttentionShape(32, 32, 96, 16, 64, 2048, window=2047),
    "llama4": AttentionShape(40, 8, 128, 16, 64, 2048, window=2048, chunked=True),
}
OPTIONS = {"chunked_prefill_size": 50, "context_length": 512, "max_total_tokens": 2048}
PROMPTS = random_prompts(1, 17, 38, 200)


@pytest.mark.parametrize("name", SHAPES)
def test_attention(name):
    torch.manual_seed(0)
    shape, layout = SHAPES[name], metadata_of([1, 1, 1, 1, 300, 700], [3, 2048, 2049, 5000, 4200, 700], 16)
    q = random(layout.tokens, shape.heads, shape.width, scale=2)
    keys, values = random(2, len(layout.host.pages), 16, shape.kv_heads, shape.width)
    backend = SplitAttention(TritonExtend(shape, DTYPE, DEVICE), TritonDecode(shape, DTYPE, DEVICE))
    expected = TorchAttention(shape).plan(layout)(exact(q), exact(keys), exact(values))
    assert_close(backend.plan(layout)(q, keys, values), expected)


@pytest.mark.parametrize("rotary", [64, 128])
def test_rotating_neighbours(rotary):
    torch.manual_seed(0)
    qkv, cache, norm = random(5, 36 * 128), random(2, 4, 3, 2, 128), NormWeights(random(128), 1e-2)
    angles, slots = torch.rand(5, rotary // 2, device=DEVICE) * 6, torch.arange(5, device=DEVICE).int()
    where, expected_cache = (torch.cat([angles.cos(), angles.sin()], 1), slots, slots), exact(cache)
    expected = torch_kernels.rotate_and_store(
        exact(qkv), (exact(norm),) * 2, *where, *expected_cache, None, True
    )
    assert_close(fused.rotate_and_store(qkv, (norm, norm), *where, *cache, None, True), expected)
    assert_close(cache, expected_cache)


def assert_close_in_graphs(model, median, **options):
    runner, *recorded = recorded_logits(model, PROMPTS, 6, "cuda:0", **OPTIONS, **options)
    errors = relative_errors(model, PROMPTS, *recorded)
    print(runner.attention.name, "median", errors.median(), "largest", errors.max())
    assert runner.graph_steps >= 5
    assert errors.isfinite().all() and errors.median() < median, errors
    return errors


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4", "glm4", "ministral3", "phi3", "llama4-scout"])
def test_a_whole_model_in_float32(tmp_path, name):
    errors = assert_close_in_graphs(write_family(tmp_path, name), 1e-3, dtype="float32")
    assert errors.max() < 1e-2, errors


def test_chunks_beside_whole_layers(tmp_path):
    model = write_family(tmp_path, "llama4-scout", head_dim=128)
    assert_close_in_graphs(model, 0.08, dtype="bfloat16")


@pytest.mark.parametrize(("options", "median"), [({}, 0.08), ({"quantization": "fp8"}, 0.3)], ids=str)
def test_gemmas_float32_norms_beside_bfloat16_activations(tmp_path, options, median):
    assert_close_in_graphs(write_family(tmp_path, "gemma2"), median, dtype="bfloat16", **options)


# The published widths. Every expert is chosen, so that rounding changes no choice.
LATENTS = {"n_routed_experts": 4, "num_experts_per_tok": 4, "qk_rope_head_dim": 64, "head_dim": 64}
WIDTHS = {
    "glm4-moe-lite": LATENTS | {"kv_lora_rank": 512, "qk_nope_head_dim": 192, "v_head_dim": 256,
                                "num_attention_heads": 20, "num_key_value_heads": 20},
    "minimax-m2": {"num_experts_per_tok": 6, "head_dim": 128, "num_attention_heads": 12},
    "mistral4": LATENTS | {"kv_lora_rank": 256, "qk_nope_head_dim": 64, "v_head_dim": 128},
}  # fmt: skip


@pytest.mark.parametrize("name", WIDTHS)
def test_an_moe_family_with_its_published_heads(tmp_path, name):
    """YaRN sharpens Mistral's scores, so that even torch's kernels are off by 0.06 in bfloat16."""
    median = 0.15 if name == "mistral4" else 0.08
    assert_close_in_graphs(write_moe(tmp_path, name, **WIDTHS[name]), median, dtype="bfloat16")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("cohere2", {}),
        ("gpt2", {"hidden_size": 256}),
        ("olmoe", {"num_experts_per_tok": 4}),
        ("smollm3", {"head_dim": 128}),
    ],
)
def test_the_fallback_in_graphs(tmp_path, kind, changes):
    assert_close_in_graphs(write_fallback(tmp_path, kind, **changes), 0.08, dtype="bfloat16")


def test_the_fallback_does_without_graphs_where_transformers_waits_for_the_gpu(tmp_path):
    """In float32, torch's grouped matmul reads the experts' counts on the host."""
    model = write_fallback(tmp_path, "olmoe")
    _, *recorded = recorded_logits(model, PROMPTS, 3, "cuda:0", dtype="float32", **OPTIONS)
    assert relative_errors(model, PROMPTS, *recorded).median() < 1e-3


@pytest.mark.parametrize("name", ["gemma4", "gemma4-e2b"])
def test_gemma4_with_its_published_heads(tmp_path, name):
    """Its scores are not scaled, so seeded norms of 1 would make rounding decide what a query attends to."""
    model = write_family(tmp_path, name, head_dim=256, global_head_dim=512)
    weights = load_file(file := Path(model, "model.safetensors"))
    save_file({key: t / (16 if "q_norm" in key else 1) for key, t in weights.items()}, file, {"format": "pt"})
    assert_close_in_graphs(model, 0.08, dtype="bfloat16")
