"""Sliding windows and chunks free their KV, in real models and against transformers."""

from functools import cache

import pytest
import torch

from baton_runtime.kv_cache.groups import NO_PAGE
from baton_runtime.kv_cache.spec import FullAttention
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import greedy, random_prompts
from tests.support.models.families import write_family
from tests.support.runners.in_process import generate, load_runner
from tests.support.runners.speculation import drafting_for_itself, with_depths

WINDOW, PAGE, CHUNK = 20, 4, 8
WINDOW_PAGES = WINDOW // PAGE + 1
OPTIONS = {"page_size": PAGE, "chunked_prefill_size": CHUNK}
MODELS = ["mistral", "gemma2", "llama4-scout"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_family(tmp_path_factory.mktemp(name), name))


@torch.inference_mode()
def spoil_unheld_pages(runner, request):
    """With NaN, which no mask would remove."""
    held = {page for table in request.kv.tables for page in table.pages}
    unheld = sorted(set(range(runner.limits.pages)) - held)
    for layers in runner.pool.layers.values():
        for layer in layers:
            layer[unheld] = torch.nan


@pytest.mark.parametrize("name", MODELS)
def test_a_request_ten_times_its_window_holds_and_reads_only_the_window(checkpoint, name):
    model, (prompt,) = checkpoint(name), random_prompts(10 * WINDOW - 30)
    runner = load_runner(model, **OPTIONS, max_total_tokens=256)
    scheduler, most = Scheduler(runner.limits), 0
    scheduler.add(
        request := Request.for_generation(prompt, [], SamplingParams(30), runner.limits.context_length)
    )
    while scheduled := scheduler.schedule():
        for kind, table in zip(runner.limits.cache_kinds, request.kv.tables, strict=True):
            if kind != FullAttention():
                most = max(most, len(table.pages) - table.pages.count(NO_PAGE))
        spoil_unheld_pages(runner, request)
        scheduler.commit([runner.execute_model(scheduled.batches[0])()])
    assert request.tokens[len(prompt) :] == greedy(model, prompt, 30)
    assert WINDOW_PAGES <= most <= WINDOW_PAGES + CHUNK // PAGE


def test_a_pool_of_one_window_serves_the_whole_context(checkpoint):
    model, (prompt,) = checkpoint("mistral"), random_prompts(10 * WINDOW)
    runner = load_runner(model, **OPTIONS, max_total_tokens=WINDOW_PAGES * PAGE)
    scheduler = Scheduler(runner.limits)
    assert generate(runner, [prompt], SamplingParams(12), scheduler) == [greedy(model, prompt, 12)]
    assert not scheduler.preemptions


def test_full_layers_get_the_pages_that_the_windows_leave(checkpoint):
    """Two of its three layers have a window, so a pool for 100 tokens in all layers takes far more."""
    model, (prompt,) = checkpoint("gemma2"), random_prompts(10 * WINDOW)
    runner = load_runner(model, **OPTIONS, max_total_tokens=100)
    assert runner.limits.context_length == 3 * 100 - 2 * WINDOW_PAGES * PAGE
    assert generate(runner, [prompt], SamplingParams(12)) == [greedy(model, prompt, 12)]


@pytest.mark.parametrize("name", MODELS)
def test_preempted_requests_go_on_with_the_same_text(checkpoint, name):
    model, prompts = checkpoint(name), random_prompts(3, 5, 7, 50)
    runner = load_runner(model, **OPTIONS, max_total_tokens=56)
    scheduler = Scheduler(runner.limits)
    assert generate(runner, prompts, SamplingParams(40), scheduler) == [greedy(model, p, 40) for p in prompts]
    assert scheduler.preemptions and not scheduler.pages_in_use


@pytest.mark.parametrize("name", MODELS)
def test_the_next_turn_starts_from_a_cached_window_whose_beginning_was_evicted(checkpoint, name):
    model, (prompt,) = checkpoint(name), random_prompts(150)
    runner = load_runner(model, **OPTIONS, max_total_tokens=100)
    scheduler = Scheduler(runner.limits)
    (answer,) = generate(runner, [prompt], SamplingParams(11), scheduler)
    turn, before = [*prompt, *answer, 5, 6], scheduler.prefill_tokens
    assert generate(runner, [turn], SamplingParams(5), scheduler) == [greedy(model, turn, 5)]
    assert scheduler.prefill_tokens - before == 3

    branch, before = [*prompt[:30], 7], scheduler.prefill_tokens  # no window is left there
    assert generate(runner, [branch], SamplingParams(5), scheduler) == [greedy(model, branch, 5)]
    assert scheduler.prefill_tokens - before > PAGE


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
@pytest.mark.parametrize("name", ["mistral", "gemma2"])
def test_draft_tokens_are_verified_in_windows_that_move(checkpoint, name, algorithm):
    model, prompts = checkpoint(name), random_prompts(9, 70)
    runner = load_runner(model, **OPTIONS, max_total_tokens=160, **drafting_for_itself(algorithm, model))
    scheduler = with_depths(runner.limits)
    assert generate(runner, prompts, SamplingParams(40), scheduler) == [greedy(model, p, 40) for p in prompts]
    drafts, accepted = scheduler.speculation.draft_tokens, scheduler.speculation.accepted_draft_tokens
    assert drafts and (algorithm == "NGRAM" or accepted == drafts)
