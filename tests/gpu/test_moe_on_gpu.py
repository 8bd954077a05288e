"""The kernels of experts and MLA at the sizes of real models, and whole seeded models."""

import pytest
import torch
from msgspec.structs import replace

from baton_runtime.kernels.launching import shared_bytes
from baton_runtime.kernels.moe.fused import FusedExpertKernels
from baton_runtime.kernels.moe.reference import ExpertWeights, Routing, TopKConfig
from baton_runtime.kernels.moe.tiles import ExpertShape, fallback
from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention.interface import MLAShape
from baton_runtime.layers.attention.triton_mla import TritonAbsorbed
from baton_runtime.tools.tuning import cli
from tests.support.kernels.compare import DEVICE, assert_close, exact, fused, random
from tests.support.kernels.mla import assert_attends_like_torch
from tests.support.kernels.moe import (
    assert_routes_like_torch,
    assert_runs_like_torch,
    fused_with,
    random_weights,
    reference_experts,
    routing_for,
)
from tests.support.models.checkpoints import assert_logits_match, random_prompts
from tests.support.models.moe import MOE_FAMILIES, write_moe
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

TOKENS = [1, 2, 3, 8, 17, 64, 255, 1025, 8192]
SHAPES = {"qwen3-moe": ExpertShape(128, 8, 2048, 768, 0), "deepseek-lite": ExpertShape(64, 6, 2048, 1408, 0)}
TOP_K_CONFIGS = {
    "qwen3-moe": TopKConfig(experts=128, top_k=8, renormalize=True),
    "deepseek-v2": TopKConfig(experts=160, top_k=6, groups=8, top_groups=3, scale=16),
    "deepseek-v3": TopKConfig(experts=256, top_k=8, sigmoid=True, has_correction_bias=True, groups=8,
                              top_groups=4, renormalize=True, scale=2.5),
}  # fmt: skip
# counts, lengths
STEPS = {
    "one-token": ([1], [1]),
    "one-long-decode": ([1], [30000]),
    "wide": ([1] * 256, [*range(1, 256), 9000]),
    "both-forms": ([1, 1, 4, 100, 300, 700], [70, 1, 3000, 1100, 5000, 700]),
    "several-passes": ([500], [20000]),
    "one-chunk": ([8192], [8192]),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=SHAPES)
def layer(request):
    shape, room = SHAPES[request.param], shared_bytes(DEVICE)
    kernels = FusedExpertKernels(fused, DEVICE, lambda tokens: fallback(shape, tokens, 2, room))
    return shape, kernels, random_weights(shape.experts, shape.hidden, shape.width)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("name", TOP_K_CONFIGS)
def test_scoring_and_routing(name, tokens):
    x, norm = random(tokens, 2048), NormWeights(random(2048), 1e-6)
    router = random(TOP_K_CONFIGS[name].experts, 2048, scale=2048**-0.5)
    ours, theirs = (
        fused_with(None).score(x, norm, router),
        reference_experts.score(exact(x), exact(norm), exact(router)),
    )
    assert_close(ours[0], theirs[0])
    assert_close(ours[1], theirs[1])
    assert_routes_like_torch(TOP_K_CONFIGS[name], tokens, actual=tokens - tokens // 3)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("load", ["even", "gaps", "hot", "padded"])
def test_experts(layer, load, tokens):
    shape, kernels, weights = layer
    assert_runs_like_torch(kernels, routing_for(load, tokens, shape.experts, shape.top_k), weights)


@pytest.mark.parametrize("tokens", [1, 64])
def test_experts_whose_weights_lie_beyond_32_bits_of_index(tokens):
    shape, last = ExpertShape(160, 8, 7168, 2048, 0), random_weights(8, 7168, 2048)  # DeepSeek-V3's experts
    weights = ExpertWeights(*(part.new_zeros(shape.experts, *part.shape[1:]) for part in last))
    for whole, part in zip(weights, last, strict=True):
        whole[-8:] = part
    routing, (x, out) = routing_for("even", tokens, 8, 8), random(2, tokens, shape.hidden)
    expected = reference_experts.run(exact(x), routing, ExpertWeights(*map(exact, last)))(exact(out))
    kernels = fused_with(fallback(shape, tokens, 2, shared_bytes(DEVICE)))
    moved = Routing(routing.experts + shape.experts - 8, routing.weights)
    assert_close(kernels.run(x, moved, weights)(out), expected)


@pytest.mark.parametrize("tokens", [1, 64, 1025])
def test_a_graph_of_the_experts_follows_any_later_routing(layer, tokens):
    shape, kernels, weights = layer
    (x, out), graph = random(2, tokens, shape.hidden), torch.cuda.CUDAGraph()
    routing = routing_for("hot", tokens, shape.experts, shape.top_k)
    kernels.run(x, routing, weights)(out)
    with torch.cuda.graph(graph):
        kernels.run(x, routing, weights)(out.zero_())
    for load in ("even", "gaps", "padded"):
        routing = Routing(
            *map(torch.Tensor.copy_, routing, routing_for(load, tokens, shape.experts, shape.top_k))
        )
        graph.replay()
        assert_close(
            out, reference_experts.run(exact(x), routing, ExpertWeights(*map(exact, weights)))(exact(x) * 0)
        )


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("backend", ["triton", "flashinfer"])
def test_latent_attention(backend, heads, step):
    kernel = TritonAbsorbed
    if backend == "flashinfer":
        from baton_runtime.layers.attention.flashinfer_mla import FlashInferAbsorbed as kernel
    assert_attends_like_torch(heads, MLAShape(512, 128, 64, 128), 16, 8192, *STEPS[step], kernel=kernel)


def assert_float32_matches_transformers(model):
    prompts = random_prompts(1, 7, 33, 300)
    options = {"dtype": "float32", "chunked_prefill_size": 50, "max_total_tokens": 4096}
    runner, outputs, logits = recorded_logits(
        model, prompts, 6, "cuda:0", attention_backend="triton", **options
    )
    assert runner.graph_steps >= 5
    assert_logits_match(model, prompts, outputs, logits, atol=1e-3)


@pytest.mark.parametrize("name", MOE_FAMILIES)
def test_in_float32_a_family_gives_the_logits_of_transformers(name, tmp_path):
    assert_float32_matches_transformers(write_moe(tmp_path, name))


@pytest.mark.parametrize("name", ["deepseek-v2", "qwen2-moe"])
@pytest.mark.parametrize("overlap", [False, True])
def test_the_shared_experts_stream_changes_nothing(name, overlap, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "baton_runtime.model_runner.backends.fallback", lambda *a: replace(fallback(*a), overlap=overlap)
    )
    assert_float32_matches_transformers(write_moe(tmp_path, name))


def test_a_worker_runs_with_the_table_that_was_tuned_for_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("BATON_TUNING_DIR", str(tmp_path / "tables"))
    model = write_moe(tmp_path / "model", "deepseek-v2")
    assert cli.main([model, "--dtype=float32", "--tokens", "1", "64"]) == 0
    with caplog.at_level("INFO", "baton_runtime"):
        assert_float32_matches_transformers(model)
    assert f"the tiles of {tmp_path}" in caplog.text
