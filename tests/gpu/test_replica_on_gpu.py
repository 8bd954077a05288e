"""`baton serve` with replicas of two ranks in bfloat16. On one card they share it, and meet over gloo."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import torch

from tests.support.models.checkpoints import ids_of, random_prompts, reference, write_checkpoint
from tests.support.models.moe import write_moe
from tests.support.processes.deployment import MODEL_NAME, request_body
from tests.support.processes.serve import launch, survivors

pytestmark = pytest.mark.gpu

SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 128}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4}  # all of them: rounding cannot change the choice
# Whether the model has experts, and the flags.
LAYOUTS = {
    "tp2": (False, ["--tp-size=2"]),
    "ep2": (True, ["--tp-size=2", "--ep-size=2"]),
    "pp2": (False, ["--pp-size=2"]),
    "dp2": (False, ["--tp-size=2", "--attn-dp-size=2"]),
}
OUTPUT_TOKENS = 12
# Logits have a spread of 1.5, so a token from wrong ones falls short of the best by about 4.
ROUNDING = 0.3


@torch.inference_mode()
def shortfall(model, prompt, output):
    """How far the worst of these tokens is below transformers' greedy one, in float32 logits."""
    logits = reference(model)(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
    return (logits.max(-1).values - logits[range(len(output)), output]).max().item()


def assert_serves(served, model):
    def complete(prompt):
        body = request_body(prompt, OUTPUT_TOKENS)
        reply = httpx.post(f"{served.url}/v1/completions", json=body, timeout=60, trust_env=False)
        assert reply.status_code == 200, reply.text
        return ids_of(reply.json()["choices"][0]["text"])

    served.await_ready()
    prompts = random_prompts(1, 7, 33, 300, 150)
    with ThreadPoolExecutor(4) as threads:
        outputs = [complete(prompts[0]), *threads.map(complete, prompts[1:])]
    assert [len(output) for output in outputs] == [OUTPUT_TOKENS] * len(prompts)
    shortfalls = [shortfall(model, prompt, output) for prompt, output in zip(prompts, outputs, strict=True)]
    assert max(shortfalls) < ROUNDING, (shortfalls, outputs)
    [worker] = httpx.get(f"{served.url}/workers", trust_env=False).json()
    assert (worker["device"], worker["ranks"]) == ("cuda:0", 2)


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    """All start at once, because most of a start is spent on one core."""
    models = {
        False: write_checkpoint(tmp_path_factory.mktemp("dense"), **SHAPE),
        True: write_moe(tmp_path_factory.mktemp("moe"), "mixtral", **SHAPE | EXPERTS),
    }
    # The children run in another folder.
    path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    started = {}
    with ExitStack() as stack:
        for name, (is_moe, flags) in LAYOUTS.items():
            command = [sys.executable, "-m", "baton_operator", "serve", models[is_moe], "--port=0", *flags]
            command += [f"--served-model-name={MODEL_NAME}", "--dtype=bfloat16", "--max-total-tokens=4096"]
            command += ["--chunked-prefill-size=128", "--max-running-requests=8", "--exit-with-parent"]
            environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
            served = stack.enter_context(launch(command, tmp_path_factory.mktemp(name), environment))
            started[name] = served, models[is_moe]
        yield started


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks_give_the_tokens_of_transformers_and_stop_cleanly(replicas, layout):
    served, model = replicas[layout]
    try:
        assert_serves(served, model)
        processes = served.descendants()
        served.process.terminate()
        assert served.process.wait(30) == 0
        assert survivors(processes) == []
        assert "Traceback" not in served.log.read_text()
    finally:
        print(served.log.read_text()[-8000:])
