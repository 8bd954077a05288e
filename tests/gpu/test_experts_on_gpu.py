"""Divided experts on the GPU kernels. In float32, no rounding changes a token's experts."""

import pytest

from tests.support.models.checkpoints import assert_logits_match, random_prompts
from tests.support.models.moe import write_skewed
from tests.support.processes.ranks import Ranks
from tests.support.runners import shards
from tests.support.runners.eplb import assert_balancing_changes_no_token
from tests.support.runners.moe_ranks import shift_experts

pytestmark = pytest.mark.gpu

EXACT = {"dtype": "float32", "attention_backend": "triton"}
OPTIONS = EXACT | {"chunked_prefill_size": 60, "max_running_requests": 4, "max_total_tokens": 2048}
NONE, TORCH = {"ep_size": 2}, {"moe_a2a_backend": "torch"}
LAYOUTS = {
    "ep2": NONE,
    "ep2-torch": TORCH,
    "ep2-dp2": NONE | {"attn_dp_size": 2},
    "ep2-dp2-torch": TORCH | {"attn_dp_size": 2},
    "sliced": {},
}


@pytest.fixture(scope="module")
def ranks():
    """They share one card, so they meet over gloo."""
    with Ranks(2, "cuda:0") as processes:
        yield processes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_skewed(tmp_path_factory.mktemp("skewed"))


def assert_matches_transformers(ranks, model, layout):
    """Returns how many steps each rank ran as graphs."""
    replica = ranks.load(model, tp_size=2, ep_num_redundant_experts=4, **LAYOUTS[layout], **OPTIONS)
    prompts = random_prompts(1, 7, 130, 40)
    assert_logits_match(model, prompts[:3], *replica.recorded_logits(prompts[:3], 4), atol=1e-3)
    if replica.topology.ep_size > 1:
        replica.inspect(shift_experts, 5)
        assert_logits_match(model, prompts[3:], *replica.recorded_logits(prompts[3:], 3), atol=1e-3)
    return replica.inspect(shards.graph_steps)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_the_logits_of_transformers_before_and_after_experts_move(ranks, model, layout):
    assert_matches_transformers(ranks, model, layout)


def test_a_skewed_load_is_evened_out_in_mid_generation_and_no_token_changes(ranks, model):
    first, last = assert_balancing_changes_no_token(
        ranks, model, tp_size=2, ep_num_redundant_experts=0, **LAYOUTS["ep2-dp2-torch"], **EXACT
    )
    assert first.busiest > 1.1 * first.mean and last.busiest <= 1.1 * last.mean


@pytest.mark.gpus(2)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_with_a_card_each_they_run_graphs_unless_the_host_must_count_tokens(model, layout):
    with Ranks(2, "cuda:0", "cuda:1") as ranks:
        graph_steps = assert_matches_transformers(ranks, model, layout)
    assert all(graph_steps) == ("torch" not in layout)
