"""Models that run through transformers' code, over Baton's paged cache."""

import json
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

from baton_runtime.models.parallel_sizes import check_layout
from baton_runtime.models.registry import MODEL_TYPES, read_config
from baton_runtime.models.rope_config import ORIGINAL
from baton_runtime.options import ConfigurationError, NonFiniteModel, UnsupportedModel
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.scheduler.scheduler import Scheduler
from baton_runtime.topology import Topology
from tests.support.models.adapters import write_adapter
from tests.support.models.checkpoints import (
    assert_logits_match,
    edit_config,
    greedy,
    random_prompts,
    reference,
    relative_errors,
    write_checkpoint,
)
from tests.support.models.fallback import FALLBACK_FAMILIES, write_fallback
from tests.support.paths import ROOT
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import across_a_handoff, generate, load_runner, recorded_logits

OPTIONS = {"chunked_prefill_size": 27, "page_size": 8, "max_total_tokens": 1024}
PROMPTS = random_prompts(1, 17, 38, 90)
QUICK = ("cohere2", "gpt2", "minicpm3", "olmoe")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return cache(lambda kind: write_fallback(tmp_path_factory.mktemp(kind), kind))


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **changes).to_dict()


@pytest.mark.parametrize(
    "kind",
    [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.slow) for kind in FALLBACK_FAMILIES],
)
def test_chunks_a_handoff_and_a_cached_prefix_all_equal_transformers(checkpoint, kind):
    model = checkpoint(kind)
    runner, *recorded = recorded_logits(model, PROMPTS, 4, **OPTIONS)
    assert runner.model.fallback
    assert_logits_match(model, PROMPTS, *recorded)
    assert_logits_match(model, PROMPTS[2:3], *across_a_handoff(runner, PROMPTS[2], 3))

    scheduler, longer = Scheduler(runner.limits), [*PROMPTS[-1][:75], 5, 6]
    for prompt in (PROMPTS[-1], longer):
        assert generate(runner, [prompt], SamplingParams(3), scheduler) == [greedy(model, prompt, 3)]
    assert scheduler.prefill_tokens == 90 + 5


def test_padded_graphs_change_no_logit(checkpoint):
    model = checkpoint("cohere2")
    runner, *recorded = recorded_logits(model, PROMPTS[:3], 4, recorder=FakeGraphs(), **OPTIONS)
    assert runner.graph_steps >= 4
    assert_logits_match(model, PROMPTS[:3], *recorded)


def test_code_that_reads_a_tensor_on_the_host_runs_without_graphs(tmp_path):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = write_fallback(tmp_path, "olmo2", rope_parameters=rope)
    runner, *recorded = recorded_logits(model, PROMPTS[:2], 3, recorder=FakeGraphs(), **OPTIONS)
    assert runner.graph_steps == 0
    assert_logits_match(model, PROMPTS[:2], *recorded)


def test_windows_have_a_cache_group_of_their_own(checkpoint):
    config = read_config(json.loads(Path(checkpoint("cohere2"), "config.json").read_text()), None)
    assert [mixer.window for mixer in config.mixers] == [20, 0]


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE"])
def test_drafts_change_no_token(checkpoint, tmp_path, algorithm):
    model, prompt = checkpoint("gpt2"), PROMPTS[1] * 2
    draft = {"speculative_draft_model_path": write_checkpoint(tmp_path)} if algorithm == "STANDALONE" else {}
    runner = load_runner(model, speculative_algorithm=algorithm, context_length=48, **draft, **OPTIONS)
    assert generate(runner, [prompt], SamplingParams(14)) == [greedy(model, prompt, 14)]


@pytest.mark.parametrize("option", [{"dtype": "bfloat16"}, {"kv_cache_dtype": "fp8_e4m3"}], ids=str)
def test_fewer_bits_only_round(checkpoint, option):
    _, *recorded = recorded_logits(checkpoint("smollm3"), PROMPTS, 3, **OPTIONS, **option)
    assert 1e-3 < relative_errors(checkpoint("smollm3"), PROMPTS, *recorded).median() < 0.2


def test_the_option_runs_one_of_batons_families_through_transformers_with_fused_kernels(tmp_path, caplog):
    model = write_checkpoint(tmp_path, "Llama")
    with caplog.at_level("INFO", "baton_runtime"):
        _, *recorded = recorded_logits(model, PROMPTS, 3, model_impl="transformers", **OPTIONS)
    assert_logits_match(model, PROMPTS, *recorded)
    assert "7 norms and MLPs run as fused kernels" in caplog.text
    assert "LlamaForCausalLM runs through transformers" in caplog.text


def test_a_module_with_a_familiar_name_and_another_function_is_not_fused(checkpoint):
    from transformers.models.smollm3.modeling_smollm3 import SmolLM3MLP

    def clamped(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(-1, 1))

    model = checkpoint("smollm3")
    with mock.patch.object(SmolLM3MLP, "forward", clamped):
        assert_logits_match(model, PROMPTS[:2], *recorded_logits(model, PROMPTS[:2], 2, **OPTIONS)[1:])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["mixes tokens", "counts positions"])
