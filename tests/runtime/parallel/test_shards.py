"""Models divided among real processes, against transformers."""

import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.fingerprint import fingerprint_of
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.protocol.non_finite import NON_FINITE
from baton_runtime.scheduler.dp_metadata import DPMetadata
from baton_runtime.scheduler.output import ScheduledBatch
from baton_runtime.topology import Topology
from tests.support.models.checkpoints import assert_logits_match, greedy, random_prompts, write_checkpoint
from tests.support.models.damage import BAD_TOKEN, edited, with_bad_token
from tests.support.models.moe import MOE_FAMILIES, write_moe
from tests.support.processes.ranks import Ranks
from tests.support.runners import shards
from tests.support.runners.grammars import byte_tokenizer
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner, serve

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
        if name in MOE_FAMILIES:
            return write_moe(folder, name)
        return write_checkpoint(folder, DENSE[name][0], **DENSE[name][1])

    return write


@pytest.mark.slow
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
    if replica.topology.dp_size > 1:
        counts = [sorted(len(step.tokens) for step in steps) for steps in replica.steps]
        assert any(each[0] == 0 for each in counts) and any(0 < each[0] < each[-1] for each in counts)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({*DENSE, *MOE_FAMILIES} - {"llama", "deepseek-v3"}))
def test_every_family_gives_the_logits_of_transformers_on_two_ranks(ranks, checkpoint, name):
    model, prompts = checkpoint(name), random_prompts(1, 30)
    replica = ranks.load(model, tp_size=2, **OPTIONS)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 3))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2-pp2", "tp2-dp2-pp2"])
def test_graphs_change_no_logit_and_all_ranks_replay_the_same_one(ranks, checkpoint, layout):
    model, prompts = checkpoint("deepseek-v3"), random_prompts(1, 7, 30, 10, *[2] * 7)
    replica = ranks.load(model, recorder=FakeGraphs(), **LAYOUTS[layout], **OPTIONS)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 4))
    first, *others = ranks.call("replayed_graphs")
    assert all(replayed == first for replayed in others) and len(set(first)) > 1
    decoding = sum(DPMetadata.of(steps).only_decodes for steps in replica.steps)
    assert 0 < decoding < len(replica.steps)
    assert len(first) == (len(replica.steps) if replica.topology.dp_size == 1 else decoding)


def gist(answer):
    """Its exact parts, and its numbers."""
    logprobs = [score for score in (*answer.logprobs, *(answer.prompt_logprobs or ())) if score]
    exact = answer.tokens, answer.finish, answer.failure, [[t for t, _ in score.top] for score in logprobs]
    return exact, [*(score.logprob for score in logprobs), *np.frombuffer(answer.embedding or b"", "<f4")]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2", "tp2-dp2-pp2"])
def test_logits_processors_give_what_one_process_gives_though_masks_are_late(ranks, checkpoint, layout):
    model, sampled = checkpoint("llama"), {"temperature": 0.9, "seed": 5}
    params = [
        SamplingParams(6, **sampled, top_k=20, top_p=0.9),
        SamplingParams(6, **sampled, repetition_penalty=1.5, frequency_penalty=1, logit_bias=((522, 3),)),
        SamplingParams(4, top_logprobs=3, prompt_logprobs=2),
        SamplingParams(0, embed=True),
        SamplingParams(3, **sampled, grammar="start: /[a-f]{9}/"),
        SamplingParams(3, grammar="start: /(/"),
    ]
    requests = [(p, [], each) for p, each in zip(random_prompts(3, 9, 30, 27, 2, 2), params, strict=True)]
    alone = load_runner(model, tokenizer=byte_tokenizer(), **OPTIONS)
    replica = ranks.load(model, tokenizer=byte_tokenizer(), **LAYOUTS[layout], **OPTIONS)
    replica.inspect(shards.delay_masks)
    for ours, expected in zip(
        map(gist, replica.serve(requests)), map(gist, serve(alone, requests)), strict=True
    ):
        assert ours[0] == expected[0]
        assert ours[1] == pytest.approx(expected[1], abs=1e-3)
    replica.steps.clear()
    replica.serve(requests[4:5])
    assert len(replica.steps) > 3  # its sampling was deferred


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout", "parts"),
    [
        ("llama", "tp4", [((0, 3), (0, 1))] * 2 + [((0, 3), (1, 2))] * 2),
        ("llama", "tp2-pp2", [((0, 2), (0, 1)), ((0, 2), (1, 2)), ((2, 3), (0, 1)), ((2, 3), (1, 2))]),
        ("deepseek-v3", "tp2-pp2", [((0, 2), (0, 1))] * 2 + [((2, 3), (0, 1))] * 2),
    ],
)
def test_a_prefill_rank_holds_the_kv_that_its_regions_name(ranks, checkpoint, name, layout, parts):
    model, (prompt,) = checkpoint(name), random_prompts(8)
    step, whole = (
        ScheduledBatch([0], [8], [8], prompt, new_pages=[(0, 0, 0, [0, 1])]),
        load_runner(model, **OPTIONS),
    )
    whole.execute_model(step)()
    replica = ranks.load(model, samples=False, **LAYOUTS[layout], **OPTIONS)
    replica.launch([step])()
    assert set(replica.inspect(getattr, "weight_hash")) == {whole.weight_hash}
    rest = Checkpoint(model, None).config, whole.weight_hash, byte_tokenizer()
    fingerprint = fingerprint_of(*rest, whole.pool.regions)
    for held, part in zip(replica.inspect(shards.first_pages, 2), parts, strict=True):
        assert fingerprint_of(*rest, tuple(held)) == fingerprint
        for (region, kv), everything in zip(held.items(), shards.first_pages(whole, 2).values(), strict=True):
            assert (region.layers, region.heads) == part
            torch.testing.assert_close(kv, everything[slice(*region.layers), :, :, slice(*region.heads)])


