"""Sums over more than two ranks, in an order that depends on nothing."""

import pytest
import torch

from tests.support.processes.ranks import Ranks
from tests.support.runners.ordered_sums import distinct_dp_sums, distinct_sums, rows_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    with Ranks(6) as processes:
        yield processes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_row_of_every_size_is_added_in_the_order_of_the_ranks(ranks, dtype):
    expected = sum(rows_of(rank, 1, dtype).float() for rank in range(3)).to(dtype).tolist()
    assert ranks.run(distinct_sums, {"tp_size": 3}, [1, 7, 2000], dtype) == [expected] * 3


def test_a_sum_is_the_same_on_every_dp_rank_whether_rows_are_padded_or_packed(ranks):
    sums = ranks.run(distinct_dp_sums, {"tp_size": 6, "attn_dp_size": 3}, [[2, 2, 2], [1, 40, 1], [5, 3, 4]])
    assert len(sums[0]) == 1 and sums == [sums[0]] * 6
    exact = sum(rows_of(rank, 1).float() for rank in range(6))
    torch.testing.assert_close(torch.tensor(sums[0]), exact, atol=0.06, rtol=0)
