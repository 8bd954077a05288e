"""Images on a GPU: the fused attention at real sizes, whole models in graphs, and a handoff."""

from functools import cache

import pytest
import torch

from baton_runtime.kernels.attention.varlen import FusedSegmentAttention
from baton_runtime.layers.vision.attention import SegmentAttention
from tests.support.kernels.compare import DEVICE, assert_close, exact, random
from tests.support.models.checkpoints import ids_of
from tests.support.models.vision import (
    FAMILIES,
    chats,
    recorded_logits,
    reference_logits,
    request_for,
    run,
    write_vision,
)
from tests.support.models.vision_layouts import with_mtp
from tests.support.processes.deployment import MODEL_NAME, Deployment
from tests.support.runners.in_process import load_runner
from tests.support.runners.speculation import with_depths

pytestmark = pytest.mark.gpu

COUNT = 8
OPTIONS = {"max_total_tokens": 4096, "chunked_prefill_size": 48}


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    """The encoder's heads are 80 wide, as Qwen's are."""

    @cache
    def write(family):
        shape = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 512}
        if "Moe" in family:  # every expert is chosen, so that rounding changes no choice
            shape |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        if "Qwen3_5" in family:
            shape |= {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
        model = write_vision(tmp_path_factory.mktemp(family), family, 160, **shape)
        return with_mtp(model, tmp_path_factory.mktemp("mtp") / family) if "Qwen3_5" in family else model

    return write


def assert_greedy_up_to_rounding(model, chat, output):
    exactly = reference_logits(model, chat, output)
    rounding = (reference_logits(model, chat, output, torch.bfloat16) - exactly).abs().max()
    behind = exactly.max(1).values - exactly[range(COUNT), output]
    assert behind.max() <= 2 * rounding, (output, behind, rounding)


@pytest.mark.parametrize(
    ("heads", "width", "turns", "lengths"),
    [
        pytest.param(16, 80, True, [4100, 4, 1372], id="qwen-whole"),
        pytest.param(16, 80, True, [64, 64, 48, 16, 4] * 40, id="qwen-windows"),
        pytest.param(16, 72, True, [4100, 4, 1372], id="qwen3"),
        pytest.param(16, 64, True, [1372, 256], id="qwen3-small"),
        pytest.param(16, 72, False, [4096] * 2, id="gemma3"),
        pytest.param(12, 64, False, [1024] * 5, id="smolvlm-256m"),
        pytest.param(16, 72, False, [729] * 5, id="smolvlm-2b"),
    ],
)
def test_packed_attention_equals_its_twin(heads, width, turns, lengths):
    torch.manual_seed(0)
    qkv = random(sum(lengths), 3, heads, width, scale=1.5)
    angles = torch.randn(sum(lengths), width // 2, device=DEVICE)
    rotations = torch.cat([angles.cos(), angles.sin()], dim=1) if turns else None
    expected = SegmentAttention(lengths)(exact(qkv), rotations)
    assert_close(FusedSegmentAttention(lengths, DEVICE)(qkv, rotations), expected, looser=2)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_are_as_close_as_transformers_in_bfloat16(seeded, family):
    model = seeded(family)
    runner, outputs, logits = recorded_logits(model, chats(), COUNT, "cuda:0", **OPTIONS)
    assert runner.graph_steps >= COUNT
    for number, (chat, output, ours) in enumerate(zip(chats(), outputs, logits, strict=True)):
        exactly = reference_logits(model, chat, output)
        rounded = reference_logits(model, chat, output, torch.bfloat16)
        error, theirs = (((each - exactly).norm() / exactly.norm()).item() for each in (ours, rounded))
        print(f"{family}, chat {number}: relative error {error:.4f}, transformers' {theirs:.4f}")
        assert error < min(2 * theirs, 0.06)  # under transformers 5.17, Idefics3 alone is off by 0.1


@pytest.mark.parametrize(("family", "algorithm"), [("Qwen3VL", "NGRAM"), ("Qwen3_5", "NEXTN")])
def test_drafts_after_images_are_verified_in_graphs(seeded, family, algorithm):
    model = seeded(family)
    runner = load_runner(model, "cuda:0", speculative_algorithm=algorithm, max_running_requests=4, **OPTIONS)
    outputs = run(runner, [request_for(model, chat, COUNT) for chat in chats()], with_depths(runner.limits))
    assert runner.speculator.graph_steps
    for chat, output in zip(chats(), outputs, strict=True):
        assert_greedy_up_to_rounding(model, chat, output)


@pytest.mark.parametrize("family", ["Qwen2_5_VL", "Qwen3_5"])
def test_an_answer_across_a_handoff_is_greedy_up_to_rounding(seeded, tmp_path, family):
    model = seeded(family)
    options = OPTIONS | {"max_running_requests": 4, "transfer_backend": "local", "disaggregate": "always"}
    with Deployment(tmp_path, model, "cuda:0", **options) as service:
        service.add_worker("prefill")
        service.add_worker("decode")
        service.wait_ready()
        for chat in chats():
            body = {"model": MODEL_NAME, "messages": chat, "max_tokens": COUNT, "temperature": 0}
            reply = service.http.post(f"{service.url}/v1/chat/completions", json=body | {"ignore_eos": True})
            assert reply.status_code == 200, reply.text
            assert_greedy_up_to_rounding(
                model, chat, ids_of(reply.json()["choices"][0]["message"]["content"])
            )
        assert service.total("kv_bytes_received", "decode")
