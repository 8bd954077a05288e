"""A request's tokens and logprobs, bit for bit, whatever else happens around it.

Most of the time goes to compiling, so the models share their sizes wherever they can.
"""

import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.model_runner.runner import ModelRunner
from baton_runtime.models.registry import read_config
from baton_runtime.protocol.images import Image
from baton_runtime.sampling.logprobs import ExtraOutputs
from benchmarks.adapters import write_random_adapter
from tests.support.kernels.quantized import SCHEMES, assert_same_bits_in_any_batch
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.families import write_family
from tests.support.models.moe import write_moe
from tests.support.models.quantizers import write_quantized
from tests.support.models.vision import write_vision
from tests.support.processes.deployment import Deployment
from tests.support.processes.ranks import Ranks
from tests.support.runners.determinism import (
    CONTEXT,
    STEPS,
    TOP,
    Mix,
    Probes,
    first_difference,
    mixes,
    scored,
)
from tests.support.runners.in_process import DEVICE, across_a_handoff, load_runner, serve
from tests.support.runners.speculation import drafting_for_itself

pytestmark = pytest.mark.gpu

OPTIONS = {
    "deterministic": True,
    "dtype": "bfloat16",
    "context_length": CONTEXT,
    "chunked_prefill_size": CONTEXT,
    "max_running_requests": 320,
    "max_total_tokens": 1 << 17,
    "lora_pool_gib": 0,
}
# An odd vocabulary gives each row of logits another alignment, and a large one takes torch's usual kernels.
SIZES = {"hidden_size": 512, "intermediate_size": 384, "vocab_size": 4099, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 384, "mlp_only_layers": []}
CASES = {
    "dense": ("dense", {}),
    "window": ("window", {}),
    "moe": ("moe", {}),
    "mla": ("mla", {}),
    "lora": ("dense", {"lora_pool_gib": 0.1}),
    "fp8-rows-lora": ("dense", {"lora_pool_gib": 0.1, "quantization": "fp8"}),
    "fp8-blocks-moe": ("moe-in-blocks", {}),
    "fp8-kv": ("dense", {"kv_cache_dtype": "fp8_e4m3"}),
}


def write_model(folder, name):
    if name == "window":
        return write_family(folder, "gemma2", **SIZES, **HEADS, sliding_window=300)
    if name == "moe":
        return write_moe(folder, "qwen2-moe", **SIZES, **HEADS, **EXPERTS)
    if name == "moe-in-blocks":
        return write_quantized(write_model(folder / "source", "moe"), folder / "packed", "fp8-blocks")
    if name == "mla":
        widths = {"head_dim": 64, "q_lora_rank": 384, "moe_intermediate_size": 128}
        return write_moe(folder, "deepseek-v3", **SIZES, **LATENT, **widths)
    return write_checkpoint(folder, **SIZES, **HEADS)


def probes_on(runner, adapters=()):
    def serving(requests, scheduler, graphs):
        with nullcontext() if graphs else without_graphs():
            return serve(runner, requests, scheduler)

    return Probes(serving, runner.limits, adapters)


def without_graphs():
    return mock.patch("baton_runtime.model_runner.cuda_graphs.GraphSet.find", return_value=None)


def handoff_differences(runner, probes):
    """Of the greedy probes, when another runner computes their prompts and packs the KV."""
    decode = ModelRunner(runner.model, runner.ctx, runner.attention, runner.limits, samples=True)
    for number, params in enumerate(probes.params):
        if not (params.temperature or params.adapter_id):
            (output,), (logits,) = across_a_handoff(decode, probes.prompts[number], STEPS)
            (extras := ExtraOutputs()).add_prompt_logprobs(0, logits, output, TOP, lambda same: same)
            torch.cuda.synchronize()
            ours = scored(output, extras.collect()[0].prompt_logprobs)
            if difference := first_difference(ours, probes.expected[number]):
                yield f"handoff: {probes.describe(number)}, {difference}"


