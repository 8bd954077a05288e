"""The GPU path against transformers. BATON_TEST_MODELS names checkpoint folders, separated by colons."""

import os
import random
from pathlib import Path

import pytest
import torch
import transformers

from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import ids_of, write_checkpoint
from tests.support.models.moe import write_moe
from tests.support.processes.deployment import Deployment
from tests.support.runners.in_process import generate, load_runner, recorded_logits

pytestmark = pytest.mark.gpu

MODELS = os.environ.get("BATON_TEST_MODELS", "seeded-64:seeded-128:seeded-mla").split(":")
OPTIONS = {"chunked_prefill_size": 512, "max_total_tokens": 16384}
LENGTHS = [1, 15, 17, 513, 1000, 2000]
STEPS = 16


class Reference:
    def __init__(self, folder):
        self.folder = folder
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._models = [
            load(folder, dtype=dtype, device_map="cuda") for dtype in (torch.float32, torch.bfloat16)
        ]
        rng = random.Random(0)
        self.prompts = [rng.choices(range(self._models[0].config.vocab_size), k=n) for n in LENGTHS]

    @torch.inference_mode()
    def logits(self, prompts, outputs):
        """In float32 and in bfloat16, for every position at which a token of `outputs` was chosen."""
        fed = [torch.tensor([p + o[:-1]], device="cuda") for p, o in zip(prompts, outputs, strict=True)]
        kept = len(outputs[0])
        return [
            torch.cat([m(ids, logits_to_keep=kept).logits[0].float() for ids in fed]) for m in self._models
        ]

    def assert_best_up_to_rounding(self, prompts, outputs):
        """Random weights have near ties that rounding decides. Wrong KV goes far beyond that."""
        exact, theirs = self.logits(prompts, outputs)
        chosen = exact.gather(1, torch.tensor(outputs, device="cuda").view(-1, 1))
        shortfall = float((exact.amax(1, keepdim=True) - chosen).max())
        rounding = float((theirs - exact).abs().max())
        print(f"{self.folder}: at worst {shortfall:.3f} below the best; bfloat16 errs by {rounding:.3f}")
        assert shortfall <= 2 * rounding


@pytest.fixture(scope="module", params=MODELS, ids=lambda folder: Path(folder).name)
def reference(request, tmp_path_factory):
    if not request.param.startswith("seeded-"):
        return Reference(request.param)
    if request.param == "seeded-mla":  # every expert is chosen, so that rounding cannot change the choice
        shape = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        shape |= {"hidden_size": 512, "head_dim": 64, "num_experts_per_tok": 12, "topk_group": 4}
        return Reference(write_moe(tmp_path_factory.mktemp("model"), "deepseek-v3", **shape))
    shape = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": int(request.param[7:])}
    return Reference(write_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=576, **shape))


@pytest.mark.parametrize("backend", ["auto", "flashinfer"])
def test_logits_are_as_close_to_float32_as_those_of_transformers_in_bfloat16(reference, backend):
    runner, outputs, logits = recorded_logits(
        reference.folder, reference.prompts, STEPS, "cuda:0", attention_backend=backend, **OPTIONS
    )
    assert runner.graph_steps >= STEPS - 1
    exact, theirs = reference.logits(reference.prompts, outputs)
    errors = [(other - exact).abs() for other in (torch.cat(logits), theirs)]
    means, worsts = [float(e.mean()) for e in errors], [float(e.max()) for e in errors]
    print(
        f"{reference.folder} {backend}: Baton and transformers err by {means} on average, {worsts} at worst"
    )
    assert means[0] <= 2 * means[1]
    assert worsts[0] <= 2 * worsts[1]


@pytest.mark.parametrize("transport", [None, "local", "mooncake"], ids=["unified", "local", "mooncake"])
def test_served_tokens_are_the_best_in_float32_up_to_rounding(reference, transport, tmp_path):
    options = OPTIONS | {"transfer_backend": transport or "local", "max_running_requests": 8}
    with Deployment(tmp_path, reference.folder, "cuda", **options) as service:
        service.add_worker("decode", disaggregate="always" if transport else "auto")
        if transport:
            service.add_worker("prefill")
        service.wait_ready(seconds=280)
        outputs = [ids_of(text) for text in service.complete_all(reference.prompts, STEPS)]
        rows = {row["role"]: row for row in service.settled()}
        first = reference.prompts[2][::-1]
        turn = first + ids_of(service.complete(first, 200)) + reference.prompts[3]
        last = ids_of(service.complete(turn, STEPS))
        assert bool(service.total("kv_bytes_received", "prefill")) == bool(transport)
    reference.assert_best_up_to_rounding([turn], [last])
    assert {row["attention_backend"] for row in rows.values()} == {"triton"}
    assert rows["decode"]["graph_steps"] >= STEPS - 1
    assert rows["decode"]["prefill_tokens"] == (len(LENGTHS) if transport else sum(LENGTHS))
    reference.assert_best_up_to_rounding(reference.prompts, outputs)


def test_a_crowd_with_shared_prefixes_and_preemption(reference):
    rng, prefix = random.Random(1), reference.prompts[-1]
    prompts = [prefix[: rng.randrange(100)] + rng.choices(prefix, k=rng.randrange(1, 30)) for _ in range(90)]
    runner = load_runner(reference.folder, "cuda:0", max_total_tokens=4096, chunked_prefill_size=2048)
    scheduler = Scheduler(runner.limits)
    reference.assert_best_up_to_rounding(prompts, generate(runner, prompts, SamplingParams(40), scheduler))
    assert scheduler.preemptions > 0
    assert scheduler.prefill_tokens < sum(map(len, prompts))