def test_a_rank_holds_only_its_part_of_the_weights(ranks, checkpoint):
    model = checkpoint("qwen3")
    whole = shards.matrix_sizes(load_runner(model, **OPTIONS))
    first, _, last, _ = ranks.load(model, **LAYOUTS["tp2-pp2"], **OPTIONS).inspect(shards.matrix_sizes)
    assert {name.split(".")[-2 if "layers" not in name else 2] for name in first} == {"embed_tokens", "0"}
    assert first.keys() ^ last.keys() == whole.keys()
    assert all(size <= whole[name] * 2 / 3 for name, size in (first | last).items())


def test_a_stage_runs_ahead_of_the_next(ranks, checkpoint):
    model, prompts = checkpoint("llama"), random_prompts(5, 6, 7)
    ranks.load(model, pp_size=3, **OPTIONS)
    steps = [
        ScheduledBatch([row], [len(p)], [len(p)], p, new_pages=[(row, 0, 0, [2 * row, 2 * row + 1])])
        for row, p in enumerate(prompts)
    ]
    for stage in range(3):  # each ends all three steps before the next hears of any
        for step in steps:
            ranks.ask(stage, "step", step, DPMetadata.of([step]), False)
        tokens = [ranks.answer(stage)[0].tokens for _ in steps]
    assert tokens == [greedy(model, prompt, 1) for prompt in prompts]


def test_ranks_settle_on_the_smallest_pool_and_warm_up_together(ranks, checkpoint):
    model, prompts = checkpoint("deepseek-v3"), random_prompts(9)
    pages = ranks.run(shards.pages_with_unequal_memory, LAYOUTS["dp2-pp2"], model)
    assert pages == [61] * 4
    replica = ranks.load(model, **LAYOUTS["dp2-pp2"], **OPTIONS, context_length=64)
    replica.inspect(shards.warm_up)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 2))


@pytest.mark.parametrize(
    ("changes", "layout", "named"),
    [
        ({}, {"tp_size": 3}, "--tp-size 3 cannot divide the model's 4 attention heads and 2 KV .* 1, 2, 4$"),
        ({}, {"tp_size": 16, "attn_dp_size": 2}, "with --attn-dp-size 2 cannot divide .* among 8 ranks"),
        ({"num_attention_heads": 12, "num_key_value_heads": 3}, {"tp_size": 2}, "one of 1, 3, 6, 12$"),
        ({}, {"pp_size": 3}, "--pp-size 3 is more than the model's 2 layers"),
        ({}, {"tp_size": 128, "attn_dp_size": 128}, "more than the model's intermediate_size 96"),
    ],
)
def test_sizes_that_cannot_work_are_refused_from_the_config_alone(checkpoint, changes, layout, named):
    config = read_config(Checkpoint(checkpoint("qwen3"), None).config | changes, None)
    with pytest.raises(ConfigurationError, match=named):
        check_layout(config, Topology.of(EngineOptions(**layout)))


def test_a_tensor_that_no_rank_takes_is_refused_and_so_are_unequal_checkpoints(ranks, checkpoint, tmp_path):
    model, unused = checkpoint("qwen3"), "model.layers.1.mlp.extra.weight"
    file = Path(shutil.copytree(model, tmp_path / "copy")) / "model.safetensors"
    save_file(load_file(Path(model) / file.name) | {unused: torch.zeros(1)}, file)
    for models, named in [([file.parent] * 2, unused), ([file.parent, model], "different tensors")]:
        assert all(named in error for error in ranks.run(shards.refusal, {"pp_size": 2}, models))


def test_ranks_whose_copies_differ_in_one_value_are_refused(ranks, checkpoint, tmp_path):
    model, name = checkpoint("qwen3"), "model.layers.1.mlp.up_proj.weight"
    other = edited(model, tmp_path / "other", name, (50, 9), 1)
    for refusal in ranks.run(shards.refusal, {"tp_size": 2}, [model, other]):
        assert f"differ among the ranks of this replica, in {name}" in refusal


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tp2-pp2", "tp2-dp2"])
def test_nan_fails_only_its_own_request_across_ranks(ranks, checkpoint, tmp_path, layout):
    model, sound = with_bad_token(checkpoint("qwen3"), tmp_path / "model"), [1, 2, 3]
    prompts = [[BAD_TOKEN, *sound], [BAD_TOKEN], sound]
    replica = ranks.load(model, **LAYOUTS[layout], **OPTIONS)
    answers = replica.serve([(prompt, [], SamplingParams(4)) for prompt in prompts])
    assert [answer.failure for answer in answers] == [NON_FINITE, NON_FINITE, None]
    assert answers[2].tokens == greedy(checkpoint("qwen3"), sound, 4)
