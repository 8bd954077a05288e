"""Steps that verify drafts, as CUDA graphs with the Triton kernels."""

from functools import partial

import pytest
import torch

from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import greedy, random_prompts, reference, write_checkpoint
from tests.support.models.eagle import COUNT, PROMPTS, write_drafter
from tests.support.models.speculators import (
    DRAFT_MODELS,
    FOLDER,
    assert_drafts_like_speculators,
    load_with_draft_model,
)
from tests.support.runners.in_process import generate, load_runner, serve
from tests.support.runners.speculation import with_depths

pytestmark = pytest.mark.gpu

SMALL = {
    "max_total_tokens": 8192,
    "max_running_requests": 4,
    "context_length": 2048,
    "chunked_prefill_size": 16,
}


@pytest.mark.parametrize("name", ["NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "NEXTN:deepseek-v3"])
def test_graphs_give_the_tokens_of_ordinary_steps_and_accept_good_drafts(name, tmp_path):
    model, options, _ = write_drafter(tmp_path, name)
    runner = load_runner(model, "cuda:0", dtype="float32", attention_backend="triton", **SMALL, **options)
    runner.warm_up()
    outputs = generate(runner, PROMPTS, SamplingParams(COUNT), scheduler := with_depths(runner.limits))
    print(
        f"{name}: depths {scheduler.speculation.draft_length.depths}, "
        f"runs {scheduler.speculation.draft_length.runs}"
    )
    assert outputs == [greedy(model, prompt, COUNT) for prompt in PROMPTS]
    assert (
        runner.graph_steps
        >= scheduler.speculation.draft_length.depths.total()
        > scheduler.speculation.draft_length.depths[0]
    )
    if name != "NGRAM":
        assert scheduler.speculation.draft_length.first_accepted > (0.99 if name == "STANDALONE" else 0.6)

    processed = SamplingParams(15, 1.0, seed=2, repetition_penalty=1.5)
    requests = [(PROMPTS[0], [], SamplingParams(20, 0.8, top_p=0.9, seed=1)), (PROMPTS[1], [], processed)]
    assert serve(runner, requests, with_depths(runner.limits)) == serve(
        runner, requests, with_depths(runner.limits, 0)
    )


def test_bfloat16_over_long_prefixes_gives_the_best_tokens_up_to_rounding(tmp_path):
    shape = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    model, prompts = write_checkpoint(tmp_path, **shape), random_prompts(1, 65, 1900)
    options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": model}
    runner = load_runner(model, "cuda:0", **SMALL | {"chunked_prefill_size": 256}, **options)
    outputs = generate(runner, prompts, SamplingParams(60), scheduler := with_depths(runner.limits))
    print(f"accepted {scheduler.speculation.accepted_draft_tokens} of {scheduler.speculation.draft_tokens}")
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.inference_mode():
            exact = reference(model)(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        shortfall = exact.amax(1) - exact[range(len(output)), output]
        assert shortfall.max() < 0.3, shortfall  # a token from wrong KV is about 4 below the best
    assert scheduler.speculation.draft_length.first_accepted > 0.8


@pytest.mark.parametrize("name", DRAFT_MODELS)
def test_an_eagle_model_that_speculators_wrote_gives_its_logits_with_the_fused_kernels(name):
    load = partial(
        load_with_draft_model, FOLDER / name, device="cuda:0", dtype="float32", attention_backend="triton"
    )
    load()  # its graphs can be captured, but a replay shows no logits
    assert_drafts_like_speculators(load(recorder=None), name, atol=0.05)
