"""The LoRA kernels in Triton's interpreter."""

from unittest import mock

import numpy as np
import pytest

from baton_runtime.kernels import lora
from tests.support.kernels.compare import assert_adapts_like_torch, assert_same_bits_in_any_batch_and_slot

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def few_tokens_take_large_tiles():
    with mock.patch.object(lora, "MOST_TOKENS_IN_SMALL_TILES", 16):
        yield


@pytest.mark.parametrize(
    "case",
    [
        (1, 40, [24], [512, 1], False),
        (9, 70, [72, 24, 30], [3, 0, 20], False),
        (37, 100, [130, 130], [0, 33, 5], True),
    ],
    ids=str,
)
def test_the_kernels_equal_torch(case):
    assert_adapts_like_torch(*case)


def sum_in_order(a, b, dtype):
    """The order of BLAS's sums depends on a tile's size and on a row's place in it, and a GPU's does not."""
    return (a[:, :, None] * b).cumsum(1, dtype)[:, -1]


def test_a_token_gets_the_same_bits_in_any_batch_and_slot(monkeypatch):
    monkeypatch.setattr(np, "matmul", sum_in_order)
    assert_same_bits_in_any_batch_and_slot(20, 300, [24], [20, 7, 16], False, [slice(19, 20), slice(7, 16)])
