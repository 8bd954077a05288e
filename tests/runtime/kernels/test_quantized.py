import pytest
import torch

from baton_runtime.kernels.quantized import matmul
from baton_runtime.kernels.quantized.matrix import QuantScheme
from tests.support.kernels.moe import routing_for
from tests.support.kernels.quantized import (
    SCHEMES,
    assert_experts_run_like_torch,
    assert_multiplies_like_torch,
    assert_same_bits_in_any_batch,
    random_experts,
    random_matrix,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # of numpy, for NaNs in the padding

EVERY = SCHEMES | {"awq-32": QuantScheme("int4", None, 1, 32), "fp8-weights-only": QuantScheme("fp8", None)}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("name", EVERY)
def test_a_linear_with_a_norm_a_bias_and_a_gate(name, tokens):
    inputs = 384 if EVERY[name].weights == "int4" else 200  # 8-bit weights may end in part of a block
    weight = random_matrix(EVERY[name], 24 if tokens == 1 else 152, inputs)
    assert_multiplies_like_torch(weight, tokens, bias=True, norm=True, gated=True)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("name", SCHEMES)
def test_long_rows_are_taken_in_parts_and_added_to_the_residual(name, tokens):
    weight = random_matrix(SCHEMES[name], 6, 5120 if tokens == 1 else 1024)
    assert_multiplies_like_torch(weight, tokens, bias=True, add=True)


def test_a_matrix_that_ends_in_part_of_a_block_is_dequantized_without_gaps():
    assert random_matrix(SCHEMES["fp8-blocks"], 4, 200).dequantize().stride() == (200, 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["awq", "awq-32"])
def test_a_wide_tile_of_tokens_meets_4_bit_weights_that_are_scaled_first(name):
    assert_multiplies_like_torch(random_matrix(EVERY[name], 48, 256), 70, bias=True, norm=True, gated=True)


def test_many_tokens_meet_expanded_4_bit_weights():
    assert_multiplies_like_torch(random_matrix(QuantScheme("int4", None, 1, 64), 21, 192), 600, add=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEMES)
def test_experts_in_tiles(name):
    weights = random_experts(SCHEMES[name], 3, 256, 128)
    assert_experts_run_like_torch(weights, routing_for("padded", 9, 3, 2), rounds=True)


@pytest.fixture
def only_by_blocks(monkeypatch):
    monkeypatch.delattr(matmul, "matmul")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "parts"),
    [
        ("fp8-blocks", (512, 256), {"norm": True, "gated": True}),
        ("int8-blocks", (256, 256), {}),
        ("fp8-blocks", (128, 1024), {"add": True}),  # which is cut along its inputs
    ],
)
def test_many_tokens_meet_a_linear_in_whole_blocks(only_by_blocks, name, shape, parts):
    assert_multiplies_like_torch(random_matrix(SCHEMES[name], *shape), 70, bias=True, **parts)


@pytest.mark.slow
def test_many_tokens_meet_experts_in_whole_blocks(only_by_blocks):
    weights = random_experts(SCHEMES["fp8-blocks"], 3, 256, 128)
    assert_experts_run_like_torch(weights, routing_for("padded", 50, 3, 2), rounds=True)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [QuantScheme("fp8", "fp8", 32, 32), QuantScheme("int4", "fp8", 1, 32)])
def test_the_experts_of_one_token(scheme):
    weights = random_experts(scheme, 3, 32, 32)
    assert_experts_run_like_torch(weights, routing_for("hot", 1, 3, 2), rounds=False)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 9])
def test_experts_without_a_gate(tokens):
    weights = random_experts(QuantScheme("fp8", "fp8"), 3, 32, 32, halves=1)
    assert_experts_run_like_torch(weights, routing_for("even", tokens, 3, 2), rounds=tokens > 1)


@pytest.mark.slow
def test_deterministic_kernels_give_a_token_the_same_bits_in_any_batch():
    """Only integers can show it here, since numpy's matmul adds floats in an order of its own."""
    assert_same_bits_in_any_batch(SCHEMES["int8-blocks"], 66, [slice(0, 1), slice(7, 10)], hidden=1024)
