"""The families with MoE layers or MLA, on the torch reference."""

import gc
import shutil
from functools import cache

import pytest
import transformers
from safetensors import safe_open

from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.scheduler import Scheduler
from tests.support.models.checkpoints import (
    GRANITE,
    assert_logits_match,
    edit_config,
    greedy,
    random_prompts,
    reference,
    write_checkpoint,
)
from tests.support.models.families import beside_an_encoder
from tests.support.models.moe import MLA, MOE_FAMILIES, write_moe
from tests.support.runners.in_process import across_a_handoff, generate, load_runner, recorded_logits

OPTIONS = {"chunked_prefill_size": 50, "page_size": 8}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda name: write_moe(tmp_path_factory.mktemp(name), name))


@pytest.mark.parametrize("name", MOE_FAMILIES)
def test_logits_equal_those_of_transformers_in_chunks(checkpoint, name):
    prompts = random_prompts(1, 7, 33, 300)
    assert_logits_match(
        checkpoint(name), prompts, *recorded_logits(checkpoint(name), prompts, 6, **OPTIONS)[1:]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", MOE_FAMILIES)
def test_logits_equal_those_of_transformers_across_a_handoff(checkpoint, name):
    runner, prompts = load_runner(checkpoint(name), **OPTIONS), random_prompts(111)
    assert_logits_match(checkpoint(name), prompts, *across_a_handoff(runner, prompts[0], 4))


@pytest.mark.slow
@pytest.mark.parametrize("name", MOE_FAMILIES)
def test_a_cached_prefix_changes_no_token(checkpoint, name):
    runner, (prefix, *endings) = load_runner(checkpoint(name), **OPTIONS), random_prompts(80, 1, 3, 70)
    scheduler, prompts = Scheduler(runner.limits), [prefix + ending for ending in endings]
    generate(runner, [[*prefix, 0]], SamplingParams(1), scheduler)
    outputs = generate(runner, prompts, SamplingParams(5), scheduler)
    assert outputs == [greedy(checkpoint(name), prompt, 5) for prompt in prompts]
    assert scheduler.prefill_tokens == 81 + 1 + 3 + 70


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("deepseek-v2", "model.layers.1.mlp.experts.11.gate_proj.weight"),
        ("deepseek-v3", "model.layers.3.mlp.gate.e_score_correction_bias"),
        ("granite-moe", "model.layers.0.block_sparse_moe.input_linear.weight"),
        ("minimax-m2", "model.layers.0.block_sparse_moe.e_score_correction_bias"),
        ("mistral4", "model.layers.0.mlp.experts.gate_up_proj"),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.4.w3.weight"),
        ("qwen2-moe", "model.layers.0.mlp.shared_expert_gate.weight"),
    ],
)
def test_the_seeded_checkpoints_have_the_tensor_names_of_the_published_ones(checkpoint, name, tensor):
    assert tensor in set(safe_open(f"{checkpoint(name)}/model.safetensors", "pt").keys())


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("DeepseekV3", MLA | {"rope_interleave": False, "norm_topk_prob": False}),
        ("DeepseekV2", MLA | {"norm_topk_prob": True, "mlp_bias": True}),
        ("Glm4Moe", MOE_FAMILIES["glm4-moe"][1] | {"partial_rotary_factor": 0.25, "use_qk_norm": False}),
        ("Qwen3Moe", MOE_FAMILIES["qwen3-moe"][1] | {"norm_topk_prob": False}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_checkpoint_saved_again_by_transformers_loads_too(family, settings, tmp_path):
    model, prompts = write_checkpoint(tmp_path, family, **settings), random_prompts(60)
    assert_logits_match(model, prompts, *recorded_logits(model, prompts, 3, **OPTIONS)[1:])


@pytest.mark.parametrize(
    ("name", "architecture", "changes"),
    [
        ("deepseek-v3", "KimiK25ForConditionalGeneration", {"model_type": "kimi_k2"}),
        ("mistral4", "Mistral3ForConditionalGeneration", {}),
    ],
)
def test_a_text_model_loads_from_beside_its_vision_encoder(checkpoint, tmp_path, name, architecture, changes):
    text, prompts = checkpoint(name), random_prompts(60)
    model = beside_an_encoder(text, tmp_path, architecture, "vision_tower.ln_pre.weight", **changes)
    runner = load_runner(model, **OPTIONS)
    assert_logits_match(text, prompts, *across_a_handoff(runner, prompts[0], 3))


def test_the_cache_holds_only_the_latent(checkpoint):
    assert load_runner(checkpoint("deepseek-v3")).pool.token_bytes == 3 * (48 + 8) * 4


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("deepseek-v2", {"scoring_func": "sigmoid"}, "scoring_func 'sigmoid'"),
        ("deepseek-v2", {"moe_layer_freq": 2}, "moe_layer_freq 2"),
        ("deepseek-v2", {"kv_lora_rank": None}, "kv_lora_rank"),
        ("deepseek-v2-lite", {"attention_bias": True}, "attention_bias without q_lora_rank"),
        ("deepseek-v3", {"topk_method": "greedy"}, "topk_method 'greedy'"),
        ("deepseek-v3", {"n_group": 5}, "12 experts do not form 2 of 5 groups"),
        ("deepseek-v3", {"num_experts_per_tok": 7}, "cannot have 7 of 6 experts"),
        ("deepseek-v3", {"num_nextn_predict_layers": 0}, "no place for tensor model.layers.3"),
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
        ("mistral4", {"n_group": 4}, "topk_group that is not all of n_group 4"),
        ("mistral4", {"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5 with qk_rope_head_dim 8"),
        ("qwen3-moe", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3-moe", {"num_experts": None}, "lacks 'num_experts'"),
    ],
)
def test_an_moe_model_that_would_give_wrong_text_is_refused_by_name(
    checkpoint, name, changes, named, tmp_path
):
    edit_config(copy := shutil.copytree(checkpoint(name), tmp_path / "copy"), **changes)
    with pytest.raises(ConfigurationError, match=named):
        load_runner(copy)


@pytest.mark.slow
def test_the_real_granite_gives_the_logits_of_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "What is the capital of France?"}], add_generation_prompt=True
    )
    prompts = [chat["input_ids"], tokenizer.encode("def fibonacci(n):")]
    runner, outputs, logits = recorded_logits(GRANITE, prompts, 10, context_length=256, **OPTIONS)
    handed = across_a_handoff(runner, prompts[1], 3)
    del runner
    gc.collect()
    try:
        assert_logits_match(GRANITE, prompts, outputs, logits, atol=1e-3)
        assert_logits_match(GRANITE, prompts[1:], *handed, atol=1e-3)
    finally:
        reference.cache_clear()  # 5 GB
    assert "Paris" in tokenizer.decode(outputs[0])
