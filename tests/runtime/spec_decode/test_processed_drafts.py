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
from tests.support.runners.in_process import load_engine, serve
from tests.support.runners.processed_drafts import (
    FEATURES,
    TOKENIZER,
    VOCAB,
    assert_alike,
    orders_with,
)
from tests.support.runners.speculation import drafting_for_itself, paced

SMALL = {"page_size": 4, "chunked_prefill_size": 16, "max_total_tokens": 512, "max_running_requests": 8}
SMALL |= {"tokenizer": TOKENIZER}
DRAFTERS = ["NGRAM", "STANDALONE"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("letters"), vocab_size=VOCAB)


def options_for(algorithm, model):
    return SMALL | drafting_for_itself(algorithm, model)


@pytest.fixture(scope="module")
def engines(model):
    return cache(lambda algorithm: load_engine(model, **options_for(algorithm, model)))


@pytest.fixture(scope="module")
def expected(engines):
    return cache(lambda feature: serve(engines("NONE"), orders_with(FEATURES[feature])))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, late masks could cut every run short."""
    monkeypatch.setattr(grammars, "PATIENCE_SECONDS", 60)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_drafts_are_accepted_and_change_no_answer(engines, expected, algorithm, feature):
    engine = engines(algorithm)
    answers = serve(engine, orders_with(FEATURES[feature]), scheduler := paced(engine.limits))
    assert_alike(answers, expected(feature))
    assert scheduler.speculation.accepted_draft_tokens > 0 and not scheduler.pages_in_use
    assert not any(answer.failure for answer in answers)


@pytest.mark.parametrize("feature", FEATURES)
def test_each_of_those_features_changes_the_answers(engines, expected, feature):
    stops = {"stop_token_ids": FEATURES[feature].get("stop_token_ids", ())}
    assert serve(engines("NONE"), orders_with(stops)) != expected(feature)


def test_drafts_that_no_processor_touches_are_all_accepted(engines):
    engine = engines("STANDALONE")
    serve(engine, orders_with(FEATURES["logprobs"]), scheduler := paced(engine.limits, 4))
    assert scheduler.speculation.accepted_draft_tokens == scheduler.speculation.draft_tokens > 50


@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_a_request_resumes_anywhere(engines, expected, algorithm):
    engine, (prompt, _, params), whole = (
        engines(algorithm),
        orders_with(FEATURES["all"])[1],
        expected("all")[1],
    )
    cuts = range(0, len(whole.tokens), 3)
    orders = [(prompt, whole.tokens[:cut], params) for cut in cuts]
    answers = serve(engine, orders, scheduler := paced(engine.limits, 4))
    assert [answer.tokens for answer in answers] == [whole.tokens[cut:] for cut in cuts]
    assert scheduler.speculation.accepted_draft_tokens


def test_a_stop_inside_a_run_ends_the_scores_too(engines):
    engine = engines("STANDALONE")
    orders = [
        ([1], [], SamplingParams(20, 2.0, seed=1, top_logprobs=1, min_tokens=2, stop_token_ids=(stop,)))
        for stop in range(VOCAB)
    ]
    answers = serve(engine, orders, paced(engine.limits, 4))
    assert_alike(answers, serve(engines("NONE"), orders))
    assert len({len(answer.tokens) % 5 for answer in answers if answer.finish == "stop"}) > 2


def test_preempted_requests_go_on_alike(model, expected):
    engine = load_engine(model, **options_for("STANDALONE", model) | {"max_total_tokens": 56})
    assert_alike(
        serve(engine, orders_with(FEATURES["all"]), scheduler := paced(engine.limits)), expected("all")
    )
    assert scheduler.preemptions and scheduler.speculation.accepted_draft_tokens


@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("algorithm", DRAFTERS)
def test_masks_may_be_late_at_any_position(model, engines, algorithm, others):
    engine = load_engine(model, recorder=FakeGraphs() if others else None, **options_for(algorithm, model))
    orders = orders_with(FEATURES["all"])[1:3] + orders_with({})[:others]
    with masks_late_by_chance(random.Random(0)):
        answers = serve(engine, orders, scheduler := paced(engine.limits))
    assert_alike(answers, serve(engines("NONE"), orders))
    assert scheduler.speculation.accepted_draft_tokens and not scheduler.pages_in_use


@pytest.mark.parametrize("length", range(3, 8))
def test_a_grammar_that_breaks_inside_a_run_fails_after_the_same_tokens(engines, length):
    """No token has the letter z."""
    engine, params = engines("STANDALONE"), SamplingParams(20, 1.0, grammar=f"start: /[a-f]{{{length}}}[yz]/")
    orders = [([1], [], params), ([2], [], SamplingParams(20))]
    answers = serve(engine, orders, paced(engine.limits, 4))
    assert_alike(answers, serve(engines("NONE"), orders))
    assert (len(answers[0].tokens), answers[0].failure.code) == (length, "grammar")


def test_ranks_give_the_answers_of_one(model, engines):
    orders = orders_with(FEATURES["all"])[:3] + orders_with(FEATURES["logprobs"])[:1] + orders_with({})[:1]
    with Ranks(2) as ranks:
        for algorithm, layout in [("STANDALONE", {}), ("NGRAM", {"attn_dp_size": 2})]:
            replica = ranks.load(model, tp_size=2, **layout, **options_for(algorithm, model))
            for part, late in [(orders, False), (orders[1:2], False), (orders, True)]:
                replica.inspect(time_masks, late)
                scheduler = paced(replica.limits, dp_size=replica.topology.dp_size)
                assert_alike(replica.serve(part, scheduler), serve(engines("NONE"), part))
                assert scheduler.speculation.accepted_draft_tokens, (algorithm, layout)
