"""Drafts beside other features, in CUDA graphs: logits processors, FP8 and adapters."""

import random
from functools import cache

import pytest

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.registry import read_config
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.sampling import grammar
from benchmarks.adapters import write_random_adapter
from tests.support.models.checkpoints import random_prompts, write_checkpoint
from tests.support.runners.grammars import masks_late_by_chance, patient
from tests.support.runners.in_process import DEVICE, adapter_ids, load_runner, serve
from tests.support.runners.processed_drafts import FEATURES, TOKENIZER, VOCAB, assert_alike, requests_with
from tests.support.runners.speculation import drafting_for_itself, with_depths

pytestmark = pytest.mark.gpu

SMALL = {
    "max_total_tokens": 2048,
    "max_running_requests": 4,
    "context_length": 256,
    "chunked_prefill_size": 16,
}
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def drafting(model, algorithm="STANDALONE", **options):
    options |= drafting_for_itself(algorithm, model)
    return load_runner(model, DEVICE, attention_backend="triton", **SMALL, **options)


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("letters"), vocab_size=VOCAB)
    return cache(lambda algorithm: drafting(model, algorithm, tokenizer=TOKENIZER, dtype="float32"))


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_requests_with_logits_processors_get_drafts_and_the_answers_of_ordinary_steps(
    runners, monkeypatch, algorithm, feature
):
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 10)
    runner, requests = runners(algorithm), requests_with(FEATURES[feature]) + requests_with({})[:1]
    expected, before = serve(runner, requests, with_depths(runner.limits, 0)), runner.graph_steps
    assert_alike(serve(runner, requests, scheduler := with_depths(runner.limits)), expected)
    assert scheduler.speculation.accepted_draft_tokens > 0
    assert runner.graph_steps - before >= scheduler.speculation.draft_length.depths.total()


@pytest.mark.parametrize("others", [0, 2])
@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM", "STANDALONE"])
def test_late_masks_change_no_answer(runners, algorithm, others):
    runner, requests = runners(algorithm), requests_with(FEATURES["all"])[1:3] + requests_with({})[:others]
    with patient():
        expected = serve(runners("NONE"), requests)
    with masks_late_by_chance(random.Random(0)):
        answers = serve(runner, requests, with_depths(runner.limits) if runner.limits.drafts else None)
    assert_alike(answers, expected)


def test_a_draft_model_is_skipped_in_graphs_and_backfills(runners):
    runner, requests = runners("STANDALONE"), requests_with({})[:1]
    for layers in runner.drafter.cache.values():
        for layer in layers:
            layer.zero_()
    expected = serve(runner, requests, with_depths(runner.limits, 0))
    keys = runner.drafter.cache["k"][0][: runner.pool.scratch_page]
    assert int(keys.flatten(2).any(2).sum()) == len(requests[0][0])
    assert serve(runner, requests, scheduler := with_depths(runner.limits, *[0] * 8, 4, 4, 4, 4)) == expected
    assert scheduler.speculation.accepted_draft_tokens == scheduler.speculation.draft_tokens > 8


@pytest.mark.parametrize(
    ("options", "adapter", "tolerance"),
    [
        ({"dtype": "float32"}, 1, 0.01),
        ({"dtype": "bfloat16", "quantization": "fp8"}, 0, 1.0),
        ({"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}, 0, 1.0),
        ({"dtype": "bfloat16", "quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, 1, 1.0),
    ],
    ids=["adapter", "fp8-weights", "fp8-kv", "all"],
)
def test_verification_gives_the_best_tokens_of_ordinary_steps_up_to_rounding(
    tmp_path, options, adapter, tolerance
):
    """Rounding may part two outputs, so an ordinary step judges each token after those before it."""
    model = write_checkpoint(tmp_path / "model", **WIDE)
    config = read_config(Checkpoint(model, None).config, None)
    adapters = [write_random_adapter(tmp_path / "adapter", config, 8, size=0.5)] * adapter
    runner, prompts = drafting(model, adapters=adapters, **options), random_prompts(30, 9, 1)
    scheduler = with_depths(runner.limits)
    adapter_id = adapter_ids(adapters, scheduler)[adapter]
    chosen = [adapter_id, "", adapter_id]
    requests = [(p, [], SamplingParams(24, adapter_id=a)) for p, a in zip(prompts, chosen, strict=True)]
    answers = serve(runner, requests, scheduler)
    print(f"accepted {scheduler.speculation.accepted_draft_tokens} of {scheduler.speculation.draft_tokens}")
    assert (
        runner.graph_steps >= scheduler.speculation.draft_length.depths.total()
        and scheduler.speculation.accepted_draft_tokens
    )
    for prompt, own, answer in zip(prompts, chosen, answers, strict=True):
        params = SamplingParams(1, adapter_id=own, top_logprobs=20)
        forced = [(prompt + answer.tokens[:position], [], params) for position in range(24)]
        adapter_ids(adapters, ordinary := with_depths(runner.limits, 0))
        tops = [dict(judged.logprobs[0].top) for judged in serve(runner, forced, ordinary)]
        shortfall = [max(top.values()) - top.get(t, -99) for top, t in zip(tops, answer.tokens, strict=True)]
        assert max(shortfall) <= tolerance, shortfall  # a token from wrong KV is about 4 below the best
    if adapter:
        (base,) = serve(runner, [(prompts[0], [], SamplingParams(24))], with_depths(runner.limits))
        assert base.tokens != answers[0].tokens
