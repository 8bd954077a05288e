"""Two ranks that share one card, on the GPU kernels. They meet over gloo, since NCCL refuses that."""

import pytest

from tests.support.models.gpu_checkpoints import STEPS, assert_as_close_as_transformers, write_wide
from tests.support.processes.ranks import Ranks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, "cuda:0") as processes:
        yield processes


@pytest.mark.parametrize(("name", "dp_size"), [("dense", 1), ("dense", 2), ("deepseek", 1), ("deepseek", 2)])
def test_two_ranks_share_the_layers_without_graphs(ranks, tmp_path_factory, name, dp_size):
    model = write_wide(tmp_path_factory, name)
    assert assert_as_close_as_transformers(ranks, model, tp_size=2, attn_dp_size=dp_size) == [0, 0]


def test_two_stages_run_their_layers_as_graphs(ranks, tmp_path_factory):
    graph_steps = assert_as_close_as_transformers(ranks, write_wide(tmp_path_factory, "dense"), pp_size=2)
    assert min(graph_steps) >= STEPS
