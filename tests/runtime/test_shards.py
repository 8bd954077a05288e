"""Models divided among real processes, against transformers."""

from functools import cache

import pytest

from baton_runtime.protocol import SamplingParams
from tests.support.checkpoints import assert_logits_match, greedy, random_prompts, write_checkpoint
from tests.support.ranks import Ranks
from tests.support.sparse import SPARSE, write_sparse

OPTIONS = {"chunked_prefill_size": 24, "page_size": 4, "max_total_tokens": 1024, "max_running_requests": 8}
ODD = {"vocab_size": 523, "intermediate_size": 101, "num_hidden_layers": 3}
DENSE = {
    "llama": ("Llama", ODD | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {"num_key_value_heads": 1}),
    "qwen3": ("Qwen3", {}),
}
LAYOUTS = {
    "tp2": {"tp_size": 2},
    "tp4": {"tp_size": 4},
    "pp2": {"pp_size": 2},
    "pp3": {"pp_size": 3},
    "dp2": {"tp_size": 2, "attn_dp_size": 2},
    "dp4": {"tp_size": 4, "attn_dp_size": 4},
    "tp2-pp2": {"tp_size": 2, "pp_size": 2},
    "tp2-dp2": {"tp_size": 4, "attn_dp_size": 2},
    "dp2-pp2": {"tp_size": 2, "attn_dp_size": 2, "pp_size": 2},
    "tp2-dp2-pp2": {"tp_size": 4, "attn_dp_size": 2, "pp_size": 2},
}


@pytest.fixture(scope="module")
def ranks():
    with Ranks(8) as processes:
        yield processes


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        if name in SPARSE:
            return write_sparse(folder, name)
        return write_checkpoint(folder, DENSE[name][0], **DENSE[name][1])

    return write


@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_logits_of_transformers(ranks, checkpoint, layout, name):
    model, prompts = checkpoint(name), random_prompts(1, 7, 61, 10, 3)
    replica = ranks.load(model, **LAYOUTS[layout], **OPTIONS)
    scheduler = replica.scheduler()
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 4, scheduler))

    longer, computed = [*prompts[2], 5, 6], scheduler.prefill_tokens
    assert replica.generate([longer], SamplingParams(3), scheduler) == [greedy(model, longer, 3)]
    assert scheduler.prefill_tokens - computed == 3  # the rest was cached
    if replica.topology.lanes > 1:
        counts = [sorted(len(step.tokens) for step in steps) for steps in replica.steps]
        assert any(each[0] == 0 for each in counts) and any(0 < each[0] < each[-1] for each in counts)


@pytest.mark.parametrize("name", sorted({*DENSE, *SPARSE} - {"llama", "deepseek-v3"}))
def test_every_family_gives_the_logits_of_transformers_on_two_ranks(ranks, checkpoint, name):
    model, prompts = checkpoint(name), random_prompts(1, 30)
    replica = ranks.load(model, tp_size=2, **OPTIONS)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 3))
