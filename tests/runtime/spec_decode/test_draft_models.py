"""Which draft models load, and that they then compute what their makers' code does."""

import json
import shutil
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.loader.weights import WeightLoader
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.spec_decode.draft_checkpoint import check_speculation
from baton_runtime.spec_decode.eagle_config import read_eagle_config
from tests.support.models.checkpoints import VOCAB, edit_config, random_prompts
from tests.support.models.families import SWITCH, write_family
from tests.support.models.speculators import (
    DRAFT_MODELS,
    FOLDER,
    MODEL,
    assert_drafts_like_speculators,
    load_with_draft_model,
)
from tests.support.runners.in_process import generate, load_runner
from tests.support.runners.speculation import assert_cached_draft_kv_is_the_models, with_depths

TAPS = "eagle_aux_hidden_state_layer_ids"
RAW = json.loads((FOLDER / "residual/config.json").read_text())
LAYER = RAW["transformer_layer_config"]
TARGET = read_config(Checkpoint(str(MODEL), None).config, None)
LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 8}
LONGROPE |= dict.fromkeys(("short_factor", "long_factor"), [1.0] * 8)


def layer(**changes):
    return {"transformer_layer_config": LAYER | changes}


@pytest.mark.parametrize("name", DRAFT_MODELS)
def test_an_eagle_model_that_speculators_wrote_gives_the_logits_of_its_forward_pass(name):
    assert_drafts_like_speculators(load_with_draft_model(FOLDER / name), name)


def test_an_ordinary_config_may_have_the_same_keys(tmp_path):
    draft = shutil.copytree(FOLDER / "residual", tmp_path / "draft")
    (draft / "config.json").write_text(
        json.dumps(LAYER | {"draft_vocab_size": 8, "norm_before_residual": True})
    )
    assert_drafts_like_speculators(load_with_draft_model(draft), "residual")


@pytest.mark.parametrize(
    ("keys", "inputs"),
    [
        ({}, (2, 3, 4)),
        ({TAPS: [0, 3, 5]}, (0, 3, 5)),
        ({"eagle_config": {TAPS: [0, 3, 5]}}, (1, 4, 6)),
        ({TAPS: [1, 2], "eagle_config": {TAPS: [0, 3, 5]}}, (1, 2)),
    ],
)
def test_layers_are_named_by_their_inputs_at_the_top_and_by_their_outputs_in_eagle_config(keys, inputs):
    assert read_eagle_config(LAYER | keys, "EAGLE3", TARGET)[1].aux_layers == inputs


