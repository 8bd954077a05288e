"""NaN and infinity fail the request that met them, and no other. On a GPU, the fused kernels run."""

import pytest
import torch

from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.protocol.non_finite import NON_FINITE, NON_FINITE_TOKEN
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.kernels.compare import fused, torch_kernels
from tests.support.kernels.sampling import sampling_rows
from tests.support.models.checkpoints import random_prompts, write_checkpoint
from tests.support.models.damage import BAD_TOKEN, edited, with_bad_token
from tests.support.models.moe import write_moe
from tests.support.runners.in_process import DEVICE, generate, load_runner, serve
from tests.support.runners.speculation import drafting_for_itself, with_depths

OPTIONS = {"page_size": 4, "max_total_tokens": 512, "max_running_requests": 8, "dtype": "float32"}
PROMPT, OTHER = ([token % BAD_TOKEN for token in prompt] for prompt in random_prompts(30, 9))
KINDS = {
    "greedy": SamplingParams(6),
    "sampled": SamplingParams(6, temperature=1, top_k=5, top_p=0.9),
    "processed": SamplingParams(6, temperature=1, min_p=0.1, repetition_penalty=1.2, top_logprobs=2),
    "scored": SamplingParams(0, prompt_logprobs=1),
    "embedded": SamplingParams(0, embed=True),
}


@pytest.fixture(scope="module")
def poisoned(tiny_model, tmp_path_factory):
    return with_bad_token(tiny_model, tmp_path_factory.mktemp("poisoned") / "model")


@pytest.mark.parametrize("kernels", [torch_kernels, fused], ids=["torch", "triton"])
@pytest.mark.parametrize("settings", [(0.0, 0, 1.0, 0), (1.0, 3, 0.5, 0), (1.0, 0, 0.5, 0)])
def test_one_nan_or_infinity_leaves_a_row_without_a_token(kernels, settings):
    logits = torch.zeros(5, 9000, device=DEVICE)
    logits[:, 7] = 50
    logits[0, 8999], logits[1, 0], logits[2], logits[3, 8:] = torch.nan, torch.inf, torch.nan, -torch.inf
    positions = torch.ones(5, dtype=torch.int32, device=DEVICE)
    tokens = kernels.sample(logits, sampling_rows([settings] * 5).to(DEVICE), positions)
    assert tokens.tolist() == [NON_FINITE_TOKEN] * 3 + [7, 7]


@pytest.mark.parametrize("position", [0, 15, 30])
def test_every_kind_of_request_fails_while_its_neighbour_goes_on(poisoned, position):
    runner, bad = (
        load_runner(poisoned, DEVICE, **OPTIONS),
        [*PROMPT[:position], BAD_TOKEN, *PROMPT[position:]],
    )
    alone = generate(runner, [OTHER], KINDS["greedy"])
    *failed, neighbour = serve(
        runner, [*((bad, [], p) for p in KINDS.values()), (OTHER, [], KINDS["greedy"])]
    )
    assert [(answer.tokens, answer.failure) for answer in failed] == [([], NON_FINITE)] * len(KINDS)
    assert [neighbour.tokens] == alone


@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM", "STANDALONE"])
@pytest.mark.parametrize("kind", ["greedy", "processed"])
def test_an_answer_that_meets_nan_stops_there(tiny_model, tmp_path, algorithm, kind):
    (right,) = generate(load_runner(tiny_model, DEVICE, **OPTIONS), [OTHER], KINDS[kind])
    last = max(position for position, token in enumerate(right[:-1]) if token not in OTHER + right[:position])
    model = with_bad_token(tiny_model, tmp_path / "model", right[last])
    runner = load_runner(model, DEVICE, **OPTIONS, **drafting_for_itself(algorithm, model))
    scheduler = with_depths(runner.limits, 2) if runner.limits.drafts else None
    (answer,) = serve(runner, [(OTHER, [], KINDS[kind])], scheduler)
    assert answer.failure == NON_FINITE
    assert answer.tokens == right[: min(last + 1, len(answer.tokens))]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (None, {}),
        (None, {"kv_cache_dtype": "fp8_e4m3"}),
        (None, {"quantization": "fp8"}),
        ("deepseek-v3", {}),
    ],
)
def test_nan_is_left_neither_in_the_prefix_cache_nor_in_reused_pages(poisoned, tmp_path, family, options):
    model = with_bad_token(write_moe(tmp_path / "sound", family), tmp_path / "model") if family else poisoned
    runner = load_runner(model, DEVICE, **OPTIONS | options | {"chunked_prefill_size": 32})
    right, scheduler = generate(runner, [PROMPT], KINDS["greedy"]), Scheduler(runner.limits)
    (failed,) = serve(runner, [([*PROMPT, BAD_TOKEN, *OTHER], [], KINDS["greedy"])], scheduler)
    assert failed.failure == NON_FINITE
    assert generate(runner, [PROMPT], KINDS["greedy"], scheduler) == right


@pytest.mark.parametrize(
    ("value", "options"),
    [(torch.nan, {}), (-torch.inf, {}), (1e5, {"dtype": "float16"}), (torch.nan, {"quantization": "fp8"})],
)
def test_one_non_finite_weight_is_refused_by_name(tmp_path, value, options):
    name = "model.layers.1.mlp.experts.5.up_proj.weight"
    model = edited(write_moe(tmp_path / "sound", "deepseek-v3"), tmp_path / "model", name, (3, 4), value)
    with pytest.raises(ConfigurationError, match=f"^non-finite weights: NaN or infinity in {name}\\. "):
        load_runner(model, DEVICE, **OPTIONS | options)


def test_a_bad_row_of_a_table_that_is_also_the_head_is_refused_by_name(tmp_path):
    sound = write_checkpoint(tmp_path / "sound", "Qwen3", tie_word_embeddings=True)
    with pytest.raises(ConfigurationError, match=r"^non-finite weights: .* in model\.embed_tokens\.weight"):
        load_runner(with_bad_token(sound, tmp_path / "model"), DEVICE, **OPTIONS)
