"""A key of generation_config.json that changes transformers' answer is honoured or refused."""

import json
import shutil

import pytest

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.generation_config import check_generation_config
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import ConfigurationError, EngineOptions
from tests.support.api.plans import chat, completion, whole, word_model
from tests.support.fakes.worker import EOS, WORDS


def model_with(**config):
    check_generation_config(config)
    return word_model(generation_config=json.dumps(config))


@pytest.mark.parametrize("ask", [chat, completion])
def test_suppressed_tokens_and_bad_words_are_biased_away(ask):
    model = model_with(suppress_tokens=[7, 8, WORDS], bad_words_ids=[[9], [EOS]])
    (choice,) = ask(model, logit_bias={8: 1}).choices
    assert dict(choice.params.logit_bias) == {7: -100, 8: 1, 9: -100}


@pytest.mark.parametrize("ask", [chat, completion])
def test_stop_strings_are_the_default_of_stop(ask):
    def finish(**fields):
        return whole(ask(model_with(stop_strings=["t8"]), **fields), [7, 8, 9])["choices"][0]["finish_reason"]

    assert (finish(), finish(stop=[])) == ("stop", "length")


@pytest.mark.parametrize(
    ("fields", "least"), [({}, 5), ({"max_tokens": 3}, 3), ({"min_tokens": 0}, 0), ({"regex": "t7"}, 0)]
)
def test_min_new_tokens_is_the_default_of_min_tokens_as_far_as_it_fits(fields, least):
    assert chat(model_with(min_new_tokens=5), **fields).choices[0].params.min_tokens == least


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("forced_eos_token_id", 0),
        ("bad_words_ids", [[1, 2]]),
        ("suppress_tokens", "all"),
        ("typical_p", 0.5),
    ],
)
def test_any_other_key_that_changes_the_answer_is_refused(tmp_path, key, value):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "generation_config.json").write_text(json.dumps({key: value}))
    with pytest.raises(ConfigurationError, match=f"sets `{key}` to"):
        read_tokenizer_files(Checkpoint(str(tmp_path), None), EngineOptions())


def test_the_defaults_that_transformers_writes_out_are_taken():
    from transformers import GenerationConfig

    defaults = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert model_with(**defaults).biases == {}
    assert model_with(do_sample=False, typical_p=0.5).defaults == {"temperature": 0}


@pytest.mark.parametrize("ids", ["2", [2, "</s>"], [[2]]])
def test_an_end_token_that_is_no_number_is_refused(tiny_model, tmp_path, ids):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    with pytest.raises(ConfigurationError, match=r"has eos_token_id .*; give whole numbers"):
        read_tokenizer_files(Checkpoint(str(folder), None), EngineOptions())