@pytest.mark.parametrize(
    ("algorithm", "raw", "error"),
    [
        ("EAGLE", RAW, "speculators_model_type 'eagle3'"),
        ("EAGLE", LAYER | {"norm_before_residual": True}, "norm_before_residual True"),
        ("EAGLE", LAYER | {"hidden_size": 32}, "hidden_size 32"),
        ("EAGLE3", RAW | {"speculators_model_type": "peagle"}, "speculators_model_type 'peagle'"),
        ("EAGLE3", RAW | {"norm_after_fc": True}, "norm_after_fc True"),
        ("EAGLE3", RAW | {"target_hidden_size": 32}, "target_hidden_size 32"),
        ("EAGLE3", RAW | {TAPS: [1, 2, 7]}, "not of .1, 2, 7"),
        ("EAGLE3", RAW | {TAPS: [1, 2, 2]}, "not of .1, 2, 2"),
        ("EAGLE3", RAW | {TAPS: "123"}, "not valid"),
        ("EAGLE3", RAW | {"fc_norm": "yes"}, "not valid.*fc_norm"),
        ("EAGLE3", RAW | {"transformer_layer_config": None}, "lacks 'transformer_layer_config'"),
        ("EAGLE3", RAW | layer(model_type="gemma2"), "model_type 'gemma2'"),
        ("EAGLE3", RAW | layer(hidden_act="relu"), "activation 'relu'"),
        ("EAGLE3", RAW | layer(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("EAGLE3", RAW | layer(layer_types=["linear_attention"]), "'linear_attention' in layer_types"),
        ("EAGLE3", RAW | layer(rope_parameters=LONGROPE), "a draft model with RoPE type 'longrope'"),
        ("EAGLE3", LAYER | {"logit_scale": 0.5}, "logit_scale 0.5"),
        ("EAGLE3", LAYER | {"use_sliding_window": True, "sliding_window": 4}, "use_sliding_window"),
        ("EAGLE3", LAYER | {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state False"),
        ("EAGLE3", LAYER | {"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm True"),
    ],
)
def test_a_key_that_would_change_an_eagle_models_arithmetic_is_refused_by_name(algorithm, raw, error):
    with pytest.raises(ConfigurationError, match=error):
        read_eagle_config(raw, algorithm, TARGET)


@pytest.mark.parametrize(
    ("algorithm", "source", "change", "error"),
    [
        ("EAGLE3", "residual", {"norm_before_fc": True}, "lacks 1 tensors, such as input_norm"),
        ("EAGLE3", "window", {"norm_before_fc": False}, "no place for tensor input_norm"),
        ("EAGLE3", "residual", {TAPS: [1, 2]}, "fc.weight has shape"),
        ("STANDALONE", "model", {"num_hidden_layers": 8}, "lacks 9 tensors"),
    ],
)
def test_wrong_tensors_are_blamed_on_the_draft_model_before_the_models_are_read(
    tmp_path, algorithm, source, change, error
):
    edit_config(draft := shutil.copytree(FOLDER / source, tmp_path / "draft"), **change)
    with (
        mock.patch.object(WeightLoader, "_copy", autospec=True, side_effect=WeightLoader._copy) as copy,
        pytest.raises(ConfigurationError, match=f"{error}.*--speculative-draft-model-path"),
    ):
        load_with_draft_model(draft, algorithm)
    assert not [call for call in copy.mock_calls if call.args[1].name.startswith("model.")]


def test_a_quantized_draft_model_needs_a_gpu_that_can_run_it():
    path = str(FOLDER.parent / "compressed-channel")
    options = EngineOptions(speculative_algorithm="STANDALONE", speculative_draft_model_path=path)
    with (
        mock.patch.multiple(
            torch.cuda, get_device_capability=lambda _: (8, 0), get_device_name=lambda _: "A100"
        ),
        pytest.raises(ConfigurationError, match=r"fp8 needs .* A100 has 8.0 .--speculative-draft"),
    ):
        check_speculation(TARGET, options, torch.device("cuda"))


def test_a_draft_model_may_rename_a_few_tokens_or_have_no_tokenizer_but_not_another(tiny_model, tmp_path):
    model, folder = Checkpoint(tiny_model, None), shutil.copytree(tiny_model, tmp_path / "draft")
    options = EngineOptions(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(folder))
    draft = check_speculation(read_config(model.config, None), options, torch.device("cpu"))
    file = folder / "tokenizer.json"

    def check(words):
        Tokenizer(WordLevel({word: id for id, word in enumerate(words)}, "t0")).save(str(file))
        draft.check_tokenizer(model)

    words = [f"t{id}" for id in range(VOCAB)]
    check([*words[:-2], "<think>", "</think>"])
    with pytest.raises(ConfigurationError, match=r"510 of its 512 tokens, such as 't511'.*--speculative"):
        check(words[:2] + words[:1:-1])
    file.write_text("{}")
    with pytest.raises(ConfigurationError, match=r"tokenizer of .* not valid.*--speculative"):
        draft.check_tokenizer(model)
    file.unlink()
    draft.check_tokenizer(model)


def test_a_draft_model_with_longrope_rotates_as_the_model_does(tmp_path):
    model, (prompt,) = write_family(tmp_path / "model", "phi3-longrope"), random_prompts(SWITCH + 9)
    always_long = shutil.copytree(model, tmp_path / "long")
    rope = Checkpoint(model, None).config["rope_scaling"]
    edit_config(always_long, rope_scaling=rope | {"short_factor": rope["long_factor"]})
    other_switch = shutil.copytree(model, tmp_path / "other")
    rope |= {"attention_factor": 2**0.5}  # what the model's own switch implies
    edit_config(other_switch, original_max_position_embeddings=SWITCH // 2, rope_scaling=rope)
    for target, draft in [(model, model), (always_long, other_switch)]:
        options = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": str(draft)}
        runner = load_runner(target, max_total_tokens=256, page_size=4, **options)
        scheduler = with_depths(runner.limits, 0, 0, 4)
        generate(runner, [prompt, prompt[:9]], SamplingParams(16, 1.0), scheduler)
        assert scheduler.speculation.accepted_draft_tokens == scheduler.speculation.draft_tokens > 10
        assert_cached_draft_kv_is_the_models(runner, scheduler.dp_ranks[0])
