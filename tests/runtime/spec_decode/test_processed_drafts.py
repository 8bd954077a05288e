"""Requests with penalties, grammars and logprobs get drafts, and the answers of ordinary steps."""

import random
from functools import cache

import pytest

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.sampling import grammar as grammars
from tests.support.models.checkpoints import write_checkpoint
from tests.support.processes.ranks import Ranks
from tests.support.runners.grammars import masks_late_by_chance, time_masks
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner, serve
from tests.support.runners.processed_drafts import (
    FEATURES,
    TOKENIZER,
    VOCAB,
    assert_alike,
    requests_with,
)
from tests.support.runners.speculation import drafting_for_itself, with_depths

pytestmark = pytest.mark.slow

SMALL = {"page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 512, "max_running_requests": 8}
SMALL |= {"tokenizer": TOKENIZER}
DRAFTERS = ["NGRAM", "STANDALONE"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("letters"), vocab_size=VOCAB)


def options_for(algorithm, model):
    return SMALL | drafting_for_itself(algorithm, model)


@pytest.fixture(scope="module")
def runners(model):
    return cache(lambda algorithm: load_runner(model, **options_for(algorithm, model)))


@pytest.fixture(scope="module")
def expected(runners):
    return cache(lambda feature: serve(runners("NONE"), requests_with(FEATURES[feature])))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, late masks could cut every run short."""
    monkeypatch.setattr(grammars, "PATIENCE_SECONDS", 60)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_drafts_are_accepted_and_change_no_answer(runners, expected, algorithm, feature):
    runner = runners(algorithm)
    answers = serve(runner, requests_with(FEATURES[feature]), scheduler := with_depths(runner.limits))
    assert_alike(answers, expected(feature))
    assert scheduler.speculation.accepted_draft_tokens > 0 and not scheduler.pages_in_use
    assert not any(answer.failure for answer in answers)


@pytest.mark.parametrize("feature", FEATURES)
def test_each_of_those_features_changes_the_answers(runners, expected, feature):
    stops = {"stop_token_ids": FEATURES[feature].get("stop_token_ids", ())}
    assert serve(runners("NONE"), requests_with(stops)) != expected(feature)


def test_drafts_that_no_processor_touches_are_all_accepted(runners):
    runner = runners("STANDALONE")
    serve(runner, requests_with(FEATURES["logprobs"]), scheduler := with_depths(runner.limits, 4))
    assert scheduler.speculation.accepted_draft_tokens == scheduler.speculation.draft_tokens > 50


@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_a_request_resumes_anywhere(runners, expected, algorithm):
    runner, (prompt, _, params), whole = (
        runners(algorithm),
        requests_with(FEATURES["all"])[1],
        expected("all")[1],
    )
    cuts = range(0, len(whole.tokens), 3)
    requests = [(prompt, whole.tokens[:cut], params) for cut in cuts]
    answers = serve(runner, requests, scheduler := with_depths(runner.limits, 4))
    assert [answer.tokens for answer in answers] == [whole.tokens[cut:] for cut in cuts]
    assert scheduler.speculation.accepted_draft_tokens


def test_a_stop_inside_a_run_ends_the_scores_too(runners):
    runner = runners("STANDALONE")
    requests = [
        ([1], [], SamplingParams(20, 2.0, seed=1, top_logprobs=1, min_tokens=2, stop_token_ids=(stop,)))
        for stop in range(VOCAB)
    ]
    answers = serve(runner, requests, with_depths(runner.limits, 4))
    assert_alike(answers, serve(runners("NONE"), requests))
    assert len({len(answer.tokens) % 5 for answer in answers if answer.finish == "stop"}) > 2


def test_preempted_requests_go_on_alike(model, expected):
    runner = load_runner(model, **options_for("STANDALONE", model) | {"max_total_tokens": 56})
    assert_alike(
        serve(runner, requests_with(FEATURES["all"]), scheduler := with_depths(runner.limits)),
        expected("all"),
    )
    assert scheduler.preemptions and scheduler.speculation.accepted_draft_tokens


@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_masks_may_be_late_at_any_position(model, runners, algorithm, others):
    runner = load_runner(model, recorder=FakeGraphs() if others else None, **options_for(algorithm, model))
    requests = requests_with(FEATURES["all"])[1:3] + requests_with({})[:others]
    with masks_late_by_chance(random.Random(0)):
        answers = serve(runner, requests, scheduler := with_depths(runner.limits))
    assert_alike(answers, serve(runners("NONE"), requests))
    assert scheduler.speculation.accepted_draft_tokens and not scheduler.pages_in_use


@pytest.mark.parametrize("length", range(3, 8))
def test_a_grammar_that_breaks_inside_a_run_fails_after_the_same_tokens(runners, length):
    """No token has the letter z."""
    runner, params = runners("STANDALONE"), SamplingParams(20, 1.0, grammar=f"start: /[a-f]{{{length}}}[yz]/")
    requests = [([1], [], params), ([2], [], SamplingParams(20))]
    answers = serve(runner, requests, with_depths(runner.limits, 4))
    assert_alike(answers, serve(runners("NONE"), requests))
    assert (len(answers[0].tokens), answers[0].failure.code) == (length, "grammar")


def test_ranks_give_the_answers_of_one(model, runners):
    requests = (
        requests_with(FEATURES["all"])[:3] + requests_with(FEATURES["logprobs"])[:1] + requests_with({})[:1]
    )
    with Ranks(2) as ranks:
        for algorithm, layout in [("STANDALONE", {}), ("NGRAM", {"attn_dp_size": 2})]:
            replica = ranks.load(model, tp_size=2, **layout, **options_for(algorithm, model))
            for part, late in [(requests, False), (requests[1:2], False), (requests, True)]:
                replica.inspect(time_masks, late)
                scheduler = with_depths(replica.limits, dp_size=replica.topology.dp_size)
                assert_alike(replica.serve(part, scheduler), serve(runners("NONE"), part))
                assert scheduler.speculation.accepted_draft_tokens, (algorithm, layout)
