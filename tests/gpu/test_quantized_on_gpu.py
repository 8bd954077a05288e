"""The quantized kernels at the sizes of real models, and whole seeded models in each format.

Most of the time goes to compiling, and each format has its own kernels: `-k` divides it well among processes.
"""

from functools import cache

import pytest
import torch

from tests.support.kernels.moe import routing_for
from tests.support.kernels.quantized import (
    SCHEMES,
    assert_experts_run_like_torch,
    assert_multiplies_like_torch,
    experts,
    random_experts,
    random_matrix,
)
from tests.support.models.checkpoints import random_prompts, relative_errors, write_checkpoint
from tests.support.models.moe import write_in_whole_blocks
from tests.support.models.quantizers import write_quantized
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

# Llama-3-8B's MLP, and the first product of DeepSeek-V3's attention, whose last block has 64 rows.
LINEARS = {
    "up": ((28672, 4096), {"norm": True, "gated": True}),
    "down": ((4096, 14336), {"add": True}),
    "latent": ((2112, 7168), {"norm": True, "bias": True}),
}
OPTIONS = {"attention_backend": "triton", "chunked_prefill_size": 256, "max_total_tokens": 4096}
matrix_of, experts_of = cache(random_matrix), cache(random_experts)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("tokens", [1, 2, 17, 64, 100, 200, 500, 1100])
@pytest.mark.parametrize("layer", LINEARS)
@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "w4afp8"])  # that is for experts
def test_a_linear(name, layer, tokens):
    shape, parts = LINEARS[layer]
    assert_multiplies_like_torch(matrix_of(SCHEMES[name], *shape), tokens, **parts)


@pytest.mark.parametrize("tokens", [1, 3, 64, 255, 500, 2049])
@pytest.mark.parametrize("load", ["even", "hot", "padded"])
@pytest.mark.parametrize("name", SCHEMES)
def test_experts(name, load, tokens):
    routing = routing_for(load, tokens, 64, 8)
    if load == "padded":  # there is always a real token
        routing.experts[0] = torch.arange(8)
    assert_experts_run_like_torch(experts_of(SCHEMES[name], 64, 2048, 768), routing, rounds=tokens > 1)


@pytest.mark.parametrize("tokens", [1, 64])
@pytest.mark.parametrize("name", SCHEMES)
def test_experts_in_a_graph_follow_a_later_routing(name, tokens):
    def replaying(x, routing, weights):
        earlier, graph, out = routing_for("hot", tokens, 64, 8), torch.cuda.CUDAGraph(), torch.zeros_like(x)
        experts.run(x, earlier, weights)(out)
        with torch.cuda.graph(graph):
            experts.run(x, earlier, weights)(out)

        def replay(residual):
            for held, new in zip((*earlier, out), (*routing, residual), strict=True):
                held.copy_(new)
            graph.replay()
            return out

        return replay

    weights, routing = experts_of(SCHEMES[name], 64, 2048, 768), routing_for("even", tokens, 64, 8)
    assert_experts_run_like_torch(weights, routing, tokens > 1, replaying)


def assert_near_transformers(model, dequantized, bound, **options):
    """By the median, since rounding sends a few tokens to other experts. A wrong layout errs by about 1."""
    prompts = random_prompts(1, 7, 33, 300)
    runner, outputs, logits = recorded_logits(model, prompts, 6, "cuda:0", **OPTIONS, **options)
    assert runner.graph_steps >= 5
    errors = relative_errors(dequantized, prompts, outputs, logits)
    assert errors.isfinite().all() and errors.median() < bound, errors


@pytest.mark.parametrize(
    ("form", "bound"), [("fp8-blocks", 0.25), ("int8-blocks", 0.1), ("awq", 0.06), ("w4afp8", 0.25)]
)
def test_a_whole_sparse_model(tmp_path, form, bound):
    source, dequantized = write_in_whole_blocks(tmp_path / "source"), str(tmp_path / "dequantized")
    assert_near_transformers(
        write_quantized(source, tmp_path / "packed", form, dequantized=dequantized), dequantized, bound
    )


def test_a_whole_dense_model_that_is_quantized_at_the_start(tmp_path):
    shape = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}
    source, dequantized = (
        write_checkpoint(tmp_path / "source", "Qwen2", **shape),
        str(tmp_path / "dequantized"),
    )
    write_quantized(source, tmp_path / "packed", "fp8-channel", dequantized=dequantized)
    assert_near_transformers(source, dequantized, 0.25, quantization="fp8")
