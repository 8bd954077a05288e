"""NCCL inside CUDA graphs. One card allows a group of one rank; the other tests need a card for each."""

import pytest
import torch

from baton_runtime.topology import Topology
from tests.support.models.gpu_checkpoints import OPTIONS, STEPS, assert_as_close_as_transformers, write_wide
from tests.support.processes.ranks import Ranks
from tests.support.runners import shards

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("dp_size", "graphs"), [(1, 4), (2, 3)])
def test_a_graph_with_the_collectives_of_a_one_rank_group_replays_new_steps(
    tmp_path_factory, dp_size, graphs
):
    given = (
        write_wide(tmp_path_factory, "dense"),
        Topology(tp_size=2, dp_size=dp_size),
        "cuda:0",
        "nccl",
        OPTIONS,
    )
    with Ranks(1, "cuda:0") as ranks:
        ((replayed, launched, graph_steps),) = ranks.run(shards.logits_with_and_without_graphs, {}, *given)
    print("largest differences by step:", (replayed - launched).abs().view(4, -1).amax(1))
    assert graph_steps == graphs
    torch.testing.assert_close(replayed, launched, atol=0.1 * float(launched.std()), rtol=0)


@pytest.mark.parametrize("name", ["dense", "deepseek"])
@pytest.mark.parametrize(
    ("tp", "dp_size", "pp_size"),
    [
        pytest.param(*sizes, marks=pytest.mark.gpus(sizes[0] * sizes[2]))
        for sizes in [(2, 1, 1), (2, 2, 1), (1, 1, 2), (4, 1, 1), (4, 2, 1), (4, 4, 1), (2, 1, 2), (2, 2, 2)]
    ],
)
def test_ranks_with_a_card_each_run_their_steps_as_graphs(tmp_path_factory, name, tp, dp_size, pp_size):
    model, count = write_wide(tmp_path_factory, name), tp * pp_size
    with Ranks(count, *(f"cuda:{index}" for index in range(count))) as ranks:
        graph_steps = assert_as_close_as_transformers(
            ranks, model, tp_size=tp, attn_dp_size=dp_size, pp_size=pp_size
        )
    assert min(graph_steps) >= STEPS - 1