def test_a_model_that_differs_from_its_own_forward_pass_is_refused_at_start(checkpoint, fault, dtype):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP, Olmo2RotaryEmbedding

    mlp, rope = Olmo2MLP.forward, Olmo2RotaryEmbedding.forward

    def counting(self, x, position_ids):
        return rope(self, x, torch.ones_like(position_ids).cumsum(1))

    patches = {
        "mixes tokens": (Olmo2MLP, lambda self, x: mlp(self, x + x.cumsum(1) / 4)),
        "counts positions": (Olmo2RotaryEmbedding, counting),
    }
    kind, forward = patches[fault]
    refused = pytest.raises(
        UnsupportedModel, match=r"'Olmo2ForCausalLM'.*differ from those of its own forward"
    )
    with mock.patch.object(kind, "forward", forward), refused:
        load_runner(checkpoint("olmo2"), dtype=dtype, **OPTIONS)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("bert", {"architectures": ["BertForMaskedLM"]}, "no decoder with a language-model head"),
        ("bert", {}, "mask is neither causal nor a sliding window"),
        ("bloom", {}, "states no max_position_embeddings"),
        ("doge", {"num_hidden_layers": 1}, "a mask of its own"),
        ("jamba", {}, "'linear_attention' in layer_types"),
        ("olmo2", {"quantization_config": {"quant_method": "fp8"}}, "weights are quantized"),
        ("openai-gpt", {}, "does not attend through transformers' attention interface"),
        ("t5", {"architectures": ["T5ForConditionalGeneration"]}, "no decoder"),
    ],
)
def test_a_model_that_cannot_run_rightly_is_refused_by_name_without_its_weights(kind, changes, reason):
    name = changes.get("architectures", [kind])[0]
    with pytest.raises(UnsupportedModel, match=f"^unsupported model: architecture '{name}' .*{reason}"):
        read_config(config_of(kind, **changes), None)


def test_longrope_runs_only_within_its_short_context():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 64, "long_factor": [2.0] * 64, "factor": 4.0}
    config = config_of("olmo2", num_hidden_layers=1, rope_parameters=rope | {ORIGINAL: 512})
    assert read_config(config, 512).context_length == 512
    with pytest.raises(UnsupportedModel, match="context-length of at most 512"):
        read_config(config, None)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"quantization": "fp8"}, "--quantization fp8"),
        ({"speculative_algorithm": "NEXTN"}, "--speculative-algorithm NEXTN"),
    ],
)
def test_an_option_that_needs_batons_own_layers_is_refused(checkpoint, options, named):
    with pytest.raises(
        ConfigurationError, match=f"^{named} is not for a model that runs through transformers"
    ):
        load_runner(checkpoint("gpt2"), **options)


def test_an_adapter_is_refused(checkpoint, tmp_path):
    adapter = write_adapter(tmp_path, checkpoint("smollm3"), 1, target_modules=["q_proj"])
    with pytest.raises(ConfigurationError, match="a model that runs through transformers"):
        load_runner(checkpoint("smollm3"), adapters=[adapter], **OPTIONS)


@pytest.mark.parametrize("sizes", [{"pp_size": 2}, {"tp_size": 2, "dp_size": 2}], ids=str)
def test_only_tensor_parallelism_is_allowed(sizes):
    with pytest.raises(ConfigurationError, match="Use --tp-size alone"):
        check_layout(read_config(config_of("gpt2", n_layer=2), None), Topology(**sizes))


NORM = "model.layers.1.self_attn.q_norm.weight"


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({NORM: None}, ConfigurationError, f"lacks 1 tensors, such as {NORM}"),
        (
            {NORM: torch.ones(3)},
            ConfigurationError,
            rf"{NORM} has shape \[3\], but config.json implies \[64\]",
        ),
        ({NORM: torch.full([64], torch.nan)}, NonFiniteModel, f"NaN or infinity in {NORM}"),
        ({NORM: torch.ones(64, dtype=torch.int8)}, UnsupportedModel, "torch.int8, and has no scales"),
        ({"model.layers.0.mlp.up_proj.bias": torch.ones(96)}, UnsupportedModel, "no place for tensor"),
    ],
)
def test_tensors_of_another_model_are_refused_by_name(checkpoint, tmp_path, changes, error, named):
    weights = load_file(Path(checkpoint("olmo2"), "model.safetensors")) | changes
    shutil.copy(Path(checkpoint("olmo2"), "config.json"), tmp_path)
    save_file(
        {name: each for name, each in weights.items() if each is not None}, tmp_path / "model.safetensors"
    )
    with pytest.raises(error, match=named):
        load_runner(tmp_path, **OPTIONS)


def test_no_code_that_a_checkpoint_brings_or_names_runs(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint("olmo2"), tmp_path / "model")
    (model / "own.py").write_text("raise SystemExit('it ran')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_config(model, auto_map=own, attn_implementation="own/kernel", experts_implementation="own")
    expected = greedy(checkpoint("olmo2"), PROMPTS[1], 2)
    assert generate(load_runner(model, **OPTIONS), PROMPTS[1:2], SamplingParams(2)) == [expected]
    edit_config(model, model_type="own", architectures=["OwnForCausalLM"])
    with pytest.raises(UnsupportedModel, match=r"'OwnForCausalLM'.*never runs a checkpoint's own code"):
        load_runner(model)


@pytest.mark.slow
def test_transformers_finds_no_package_with_which_to_fetch_kernels():
    program = (
        "import baton_runtime.models.fallback, transformers as t; assert not t.utils.is_kernels_available()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_the_real_distilgpt2_gives_the_logits_of_transformers():
    model = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = [tokenizer.encode(text) for text in ("The capital of France is", "def fibonacci(n):")]
    runner, *recorded = recorded_logits(model, prompts, 4, context_length=256, **OPTIONS)
    try:
        assert_logits_match(model, prompts, *recorded, atol=1e-3)
        assert_logits_match(model, prompts[1:], *across_a_handoff(runner, prompts[1], 2), atol=1e-3)
    finally:
        reference.cache_clear()


def test_the_list_of_models_names_the_families_that_are_tested_here():
    listed = yaml.safe_load((ROOT / "scripts/models.yaml").read_text())
    assert listed.keys() - MODEL_TYPES.keys() == FALLBACK_FAMILIES.keys()
