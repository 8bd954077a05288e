"""LoRA's kernels at the sizes of an 8B model, and adapters that come and go under CUDA graphs."""

import pytest
import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.registry import read_config
from baton_runtime.protocol.messages import SamplingParams
from benchmarks.adapters import write_random_adapter
from tests.support.kernels.compare import assert_adapts_like_torch, assert_same_bits_in_any_batch_and_slot
from tests.support.models.checkpoints import random_prompts, write_checkpoint
from tests.support.runners.adapter_steps import AdapterSteps, batches_for, by_sequence
from tests.support.runners.in_process import load_runner, serve
from tests.support.runners.speculation import with_depths

pytestmark = pytest.mark.gpu

# inputs, heights, each adapter's rank, gated
PRODUCTS = {
    "qkv": (4096, [4096, 1024, 1024], [16, 8, 0, 64, 16, 1, 16, 16, 16, 32], False),
    "gate-up": (4096, [14336, 14336], [16, 8, 0, 64], True),
    "down": (14336, [4096], [16] * 40, False),
    "ragged-high-rank": (1000, [700, 700], [512, 3, 130], True),
}


@pytest.mark.parametrize("tokens", [1, 64, 1500])
@pytest.mark.parametrize("product", PRODUCTS)
def test_the_kernels_equal_torch(product, tokens):
    assert_adapts_like_torch(tokens, *PRODUCTS[product])


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_token_gets_the_same_bits_in_any_batch_and_slot(product):
    parts = slice(-1, None), slice(700, 767), slice(900, 1412), slice(301, 1400)
    assert_same_bits_in_any_batch_and_slot(1500, *PRODUCTS[product], parts)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its heads are of a size that FlashInfer takes."""
    return write_checkpoint(
        tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=256, head_dim=128
    )


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    config, folder = read_config(Checkpoint(model, None).config, None), tmp_path_factory.mktemp("lora")
    return [write_random_adapter(folder / str(rank), config, rank, size=0.5) for rank in (4, 16, 24)]


def assert_follow_the_cpu(model, adapters, chosen, prompts, outputs, logits, most):
    cpu, expected = AdapterSteps(model), []
    new = [(slot, cpu.add(source)) for slot, source in enumerate(adapters, 1)]
    for number, prompt, output in zip(chosen, prompts, outputs, strict=True):
        forced = [prompt + output[:step] for step in range(len(output))]
        expected.append(cpu.generate(forced, [number] * len(forced), new, count=1)[1][:, 0])
    errors = (logits - torch.stack(expected)).norm(dim=2) / torch.stack(expected).norm(dim=2)
    assert errors.max() < 2 * most and errors.median() < most, errors


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"dtype": "float32"}, 1e-3),
        ({"dtype": "bfloat16"}, 0.05),
        ({"dtype": "bfloat16", "quantization": "fp8"}, 0.25),
    ],
    ids=str,
)
def test_adapters_come_and_go_while_other_requests_run(model, adapters, options, most):
    """All steps are launched before any is awaited. The pool has room for ranks that add up to 42."""
    per_rank = 2 * (2 * 640 + 2 * 384 + 3 * 384) * getattr(torch, options["dtype"]).itemsize
    steps = AdapterSteps(model, "cuda:0", lora_pool_gib=42 * per_rank / 2**30, **options)
    small, medium, large = map(steps.add, adapters)
    prompts = random_prompts(30, 9, 1, 60, 12)
    running = batches_for(prompts[:2], [0, 0], 4)
    first, second = (batches_for(prompts[2:], slots, 3, first_row=2) for slots in ([1, 0, 2], [1, 2, 0]))
    first[0].new_adapters, second[0].new_adapters = (
        [(1, small), (2, medium)],
        [(1, large)],
    )  # which moves medium
    results = steps.run([*running[:2], *first, running[2], *second, running[3]])
    assert steps.runner.graph_steps == len(results)

    own = [results[index] for index in (0, 1, 5, 9)]
    assert_follow_the_cpu(model, adapters, [0, 0], prompts[:2], *by_sequence(own), most)
    assert_follow_the_cpu(model, adapters, [1, 0, 2], prompts[2:], *by_sequence(results[2:5]), most)
    assert_follow_the_cpu(model, adapters, [3, 2, 0], prompts[2:], *by_sequence(results[6:9]), most)

    without = AdapterSteps(model, "cuda:0", lora_pool_gib=0, **options)
    assert torch.equal(by_sequence(without.run(running))[1], by_sequence(own)[1])


def test_drafts_are_verified_with_adapters_in_graphs(model, adapters):
    answers = []
    for device in ("cuda:0", "cpu"):
        options = {"speculative_algorithm": "NGRAM", "dtype": "float32", "max_running_requests": 4}
        runner = load_runner(model, device, context_length=128, max_total_tokens=1024, **options)
        scheduler = with_depths(runner.limits)
        stored = [runner.adapter_store.add("test", source) for source in adapters]
        scheduler.adapters.sizes |= {each.id: each.size for each in stored}
        params = [SamplingParams(12, adapter_id=id) for id in ("", *(each.id for each in stored))]
        requests = [(random_prompts(20)[0], [], each) for each in params]
        answers.append([answer.tokens for answer in serve(runner, requests, scheduler)])
        assert device == "cpu" or runner.speculator.graph_steps
    assert answers[0] == answers[1] and len(set(map(tuple, answers[0]))) == 4
