"""Steps as graphs, which are faked: their sizes, and whole models through their padding."""

from unittest import mock

import pytest
import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.layers.attention.interface import (
    AttentionShape,
    MLAShape,
    SplitAttention,
)
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from baton_runtime.layers.attention.triton_mla import TritonAbsorbed, TritonMLA
from baton_runtime.model_runner import backends, build
from baton_runtime.model_runner.cuda_graphs import CaptureSizes, GraphSize
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput, ScheduledBatch
from tests.support.models.checkpoints import VOCAB, greedy, random_prompts
from tests.support.models.families import write_family
from tests.support.models.moe import write_moe
from tests.support.runners import shards
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import DEVICE, generate, load_runner

# Padding rows compute on whatever memory held.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def fused_context(config, device, dtype, *_):
    return backends.fused_context(config, device, dtype, "none")


def load_with_triton(model, fused_layers=False, **options):
    """Interpreting a kernel takes long, so graphs do not run at their capture."""
    fused = {"build_context": fused_context} if fused_layers else {}
    options |= {
        "dtype": "float32",
        "attention_backend": "triton",
        "recorder": FakeGraphs(runs_at_capture=False),
    }
    with mock.patch.multiple(build, choose_attention=backends.build_attention, **fused):
        return load_runner(model, DEVICE, **options)


def generate_in_graphs(runner, prompts, count):
    """The outputs, and the steps: some with prompts and some without, and each a graph."""
    with mock.patch.object(runner, "execute_model", wraps=runner.execute_model) as execute_model:
        outputs = generate(runner, prompts, SamplingParams(count))
    steps = [call.args[0] for call in execute_model.mock_calls]
    assert runner.graph_steps == len(steps)
    assert {step.decodes < len(step.rows) for step in steps} == {False, True}
    return outputs, steps


@pytest.mark.slow
@pytest.mark.parametrize(("page_size", "chunk", "running"), [(1, 20, 5), (1024, 7, 3)])
def test_padding_changes_no_token(tiny_model, page_size, chunk, running):
    options = {"page_size": page_size, "chunked_prefill_size": chunk, "max_running_requests": running}
    runner, prompts = (
        load_with_triton(tiny_model, max_total_tokens=4096, **options),
        random_prompts(1, 3, 17, 9),
    )
    assert generate_in_graphs(runner, prompts, 4)[0] == [greedy(tiny_model, p, 4) for p in prompts]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe", "qwen2-moe"])
def test_an_moe_model_gives_its_tokens_through_the_fused_kernels_and_pads_no_expert(
    name, tmp_path, monkeypatch
):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "moe_intermediate_size": 8}
    model, prompts = write_moe(tmp_path, name, **small, first_k_dense_replace=0), random_prompts(1, 3, 8)
    options = {"page_size": 4, "chunked_prefill_size": 9, "max_running_requests": 4, "max_total_tokens": 256}
    runner, routings = load_with_triton(model, fused_layers=True, **options), []
    # These two are slow to interpret, and have tests of their own.
    monkeypatch.setattr(runner.model.lm_head, "_kernels", Kernels())
    monkeypatch.setattr(runner.ctx.kernels, "sample", Kernels().sample)
    runner.model.moe_layers[0].experts.register_forward_pre_hook(
        lambda _, given: routings.append((given[1].experts >= 0).any(1).tolist())
    )
    outputs, steps = generate_in_graphs(runner, prompts, 2)
    assert outputs == [greedy(model, prompt, 2) for prompt in prompts]
    assert [sum(routed) for routed in routings] == [len(step.tokens) for step in steps]
    assert not all(map(all, routings))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "gemma2", "llama4-scout"])
def test_graphs_follow_every_cache_group_far_beyond_its_window(tmp_path, name):
    model, prompts = write_family(tmp_path, name), random_prompts(170, 3)
    options = {"page_size": 4, "chunked_prefill_size": 24, "max_running_requests": 3, "max_total_tokens": 256}
    runner = load_runner(model, recorder=FakeGraphs(), **options)
    assert generate_in_graphs(runner, prompts, 30)[0] == [greedy(model, prompt, 30) for prompt in prompts]


def test_a_prefill_worker_has_graphs_only_for_prompts_and_they_store_the_same_kv(tiny_model):
    (prompt,), pools = random_prompts(9), []
    for recorder in (None, FakeGraphs()):
        runner = load_runner(tiny_model, samples=False, recorder=recorder, page_size=5, max_total_tokens=60)
        runner.warm_up()
        first = ScheduledBatch([0], [9], [9], prompt, new_pages=[(0, 0, 0, [0, 1])])
        for step in (first, ScheduledBatch([0], [10], [1], [5], decodes=1)):
            assert runner.execute_model(step)() == ModelRunnerOutput([])
        pools.append(list(shards.first_pages(runner, 2).values()))
    assert runner.graph_steps == 1
    torch.testing.assert_close(*pools)


def fit(attention, decodes, *counts, prefix=0):
    capture_sizes = CaptureSizes(
        EngineLimits(VOCAB, 32768, 100, 16, 256, 0, 8192), 500_000_000, attention, True, True
    )
    counts = [1] * decodes + list(counts)
    return capture_sizes.fit(
        ScheduledBatch(
            list(range(len(counts))), [prefix + n for n in counts], counts, [0] * sum(counts), decodes
        )
    )


def test_a_step_takes_the_smallest_graph_that_holds_it_or_none():
    given = AttentionShape(4, 2, 16, 16, 256, 8192), torch.float32, torch.device(DEVICE)
    heads = SplitAttention(TritonExtend(*given), TritonDecode(*given))
    assert [fit(heads, n) for n in (1, 3, 256)] == [
        GraphSize(1, 1, False),
        GraphSize(4, 4, False),
        GraphSize(256, 256, False),
    ]
    assert [fit(heads, 0, 2), fit(heads, 63, 1024)] == [GraphSize(16, 16, True), GraphSize(1152, 256, True)]
    assert fit(heads, 0, 4096) is None  # long enough to hide its own launch
    assert fit(heads, 0, *[2] * 65) is None


def test_an_mla_step_has_no_graph_if_its_prefixes_need_more_room():
    shape = AttentionShape(16, 1, 192, 16, 256, 8192, mla=MLAShape(512, 128, 64, 128))
    given = torch.bfloat16, torch.device(DEVICE)
    mla = TritonMLA(shape, shape.mla, *given, TritonAbsorbed(shape, *given))
    assert fit(mla, 63, 1024, prefix=1000) == GraphSize(1152, 256, True)
    assert fit(mla, 63, 1024, prefix=2000) is None
    assert fit(mla, 0, 100, 100, prefix=30000) == GraphSize(256, 256, True)
    assert fit(mla, 0, 100, 100, 100, prefix=30000) is None
