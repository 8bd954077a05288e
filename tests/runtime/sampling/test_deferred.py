"""A late grammar mask changes no token, and makes no position be written to the cache twice."""

import random
from itertools import chain
from unittest import mock

import pytest

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.protocol.non_finite import NON_FINITE
from baton_runtime.sampling.grammar import Grammar
from baton_runtime.scheduler.output import SAMPLE_ONLY
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import random_prompts
from tests.support.models.damage import BAD_TOKEN, with_bad_token
from tests.support.models.families import write_family
from tests.support.processes.ranks import Ranks
from tests.support.runners import shards
from tests.support.runners.grammars import (
    byte_tokenizer,
    masks_late_by_chance,
    patient,
    see_tokens_late,
    time_masks,
)
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner, serve
from tests.support.runners.processed_drafts import assert_alike

OPTIONS = {"page_size": 4, "chunked_prefill_size": 6, "max_running_requests": 4, "max_total_tokens": 512}
OPTIONS |= {"dtype": "float32", "tokenizer": byte_tokenizer()}
LETTERS = "start: /[a-f]{40}/"
PARAMS = [
    SamplingParams(14, 1.0, seed=1, grammar=LETTERS, top_logprobs=2),
    SamplingParams(12, grammar=LETTERS, repetition_penalty=1.3),
    SamplingParams(9, 1.0, seed=2),
    SamplingParams(3, 1.0, seed=3, grammar=LETTERS),
]
# The last prompt's chunks share their steps with deferred rows.
REQUESTS = [(p, [], params) for p, params in zip(random_prompts(1, 4, 5, 45), PARAMS, strict=True)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has three cache groups."""
    return write_family(tmp_path_factory.mktemp("gemma2"), "gemma2")


@pytest.fixture(scope="module")
def expected(model):
    with patient():
        return serve(load_runner(model, **OPTIONS), REQUESTS)


def assert_each_written_once(ranks, requests, copies=1):
    """`ranks` has each rank's writes, by cache group. So many ranks, `copies`, compute every position."""
    lengths = [len(prompt) + params.max_tokens - 1 for prompt, _, params in requests]
    expected = sorted(position for length in lengths * copies for position in range(length))
    written = [sorted(chain(*group)) for group in zip(*ranks, strict=True)]
    assert written == [expected] * 3


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
@pytest.mark.parametrize("count", [1, 4], ids=["alone", "among-others"])
def test_one_rank_writes_each_position_once_and_gives_the_same_tokens(model, expected, graphs, count):
    runner = see_tokens_late(load_runner(model, recorder=FakeGraphs() if graphs else None, **OPTIONS))
    shards.record_writes(runner)
    shards.fill_pool_with_nan(runner)  # which is what an entry reads if its position is not written
    with (
        masks_late_by_chance(random.Random(0)),
        mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as steps,
    ):
        assert_alike(serve(runner, REQUESTS[:count]), expected[:count])
    assert_each_written_once([shards.writes(runner)], REQUESTS[:count])
    deferring = [step for call in steps.mock_calls if SAMPLE_ONLY in (step := call.args[0]).tokens]
    assert len(deferring) > 3 and bool(runner.graph_steps) == graphs
    assert count == 1 or any(step.decodes < len(step.rows) for step in deferring)


@pytest.mark.slow
def test_several_ranks_write_each_position_once_and_give_the_same_tokens(model, expected):
    with Ranks(2) as ranks:
        for layout, recorder in [
            ({"tp_size": 2}, None),
            ({"tp_size": 2}, FakeGraphs()),
            ({"tp_size": 2, "attn_dp_size": 2}, FakeGraphs()),
            ({"pp_size": 2}, None),
        ]:
            replica = ranks.load(model, recorder=recorder, **layout, **OPTIONS)
            replica.inspect(time_masks, True)
            replica.inspect(shards.record_writes)
            replica.inspect(shards.fill_pool_with_nan)
            assert_alike(replica.serve(REQUESTS), expected)
            assert sum(SAMPLE_ONLY in step.tokens for steps in replica.steps for step in steps) > 3
            assert_each_written_once(replica.inspect(shards.writes), REQUESTS, 2 // replica.topology.dp_size)


def test_a_prompt_whose_first_token_is_deferred_gets_its_logprobs_once(model):
    runner = load_runner(model, **OPTIONS)
    requests = [(p, [], SamplingParams(2, grammar=LETTERS, prompt_logprobs=1)) for p in random_prompts(6, 9)]
    with patient():
        undisturbed = serve(runner, requests)
    readiness, is_ready = iter([False] * 6), Grammar.is_ready
    with (
        patient(),
        mock.patch.object(Grammar, "is_ready", lambda own: is_ready(own) and next(readiness, True)),
    ):
        answers = serve(runner, requests)
    assert next(readiness, None) is None
    assert_alike(answers, undisturbed)
    ours, theirs = ([s.logprob for a in each for s in a.prompt_logprobs] for each in (answers, undisturbed))
    assert len(ours) == 5 + 8 and ours == pytest.approx(theirs, abs=1e-4)


def test_a_deferred_request_may_be_preempted(model):
    runner = load_runner(model, **OPTIONS | {"max_total_tokens": 40})
    requests = [(prompt, [], PARAMS[0]) for prompt in random_prompts(7, 8, 9)]
    with patient():
        undisturbed = serve(runner, requests)
    with masks_late_by_chance(random.Random(0)):
        assert_alike(serve(runner, requests, scheduler := Scheduler(runner.limits)), undisturbed)
    assert scheduler.preemptions and not scheduler.pages_in_use


def test_nan_in_a_deferred_position_fails_the_request_before_it_is_cached(tiny_model, tmp_path):
    runner = load_runner(with_bad_token(tiny_model, tmp_path / "model"), **OPTIONS | {"page_size": 1})
    scheduler, readiness = Scheduler(runner.limits), iter([False])
    is_ready = Grammar.is_ready
    with (
        patient(),
        mock.patch.object(Grammar, "is_ready", lambda own: is_ready(own) and next(readiness, True)),
    ):
        (answer,) = serve(runner, [([BAD_TOKEN], [], PARAMS[1])], scheduler)
    assert answer.failure == NON_FINITE
    assert not scheduler.dp_ranks[0].cache.groups[0].index


def test_steps_without_a_deferred_row_run_no_masking(model):
    runner = load_runner(model, **OPTIONS)
    with patient(), mock.patch.object(runner.sampler.deferred, "restore") as restore:
        serve(runner, REQUESTS)
    assert not restore.called
