"""Families with windows, caps or joined matrices, against transformers."""

from functools import cache

import pytest
import torch
import transformers

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.kernels.reference import Kernels
from baton_runtime.layers.attention.interface import AttentionLimits
from baton_runtime.models.registry import read_config
from baton_runtime.parallel.groups import RankGroup
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import assert_logits_match, greedy, random_prompts, relative_errors
from tests.support.models.fallback import write_fallback
from tests.support.models.families import (
    FAMILIES,
    SWITCH,
    uncached,
    wrap_as_meta_does,
    write_family,
    write_whole_gemma4,
)
from tests.support.models.quantizers import write_quantized
from tests.support.processes.ranks import Ranks
from tests.support.runners import shards
from tests.support.runners.in_process import across_a_handoff, generate, load_runner, recorded_logits

OPTIONS = {"chunked_prefill_size": 27, "page_size": 8, "max_total_tokens": 1024}
PROMPTS = random_prompts(1, 17, 38, 90)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as processes:
        yield processes


@pytest.mark.parametrize("name", FAMILIES)
def test_chunks_a_handoff_and_a_cached_prefix_all_equal_transformers(checkpoint, name):
    model = checkpoint(name)
    runner, *recorded = recorded_logits(model, PROMPTS, 6, **OPTIONS)
    assert_logits_match(model, PROMPTS, *recorded)
    assert_logits_match(model, PROMPTS[2:3], *across_a_handoff(runner, PROMPTS[2], 4))

    scheduler, longer = Scheduler(runner.limits), [*PROMPTS[-1][:75], 5, 6]
    for prompt in (PROMPTS[-1], longer):
        assert generate(runner, [prompt], SamplingParams(5), scheduler) == [greedy(model, prompt, 5)]
    assert scheduler.prefill_tokens == 90 + 5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *((name, {"tp_size": 2}) for name in FAMILIES),
        ("gemma2", {"tp_size": 2, "attn_dp_size": 2}),
        ("llama4-mixed", {"pp_size": 2}),
        ("llama4-mixed", {"tp_size": 2, "attn_dp_size": 2, "ep_size": 2, "moe_a2a_backend": "torch"}),
    ],
    ids=str,
)
def test_two_ranks_give_the_logits_of_transformers(ranks, checkpoint, name, layout):
    model, prompts = checkpoint(name), PROMPTS[1:3]
    replica = ranks.load(model, **layout, **OPTIONS, max_running_requests=4)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "gemma4", "glm4", "phi3", "llama4-scout"])
@pytest.mark.parametrize("option", [{"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_fp8_only_rounds(checkpoint, name, option):
    _, *recorded = recorded_logits(checkpoint(name), PROMPTS, 4, **OPTIONS, **option)
    assert 1e-3 < relative_errors(checkpoint(name), PROMPTS, *recorded).median() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [("phi3", "awq"), ("phi3", "fp8-blocks"), ("glm4", "fp8-tensor")])
def test_ranks_read_their_parts_of_joined_quantized_matrices(ranks, tmp_path, name, form):
    source, dequantized = (
        write_family(tmp_path / "source", name, intermediate_size=128, head_dim=32),
        str(tmp_path / "dequantized"),
    )
    packed = write_quantized(source, tmp_path / "packed", form, block=32, dequantized=dequantized)
    replica = ranks.load(packed, tp_size=2, **OPTIONS)
    assert_logits_match(dequantized, PROMPTS[2:3], *replica.recorded_logits(PROMPTS[2:3], 3))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["seed_oss", "cohere2", "olmoe", "olmo2", "gpt2", "gpt_bigcode"])
def test_the_fallback_divides_the_cache_and_the_weights_that_transformers_has_a_plan_for(
    ranks, tmp_path, kind
):
    """OLMo's attention has a norm across heads, and stays whole. The two GPTs have no plan."""
    model, prompts = write_fallback(tmp_path, kind), PROMPTS[1:3]
    replica = ranks.load(model, tp_size=2, **OPTIONS, max_running_requests=4)
    assert_logits_match(model, prompts, *replica.recorded_logits(prompts, 3))
    whole = load_runner(model, **OPTIONS)
    for weights, kv in replica.inspect(shards.weight_and_token_bytes):
        assert (weights < whole.model.weight_bytes) == (not kind.startswith("gpt"))
        assert kv == whole.pool.token_bytes // (1 if kind == "gpt_bigcode" else 2)


def test_longrope_switches_where_transformers_does_and_shares_no_prefix_across_the_switch(checkpoint):
    model = checkpoint("phi3-longrope")
    runner = load_runner(model, **OPTIONS)
    scheduler = Scheduler(runner.limits)
    for length, count in [(SWITCH - 4, 5), (SWITCH - 4, 9), (SWITCH, 3), (SWITCH + 1, 3), (40, 3)]:
        prompt = PROMPTS[-1][:length]
        assert generate(runner, [prompt], SamplingParams(count), scheduler) == [
            uncached(model, prompt, count)
        ]
    assert scheduler.prefill_tokens < 2 * SWITCH + 40  # each variant's prefix was computed once


@pytest.mark.parametrize("name", ["gemma2", "mistral"])
def test_a_norm_in_bfloat16_rounds_where_transformers_does(checkpoint, tmp_path, name):
    """Gemma's adds 1 to its weight, and multiplies, in float32."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path)
    ours = load_runner(tmp_path, dtype="bfloat16", **OPTIONS).model
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    norm = ours.decoder_layers[0].ffn.input_norm.norm
    own = getattr(theirs.model.layers[0], ours._config.layers[0].ffn.names.input_norm)
    torch.testing.assert_close(Kernels().rms_norm(x, norm), own(x).detach(), atol=0, rtol=0)


def test_llama4_loads_from_beside_its_vision_encoder(checkpoint, tmp_path):
    text = checkpoint("llama4-scout")
    runner = load_runner(wrap_as_meta_does(text, tmp_path), **OPTIONS)
    assert generate(runner, PROMPTS[-1:], SamplingParams(5)) == [greedy(text, PROMPTS[-1], 5)]


@pytest.mark.parametrize(
    ("name", "cached_layers", "by_fallback"),
    [("gemma4", 4, False), ("gemma4-moe", 4, True), ("gemma4-e2b", 2, True)],
)
def test_gemma4_runs_for_text_from_a_whole_checkpoint_with_googles_keys(
    tmp_path, name, cached_layers, by_fallback
):
    model = write_whole_gemma4(tmp_path, name)
    runner, *recorded = recorded_logits(model, PROMPTS[2:], 3, **OPTIONS)
    assert_logits_match(model, PROMPTS[2:], *recorded)
    assert (len(runner.layer_caches), hasattr(runner.model, "fallback")) == (cached_layers, by_fallback)


def test_a_null_window_is_none_and_an_absent_one_is_the_default(checkpoint):
    config = Checkpoint(checkpoint("mistral"), None).config | {"max_position_embeddings": 8192}

    def windows(config, context_length=8192):
        """As the cache declares them, and as the kernels get them."""
        limits, mixers = AttentionLimits(16, 1, 1, context_length), read_config(config, context_length).mixers
        return [(mixer.window, mixer.attention_shape(RankGroup(), limits).window) for mixer in mixers]

    assert windows(config | {"sliding_window": None}) == [(0, 0)] * 2
    del config["sliding_window"]
    assert windows(config) == [(4096, 4096)] * 2
    assert windows(config, 4096) == [(4096, 0)] * 2
