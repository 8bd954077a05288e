"""Whole models through the Triton kernels, with steps padded as for CUDA graphs but run without them."""

from unittest import mock

import pytest
import torch

from baton_runtime.layers.attention.interface import (
    AttentionShape,
    GroupedAttention,
    MLAShape,
    SplitAttention,
)
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from baton_runtime.layers.attention.triton_mla import TritonAbsorbed, TritonMLA
from baton_runtime.layers.moe.layer import Experts
from baton_runtime.model_runner import backends, build
from baton_runtime.model_runner.cuda_graphs import CaptureSizes, GraphSize
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ModelRunnerOutput, ScheduledBatch
from tests.support.models.checkpoints import VOCAB, greedy, random_prompts
from tests.support.models.moe import write_sparse
from tests.support.runners.in_process import DEVICE, generate, load_engine

# Padding rows compute on whatever memory held.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def pad_steps(engine):
    """Returns the steps that have run, with their sizes. A size's first plan runs all of its later steps."""
    capture_sizes, steps, captured = CaptureSizes(engine.limits, 1, engine.attention, True, True), [], {}

    @torch.inference_mode()
    def launch(step):
        steps.append((step, size := capture_sizes.fit(step)))
        if size not in captured:
            first = ScheduledBatch(
                [engine.limits.max_running], [size.tokens], [size.tokens], [0] * size.tokens
            )
            captured[size] = engine._prepare(first if size.extends else ScheduledBatch(), size)
        engine._prepare(step, size)
        tokens = engine._run(*captured[size], size)[1][: len(step.rows)].tolist()
        return lambda: ModelRunnerOutput(tokens)

    engine.launch = launch
    return steps


@pytest.mark.parametrize(("page_size", "chunk", "running"), [(1, 20, 5), (1024, 7, 3)])
def test_padding_changes_no_token(tiny_model, page_size, chunk, running):
    options = {"page_size": page_size, "chunked_prefill_size": chunk, "max_running_requests": running}
    options["max_total_tokens"] = 4096
    engine = load_engine(tiny_model, DEVICE, dtype="float32", attention_backend="torch", **options)
    given = AttentionShape(4, 2, 16, page_size, running, chunk), torch.float32, engine.device
    engine.attention = GroupedAttention([SplitAttention(TritonExtend(*given), TritonDecode(*given))])
    steps, prompts = pad_steps(engine), random_prompts(1, 3, 17, 9)
    assert generate(engine, prompts, SamplingParams(4)) == [greedy(tiny_model, p, 4) for p in prompts]
    assert {size.extends for _, size in steps} == {False, True}


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe", "qwen2-moe"])
def test_a_sparse_model_gives_its_tokens_through_the_fused_kernels_and_pads_no_expert(name, tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "moe_intermediate_size": 8}
    model = write_sparse(tmp_path, name, **small, first_k_dense_replace=0)
    options = {"page_size": 4, "chunked_prefill_size": 9, "max_running_requests": 4, "max_total_tokens": 256}
    with (
        mock.patch.object(build, "build_context", lambda *given: backends.fused_context(*given[:3], "none")),
        mock.patch.object(build, "choose_attention", backends.build_attention),
    ):
        engine = load_engine(model, DEVICE, dtype="float32", attention_backend="triton", **options)
    engine.model.lm_head._kernels = engine._kernels = (
        backends.Kernels()
    )  # slow to interpret, and tested apart
    steps, prompts, routed = pad_steps(engine), random_prompts(1, 3, 8), []
    experts = next(module for module in engine.model.modules() if isinstance(module, Experts))
    experts.register_forward_pre_hook(
        lambda _, given: routed.append(int((given[1].experts >= 0).any(1).sum()))
    )
    assert generate(engine, prompts, SamplingParams(2)) == [greedy(model, p, 2) for p in prompts]
    assert routed == [len(step.tokens) for step, _ in steps]
    assert sum(routed) < sum(size.tokens for _, size in steps)
    assert {size.extends for _, size in steps} == {False, True}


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


def test_a_latent_step_has_no_graph_if_its_prefixes_need_more_room():
    shape, widths = AttentionShape(16, 1, 192, 16, 256, 8192), MLAShape(512, 128, 64, 128)
    given = shape, widths, torch.bfloat16, torch.device(DEVICE)
    latent = TritonMLA(*given, TritonAbsorbed(*given))
    assert fit(latent, 63, 1024, prefix=1000) == GraphSize(1152, 256, True)
    assert fit(latent, 63, 1024, prefix=2000) is None
    assert fit(latent, 0, 100, 100, prefix=30000) == GraphSize(256, 256, True)
    assert fit(latent, 0, 100, 100, 100, prefix=30000) is None
