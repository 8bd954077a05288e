"""The ways in which transformers and sentence-transformers accept one model's files and tensors."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.pooling import read_pooling
from baton_runtime.layers.weight_shards import weight_shards
from baton_runtime.models.registry import read_config
from baton_runtime.options import ConfigurationError
from tests.support.models import vision
from tests.support.models.checkpoints import assert_logits_match, edit_config, random_prompts, reference
from tests.support.models.moe import write_moe
from tests.support.runners.in_process import load_runner, recorded_logits

PROMPTS = random_prompts(12)
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
NORM = "model.norm.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def take_weights(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()}
    (folder / SINGLE).unlink()
    return weights


def write_json(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content))


def write_index(file, shards):
    write_json(file, {"metadata": {}, "weight_map": shards})


def pickled(folder, weights):
    torch.save(weights, folder / "pytorch_model.bin")


def pickled_in_shards_of_both_formats(folder, weights):
    torch.save({NORM: weights.pop(NORM)}, folder / "a.bin", _use_new_zipfile_serialization=False)
    torch.save(weights, folder / "b.bin")
    write_index(folder / "pytorch_model.bin.index.json", dict.fromkeys(weights, "b.bin") | {NORM: "a.bin"})


def beside_stale_shards(folder, weights):
    save_file(weights, folder / SINGLE)
    save_file({name: -tensor for name, tensor in weights.items()}, folder / "old.safetensors")
    write_index(folder / INDEX, dict.fromkeys(weights, "old.safetensors"))


def named_by_the_config(folder, weights):
    save_file({name: -tensor for name, tensor in weights.items()}, folder / SINGLE)
    save_file(weights, folder / "tuned.safetensors")
    edit_config(folder, transformers_weights="tuned.safetensors")


def tied_with_only_the_head(folder, weights):
    del weights["model.embed_tokens.weight"]
    save_file(weights, folder / SINGLE)
    edit_config(folder, tie_word_embeddings=True)


def with_leftovers(folder, weights):
    names = ["v_head.summary.weight", "model.mm_projector.weight", "model.rotary_emb.original_inv_freq"]
    names += [f"model.layers.0.self_attn.rotary_emb.{kind}" for kind in ("inv_freq", "cos_cached")]
    save_file(weights | {name: torch.ones(3) for name in names}, folder / SINGLE)


def without_architectures(folder, weights):
    save_file({name.removeprefix("model."): t.bfloat16() for name, t in weights.items()}, folder / SINGLE)
    edit_config(folder, drop=["architectures", "dtype"], torch_dtype="bfloat16")


def assert_matches_transformers(folder):
    assert_logits_match(str(folder), PROMPTS, *recorded_logits(folder, PROMPTS, 2, max_total_tokens=64)[1:])


@pytest.mark.parametrize(
    "save",
    [
        pickled,
        pickled_in_shards_of_both_formats,
        beside_stale_shards,
        named_by_the_config,
        tied_with_only_the_head,
        with_leftovers,
        without_architectures,
    ],
)
def test_a_layout_gives_the_logits_of_transformers(folder, save):
    save(folder, take_weights(folder))
    assert_matches_transformers(folder)


@pytest.mark.parametrize("name", ["mixtral", "granite-moe", "qwen3-moe", "deepseek-v2"])
def test_experts_may_be_stacked_as_transformers_holds_them(name, tmp_path):
    model = reference(write_moe(tmp_path / "published", name))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / SINGLE))
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize("family", ["Qwen2VL", "Idefics3"])
def test_a_model_with_images_may_be_saved_without_its_head(family, tmp_path):
    whole = weight_shards(load_runner(vision.write_vision(tmp_path, family)).model)
    transformers.AutoModel.from_pretrained(tmp_path).save_pretrained(tmp_path / "bare")
    shutil.copy(tmp_path / "preprocessor_config.json", tmp_path / "bare")
    model = load_runner(tmp_path / "bare").model
    assert not model.generates
    expected = [shard.target for shard in whole if shard.name != "lm_head.weight"]
    torch.testing.assert_close([shard.target for shard in weight_shards(model)], expected, atol=0, rtol=0)


def test_a_pickle_runs_no_code(folder):
    class Trap:
        def __reduce__(self):
            return Path.touch, (folder / "ran",)

    pickled(folder, take_weights(folder) | {"more": Trap()})
    with pytest.raises(ConfigurationError, match="is not a file of tensors"):
        load_runner(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({}, r"has neither model\.safetensors nor pytorch_model\.bin"),
        ({INDEX: {"weight_map": {"a": "lost.safetensors"}}}, r"has no lost\.safetensors"),
        ({INDEX: {"weight_map": [1]}}, "no valid weight_map"),
        ({"pytorch_model.bin": "text"}, "is not a file of tensors"),
        ({"adapter_config.json": {}}, "also holds an adapter"),
    ],
)
def test_files_that_are_no_model_are_refused_by_name(folder, files, named):
    take_weights(folder)
    for name, content in files.items():
        write_json(folder / name, content)
    with pytest.raises(ConfigurationError, match=named):
        load_runner(folder)


def modules(*more, path="1_Pooling"):
    listed = [("Transformer", ""), ("Pooling", path), ("Normalize", "2"), *((kind, "3") for kind in more)]
    return [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in listed]


LAST = {"modules.json": modules(), "1_Pooling/config.json": {"pooling_mode_lasttoken": True}}
FIRST, WHOLE = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("files", "pooling"),
    [
        ({FIRST: {"do_lower_case": False, "tokenizer_args": {"padding_side": "left"}}}, "lasttoken"),
        ({WHOLE: {"prompts": {"query": "Ask: ", "document": ""}, "default_prompt_name": None}}, "lasttoken"),
        ({"1_Pooling/config.json": {"pooling_mode": ["lasttoken"]}}, "lasttoken"),
        ({"1_Pooling/config.json": {"pooling_mode_lasttoken": False}}, "mean"),
        ({"modules.json": modules(path="Pooling"), "Pooling/config.json": {"pooling_mode": "cls"}}, "cls"),
        ({"modules.json": modules("LayerNorm")}, "lasttoken+layernorm"),
        ({"modules.json": [{"type": "custom_st.Transformer"}]}, "lasttoken+custom_st.Transformer"),
        ({FIRST: {"config_args": {"is_causal": False}}}, "lasttoken+config_args"),
        ({FIRST: {"do_lower_case": True}}, "lasttoken+do_lower_case"),
        ({FIRST: {"modality_config": {"text": {}, "message": {}}}}, "lasttoken+chat_template"),
        ({WHOLE: {"prompts": {"q": "Ask: "}, "default_prompt_name": "q"}}, "lasttoken+default_prompt_name"),
    ],
)
def test_whatever_sentence_transformers_adds_to_the_last_token_is_named(folder, files, pooling):
    for name, content in (LAST | files).items():
        write_json(folder / name, content)
    assert read_pooling(Checkpoint(str(folder), None)) == pooling


def test_a_model_that_could_serve_nothing_with_its_pooling_is_refused(folder):
    write_json(folder / "1_Pooling/config.json", {"pooling_mode": "mean"})
    edit_config(folder, architectures=["Qwen3Model"])
    with pytest.raises(ConfigurationError, match=r"^unsupported model: .*pooling 'mean'"):
        read_pooling(Checkpoint(str(folder), None))


def test_a_sentence_transformer_needs_no_head_whatever_its_architecture(folder):
    save_file({name: t for name, t in take_weights(folder).items() if "head" not in name}, folder / SINGLE)
    write_json(folder / "modules.json", modules())
    assert not load_runner(folder).model.generates


@pytest.mark.parametrize("headless", [False, True])
def test_code_of_its_own_is_refused_only_in_an_embedding_checkpoint(folder, headless):
    edit_config(folder, auto_map={"AutoModel": "modeling_qwen.Qwen3Model"})
    read_config(Checkpoint(str(folder), None).config, None)
    if headless:
        edit_config(folder, architectures=["Qwen3Model"])
    else:
        write_json(folder / "modules.json", modules())
    with pytest.raises(ConfigurationError, match=r"^unsupported model: .*auto_map"):
        read_config(Checkpoint(str(folder), None).config, None)
