"""The real DeepEP, on a Hopper GPU. Two ranks share the card by time slices, which checks results only.

Without RDMA cards, set NVSHMEM_REMOTE_TRANSPORT=none.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from baton_runtime.layers.moe.dispatchers.deepep_limits import DeepEPModes
from tests.support.models.checkpoints import ids_of, random_prompts
from tests.support.models.moe import write_moe
from tests.support.processes.deployment import Deployment
from tests.support.processes.ranks import Ranks
from tests.support.runners import dispatchers

pytestmark = pytest.mark.gpu

HIDDEN, GENERATED = 2048, 16
LAYOUT = {"tp_size": 2, "attn_dp_size": 2, "moe_a2a_backend": "deepep"}
SETTING = "cuda:0", HIDDEN, "deep_ep", DeepEPModes(normal=True, cap=128)
SMALL = [([1, 1], "even"), ([128, 5], "even"), ([3, 128], "first"), ([2, 1], "none")]
LARGE = [([129, 1], "even"), ([300, 700], "even"), ([200, 9], "first"), ([1, 129], "none")]
CALLS = {"normal": LARGE, "low_latency": SMALL, "in-turn": [LARGE[1], SMALL[1], SMALL[0], LARGE[0], SMALL[2]]}
WORST_ERROR = {False: 0.015, True: 0.025}  # in FP8, a tie may be rounded either way

SHAPE = {"hidden_size": HIDDEN, "intermediate_size": 256, "moe_intermediate_size": 128, "q_lora_rank": 128,
         "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "head_dim": 64,
         "v_head_dim": 128}  # fmt: skip
OPTIONS = LAYOUT | {"dtype": "bfloat16", "chunked_prefill_size": 300, "max_running_requests": 4,
                    "max_total_tokens": 4096, "ep_num_redundant_experts": 4,
                    "transfer_backend": "local"}  # fmt: skip
# Each with the type that tokens travel in.
SERVED = {
    "normal": ("model", {"deepep_mode": "normal"}),
    "low_latency": ("model", {"deepep_mode": "low_latency"}),
    "auto": ("model", {}),
    "auto-fp8": ("fp8", {}),
}
PROMPTS = random_prompts(2, 7, 100, 400)


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2, "cuda:0") as processes:
        yield processes


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])
def test_an_exchange_gives_the_sums_of_the_experts_in_one_place(ranks, fp8, mode):
    found = ranks.run(dispatchers.errors, LAYOUT, SETTING, fp8, CALLS[mode])
    print("errors by rank and call:", found)
    assert max(map(max, found)) < WORST_ERROR[fp8]


@pytest.mark.parametrize("fp8", [False, True], ids=["bfloat16", "fp8"])
def test_a_low_latency_exchange_in_a_graph_follows_any_later_routing(ranks, fp8):
    found = ranks.run(dispatchers.errors_in_a_graph, LAYOUT, SETTING, fp8, [24, 24], [200, 9])
    print("errors by rank and replay:", found)
    assert max(map(max, found)) < WORST_ERROR[fp8]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_moe(tmp_path_factory.mktemp("deepseek"), "deepseek-v3", **SHAPE)


@pytest.fixture(scope="module")
def start(model, tmp_path_factory):
    with ExitStack() as running:

        def start(device="cuda:0", **options):
            folder = tmp_path_factory.mktemp("served")
            deployment = running.enter_context(Deployment(folder, model, device, **OPTIONS | options))
            deployment.add_worker("decode")
            return deployment

        yield start


@pytest.fixture(scope="module")
def references(start):
    """The first one compiles the kernels that all the others use."""
    first = start(moe_a2a_backend="torch")
    scored(first, PROMPTS, 2)
    return {"model": first, "fp8": start(moe_a2a_backend="torch", moe_dispatch_dtype="fp8")}


@pytest.fixture(scope="module")
def served(start, references):
    return {name: start(moe_dispatch_dtype=dtype, **options) for name, (dtype, options) in SERVED.items()}


def scored(deployment, prompts, count):
    """Sent at once. Each prompt with its output, and the logprobs of those after the first token."""
    try:
        deployment.wait_ready(seconds=240)
        with ThreadPoolExecutor(len(prompts)) as threads:
            replies = list(threads.map(lambda p: deployment.post(p, count, echo=True, logprobs=0), prompts))
        assert all(reply.status_code == 200 for reply in replies), [reply.text[:300] for reply in replies]
    except BaseException:
        print(deployment.processes[-1].log[-8000:])
        raise
    choices = [reply.json()["choices"][0] for reply in replies]
    return [ids_of(c["text"]) for c in choices], [
        torch.tensor(c["logprobs"]["token_logprobs"][1:]) for c in choices
    ]


def assert_serves_like(deployment, reference):
    """Rounding gives a few tokens another expert, and so another logprob. The others must agree."""
    sequences, ours = scored(deployment, PROMPTS, GENERATED)
    assert list(map(len, sequences)) == [len(prompt) + GENERATED for prompt in PROMPTS]
    errors = [(a - b).abs() for a, b in zip(ours, scored(reference, sequences, 0)[1], strict=True)]
    parts = torch.cat([e[:-GENERATED] for e in errors]), torch.cat([e[-GENERATED:] for e in errors])
    quantiles = torch.stack([part.quantile(torch.tensor([0.5, 0.75, 0.9, 1])) for part in parts])
    print(f"median, upper quartile, ninth decile and worst error of prompts and of outputs:\n{quantiles}")
    assert quantiles[0, 1] < 0.1 and quantiles[1, 1] < 0.2  # decodes attend with another kernel


@pytest.mark.parametrize("name", SERVED)
def test_a_served_model_answers_as_with_the_torch_dispatcher(served, references, name):
    assert_serves_like(served[name], references[SERVED[name][0]])
    assert f"normal mode {name != 'low_latency'}" in served[name].processes[-1].log


@pytest.mark.gpus(2)
@pytest.mark.parametrize("dp_size", [1, 2])
def test_with_a_card_each_its_decodes_are_graphs(start, references, dp_size):
    deployment = start("cuda", attn_dp_size=dp_size)
    assert_serves_like(deployment, references["model"])
    deployment.complete(PROMPTS[1], GENERATED)
    assert deployment.total("graph_steps", "decode") >= GENERATED - 1
