"""MoE layers divided among real processes, against transformers."""

from functools import cache

import pytest
import torch

from baton_runtime.layers.moe.dispatchers.deepep_limits import DeepEPModes
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import assert_logits_match, random_prompts
from tests.support.models.moe import MOE_FAMILIES, write_moe, write_skewed
from tests.support.processes.ranks import Ranks
from tests.support.runners import dispatchers, shards
from tests.support.runners.eplb import assert_balancing_changes_no_token
from tests.support.runners.moe_ranks import counted, holdings, move_in_pieces_of, shift_experts

pytestmark = pytest.mark.slow

OPTIONS = {"chunked_prefill_size": 24, "page_size": 4, "max_total_tokens": 2048, "max_running_requests": 8}
TORCH = {"moe_a2a_backend": "torch"}
LAYOUTS = {
    "ep2": {"tp_size": 2, "ep_size": 2},
    "ep2-torch": {"tp_size": 2, **TORCH},
    "ep4": {"tp_size": 4, "ep_size": 4},
    "ep4-torch": {"tp_size": 4, **TORCH},
    "ep2-sliced": {"tp_size": 4, "ep_size": 2},
    "ep2-sliced-dp4": {"tp_size": 4, "ep_size": 2, "attn_dp_size": 4},
    "ep4-dp2": {"tp_size": 4, "ep_size": 4, "attn_dp_size": 2},
    "ep4-dp2-torch": {"tp_size": 4, "attn_dp_size": 2, **TORCH},
    "ep4-dp4-torch": {"tp_size": 4, "attn_dp_size": 4, **TORCH},
    "ep2-pp2": {"tp_size": 2, "ep_size": 2, "pp_size": 2},
    "ep2-dp2-pp2-torch": {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2, **TORCH},
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(4) as processes:
        yield processes


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name, **changes: write_moe(tmp_path_factory.mktemp(name), name, **changes))


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    return write_skewed(tmp_path_factory.mktemp("skewed"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_logits_of_transformers_before_and_after_its_experts_move(
    ranks, checkpoint, layout
):
    model, prompts = checkpoint("deepseek-v3"), random_prompts(1, 7, 61, 10, 3)
    replica = ranks.load(model, ep_num_redundant_experts=4, **LAYOUTS[layout], **OPTIONS)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 3))
    replica.inspect(shift_experts, 5)
    assert_logits_match(model, prompts[2:3], *replica.recorded_logits(prompts[2:3], 2))
    if replica.topology.dp_size > 1:
        counts = [sorted(len(step.tokens) for step in steps) for steps in replica.steps]
        assert any(each[0] == 0 for each in counts) and any(0 < each[0] < each[-1] for each in counts)


@pytest.mark.parametrize("name", sorted(MOE_FAMILIES.keys() - {"deepseek-v3"}))
def test_a_family_gives_the_logits_of_transformers_from_slices_of_some_experts(ranks, checkpoint, name):
    model, prompts = checkpoint(name), random_prompts(1, 20)
    replica = ranks.load(model, **LAYOUTS["ep2-sliced"], **OPTIONS)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 2))


def test_a_move_in_many_pieces_takes_each_rank_its_own_slice_of_unequal_width(ranks, checkpoint):
    replica = ranks.load(
        checkpoint("deepseek-v3", moe_intermediate_size=7), **LAYOUTS["ep2-sliced"], **OPTIONS
    )
    before = replica.inspect(holdings)
    replica.inspect(move_in_pieces_of, 1000)
    replica.inspect(shift_experts, 4)
    replica.inspect(move_in_pieces_of, 64 << 20)
    after = replica.inspect(holdings)
    assert [expert for expert, _ in after[0][0]] == [8, 9, 10, 11, 0, 1]
    assert len(before[0][0][0][1]) == 4 * 3 * 64 * 4 and len(before[1][0][0][1]) == 3 * 3 * 64 * 4
    for layer in (0, 1):
        for rank in (0, 1):
            assert dict(after[rank][layer] + after[rank + 2][layer]) == dict(
                before[rank][layer] + before[rank + 2][layer]
            )


def test_only_the_group_that_is_patient_for_hours_waits_for_a_rank_with_slow_storage(ranks, checkpoint):
    found = ranks.run(shards.collectives_after_each_wait, LAYOUTS["ep2-sliced"], checkpoint("deepseek-v3"))
    assert found == [["replica", "replica"]] * 4


def test_only_actual_tokens_are_counted_and_copies_share_theirs(ranks, skewed):
    replica = ranks.load(skewed, ep_num_redundant_experts=4, **LAYOUTS["ep4-dp4-torch"], **OPTIONS)
    replica.generate(random_prompts(90), SamplingParams(1))
    for slots in torch.tensor(replica.inspect(counted)).sum(0):
        assert slots.sum() == 90 * 3
        assert slots[0] > 30 and abs(slots[0] - slots[12]) < 12  # both hold the first expert


def test_a_skewed_load_is_evened_out_in_mid_generation_and_no_token_changes(ranks, skewed):
    first, last = assert_balancing_changes_no_token(ranks, skewed, **LAYOUTS["ep4-dp2-torch"])
    assert first.busiest > 1.2 * first.mean and last.busiest <= 1.1 * last.mean


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "modes", [None, DeepEPModes(True, 0), DeepEPModes(False, 4), DeepEPModes(True, 4)], ids=str
)
def test_an_all_to_all_gives_the_sums_of_the_experts_in_one_place(ranks, modes, fp8):
    """A DP rank is two TP ranks, so with one row one of them has none. Over 8 rows are past the cap."""
    calls = [([1, 8], "even"), ([19, 3], "even"), ([2, 1], "first"), ([9, 9], "first"), ([1, 1], "none")]
    setting = "cpu", 256, modes and "tests.support.fakes.deepep", modes
    found = ranks.run(dispatchers.errors, LAYOUTS["ep4-dp2-torch"], setting, fp8, calls)
    assert max(map(max, found)) < 0.015, found


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moe_a2a_backend": "deepep"}, "deepep needs a Hopper or later GPU"),
        ({"ep_size": 2, "moe_dispatch_dtype": "fp8"}, "fp8 needs --moe-a2a-backend torch or deepep"),
        ({"moe_dispatch_dtype": "fp8", **TORCH}, "a hidden size that 128 divides, not 64"),
        ({"ep_size": 2, "ep_num_redundant_experts": 13}, "--ep-num-redundant-experts 13 is more than the 12"),
    ],
)
def test_what_cannot_work_is_refused_by_name(ranks, checkpoint, options, message):
    with pytest.raises(ConfigurationError, match=message):
        ranks.load(checkpoint("deepseek-v3"), tp_size=2, **options)
