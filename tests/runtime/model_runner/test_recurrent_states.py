"""A real hybrid model's states, through snapshots, drafts, late masks and preemption, and their memory."""

import random
from unittest import mock

import pytest
import torch

from baton_runtime.model_runner import build
from baton_runtime.model_runner.kv_pool import state_bytes
from baton_runtime.options import OutOfMemory
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.protocol.non_finite import NON_FINITE
from baton_runtime.scheduler.request import Request
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import greedy, random_prompts
from tests.support.models.damage import edited
from tests.support.models.hybrid import write_hybrid
from tests.support.runners.grammars import byte_tokenizer, masks_late_by_chance, patient, see_tokens_late
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import generate, load_runner, serve
from tests.support.runners.processed_drafts import assert_alike
from tests.support.runners.speculation import with_depths
from tests.support.runners.states import assert_two_turns_match


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"), "qwen3.5")


@pytest.mark.slow
@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "graphs"])
def test_rejected_drafts_leave_no_trace_in_a_state_or_its_snapshots(model, graphs):
    runner = assert_two_turns_match(model, recorder=FakeGraphs() if graphs else None)
    assert bool(runner.speculator.graph_steps) == graphs


@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM"])
def test_a_late_mask_moves_no_state(model, algorithm):
    """The second round starts from snapshots that were taken while masks were late."""
    options = {"tokenizer": byte_tokenizer(), "max_running_requests": 2, "speculative_algorithm": algorithm}
    runner = see_tokens_late(load_runner(model, recorder=FakeGraphs(runs_at_capture=False), **options))
    params = SamplingParams(12, 1.0, seed=1, grammar="start: /[a-f]{40}/", top_logprobs=1)
    requests = [(prompt, [], params) for prompt in random_prompts(58, 64)]
    with patient():
        expected = serve(runner, requests)
        resumed = [(p, answer.tokens[:8], params) for (p, *_), answer in zip(requests, expected, strict=True)]
        rest = serve(runner, resumed)
    scheduler = with_depths(runner.limits) if runner.speculator else Scheduler(runner.limits)
    with masks_late_by_chance(random.Random(0)):
        assert_alike(serve(runner, requests, scheduler), expected)
        before = scheduler.prefill_tokens
        assert_alike(serve(runner, resumed[:1], scheduler), rest[:1])
    assert scheduler.prefill_tokens == before


def test_a_preempted_request_goes_on_as_if_undisturbed(model):
    runner = load_runner(model, max_total_tokens=160, page_size=4, max_running_requests=2)
    prompts, scheduler = random_prompts(75, 60), Scheduler(runner.limits)
    assert generate(runner, prompts, SamplingParams(24), scheduler) == [greedy(model, p, 24) for p in prompts]
    assert scheduler.preemptions and not scheduler.states_in_use


def test_what_was_in_a_slot_never_reaches_its_next_request(model):
    runner, prompts = load_runner(model, max_running_requests=2), random_prompts(1, 9)
    with torch.inference_mode():
        for region in (region for region in runner.pool.regions if region.is_state):
            for layer in runner.pool.layers[region.group, region.name]:
                layer[: runner.limits.states + 1] = torch.nan
    assert generate(runner, prompts, SamplingParams(3)) == [greedy(model, p, 3) for p in prompts]


def test_a_prefill_worker_caches_no_state_that_went_bad_after_the_last_attention_layer(tmp_path):
    """A pipeline's last stage may have no keys to show it at all."""
    sound, name = write_hybrid(tmp_path / "sound"), "model.layers.2.self_attn.o_proj.weight"
    for model, failures in (sound, []), (edited(sound, tmp_path / "bad", name, 0, 3e38), [NON_FINITE]):
        runner = load_runner(model, samples=False)
        scheduler = Scheduler(runner.limits)
        scheduler.add(Request(random_prompts(100)[0], 100, params=None, max_kv_tokens=100))
        outputs = scheduler.commit([runner.execute_model(scheduler.schedule().batches[0])()])
        assert [extra.failure for extra in outputs.extras.values()] == failures
        assert bool(scheduler.dp_ranks[0].cache.states.index) == (not failures)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "kimi-linear"])
def test_the_pool_leaves_room_for_the_inputs_that_drafts_keep(tmp_path, name):
    model = write_hybrid(tmp_path, name)
    with mock.patch.object(build, "fit_pools", wraps=build.fit_pools) as fit:
        runner = load_runner(model, speculative_algorithm="NGRAM", max_running_requests=2)
    with torch.inference_mode():
        runner.speculator.warm_up()
    kept = [each for inputs, *_ in runner.speculator._states._layers.values() for each in inputs]
    assert fit.call_args.args[1].reserved_bytes == sum(each.nbytes for each in kept if each is not None) > 0


@pytest.mark.parametrize(
    ("options", "states", "running"),
    [({}, 256, 64), ({"max_running_requests": 3}, 12, 3), ({"max_mamba_cache_size": 8}, 8, 6)],
)
def test_there_are_slots_for_the_running_requests_and_their_snapshots(model, options, states, running):
    limits = load_runner(model, **options).limits
    assert (limits.states, limits.max_running) == (states, running)


def test_states_and_pages_divide_a_small_pool(model, monkeypatch):
    monkeypatch.setattr("baton_runtime.model_runner.memory.memory_limit", lambda: 4 << 20)
    runner = load_runner(model, mem_fraction_static=0.5)
    limits = runner.limits
    pool = (2 << 20) - runner.model.weight_bytes - limits.adapter_bytes
    states, pages = (
        limits.states * state_bytes(runner.pool.regions),
        limits.pages * 16 * runner.pool.token_bytes,
    )
    assert 0.45 * pool < states <= pool / 2 and 0.95 * pool < states + pages <= pool
    assert limits.max_running < limits.states < 64
    with pytest.raises(OutOfMemory, match="1000 states"):
        load_runner(model, mem_fraction_static=0.5, max_mamba_cache_size=1000)
