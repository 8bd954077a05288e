"""Models with several cache groups, in CUDA graphs and with FlashInfer."""

import pytest

from baton_runtime.model_runner.build import CUDA_GRAPHS
from tests.support.models.checkpoints import random_prompts, relative_errors
from tests.support.models.families import write_family
from tests.support.runners.in_process import recorded_logits

pytestmark = pytest.mark.gpu

WINDOW = 20


@pytest.mark.parametrize("name", ["mistral", "gemma2", "llama4-scout"])
def test_a_request_ten_times_its_window_runs_in_graphs_in_a_pool_too_small_to_keep_it_all(tmp_path, name):
    model, prompts, steps = write_family(tmp_path, name), random_prompts(7 * WINDOW, 3), 3 * WINDOW
    options = {"page_size": 4, "chunked_prefill_size": 24, "max_total_tokens": 8 * WINDOW, "dtype": "float32"}
    runner, *recorded = recorded_logits(model, prompts, steps, "cuda:0", **options)
    errors = relative_errors(model, prompts, *recorded)
    print("median", errors.median(), "largest", errors.max())
    assert runner.graph_steps >= steps
    assert errors.median() < 1e-3 and errors.max() < 1e-2, errors


@pytest.mark.parametrize("recorder", [CUDA_GRAPHS, None], ids=["graphs", "eager"])
@pytest.mark.parametrize("backend", ["flashinfer", "auto"])
def test_flashinfer_attends_in_a_second_cache_group(tmp_path, backend, recorder):
    """Its `page_starts` do not begin at 0. FlashInfer takes it because its window holds the whole context."""
    model, prompts = (
        write_family(tmp_path, "ministral", sliding_window=512, head_dim=64),
        random_prompts(1, 17, 200),
    )
    options = {
        "chunked_prefill_size": 50,
        "context_length": 512,
        "max_total_tokens": 2048,
        "dtype": "bfloat16",
    }
    runner, *recorded = recorded_logits(
        model, prompts, 20, "cuda:0", attention_backend=backend, recorder=recorder, **options
    )
    errors = relative_errors(model, prompts, *recorded)
    print("median", errors.median(), "largest", errors.max())
    assert len(runner.limits.cache_kinds) == 2
    assert runner.attention.name == ("flashinfer" if backend == "flashinfer" else "triton")
    assert bool(runner.graph_steps) == bool(recorder)
    assert errors.median() < 0.08 and errors.max() < 0.4, errors