@pytest.mark.parametrize("case", CASES)
def test_no_condition_changes_a_bit(case, tmp_path):
    name, options = CASES[case]
    model, adapters = write_model(tmp_path / "model", name), []
    if "lora_pool_gib" in options:
        config = read_config(Checkpoint(model, None).config, None)
        adapters = [write_random_adapter(tmp_path / str(rank), config, rank, size=0.2) for rank in (8, 24)]
    # Only a dense model can draft for itself, which gets most drafts accepted.
    drafts = drafting_for_itself("STANDALONE" if name == "dense" else "NGRAM", model)
    runner = load_runner(model, DEVICE, adapters=adapters, **OPTIONS | options | drafts)
    probes = probes_on(runner, adapters)
    assert not runner.graph_steps
    probes.assert_unchanged(mixes(8))
    assert not list(handoff_differences(runner, probes))
    assert runner.graph_steps and all(probes.seen[what] > 0 for what in ("preemptions", "cached", "drafts"))
    assert name != "dense" or probes.seen["accepted"]


def test_the_default_keeps_the_bits_with_another_page_size_and_other_limits(tmp_path):
    model = write_model(tmp_path, "dense")
    expected = probes_on(load_runner(model, DEVICE, recorder=None, **OPTIONS)).expected
    other = {"deterministic": None, "page_size": 64, "context_length": 4096, "max_running_requests": 400}
    runner = load_runner(model, DEVICE, recorder=None, **OPTIONS | other)
    assert runner.ctx.deterministic
    assert not any(map(first_difference, probes_on(runner).expected, expected))


def test_two_tensor_parallel_ranks_keep_the_bits(tmp_path):
    with Ranks(2, DEVICE) as ranks:
        replica = ranks.load(write_model(tmp_path, "dense"), tp_size=2, **OPTIONS)
        probes = Probes(lambda requests, scheduler, _: replica.serve(requests, scheduler), replica.limits)
        probes.assert_unchanged([Mix(crowd=100), Mix(chunk=97, cached=True, resumed=True), Mix(echo=True)])


def test_served_answers_have_one_fingerprint_and_the_same_bits_unified_and_handed_off(tmp_path):
    options = OPTIONS | {"deterministic": None, "transfer_backend": "local"}
    prompt, replies = random.Random(0).choices(range(512), k=2100), []
    fields = {"logprobs": TOP, "temperature": 0.8, "seed": 1, "return_token_ids": True}
    with Deployment(tmp_path, write_model(tmp_path / "model", "dense"), DEVICE, **options) as service:
        service.add_worker("prefill", chunked_prefill_size=256)
        unified, pulling = service.add_worker("decode"), service.add_worker("decode", disaggregate="always")
        service.wait_ready(seconds=500)
        rows = service.workers()
        unified.kill()
        replies.append(service.post(prompt, STEPS, **fields).json())
        assert service.total("kv_bytes_received", "decode")
        for process in service.processes[1], pulling:
            process.kill()
        unified.restart()
        service.wait_ready(unified, seconds=200)
        replies.append(service.post(prompt, STEPS, **fields).json())
    assert all(row["deterministic"] for row in rows), rows
    assert len({each["system_fingerprint"] for each in (*rows, *replies)}) == 1
    assert replies[0]["choices"] == replies[1]["choices"]


def test_an_image_gets_the_same_bits_beside_others(tmp_path):
    model, rng = write_vision(tmp_path, "Qwen3VL", 160, hidden_size=512, head_dim=128), random.Random(0)
    runner = load_runner(model, DEVICE, recorder=None, dtype="bfloat16", max_total_tokens=4096)
    encoder, cell = runner.model.vision_encoder, runner.limits.images.cell
    sides = [(1, 1), (3, 5), (12, 9), (2, 2)]
    images = [Image(0, *side, b"", rng.randbytes(3 * side[0] * side[1] * cell**2)) for side in sides]
    with torch.inference_mode():
        for image, together in zip(images, encoder(images), strict=True):
            assert torch.equal(encoder([image])[0], together), (image.rows, image.columns)


@pytest.mark.parametrize("name", ["awq", "int8-blocks", "w4afp8"])
def test_the_other_quantized_kernels_keep_the_bits(name):
    torch.manual_seed(0)
    parts = slice(0, 1), slice(5, 25), slice(40, 100), slice(300, 500)
    assert_same_bits_in_any_batch(SCHEMES[name], 1100, parts, hidden=512, width=384)
