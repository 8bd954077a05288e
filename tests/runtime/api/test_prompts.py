"""From a request to token ids and sampling parameters, against transformers."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, processors

from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import ModelFrontend
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import EngineOptions
from tests.support.api.plans import chat, completion, whole, word_model
from tests.support.api.vocabularies import smol_files, smol_folder, smol_model
from tests.support.fakes.worker import WORDS, word_files

CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Où est <la> gare? 🙂\n"},
    {"role": "assistant", "content": "Là."},
    {"role": "user", "content": "日本語で", "name": "kim"},
]
# What real templates rely on: whitespace control, loop controls, special tokens and helper functions.
DEMANDING_TEMPLATE = """{{ bos_token }}
{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
        {{- message | tojson }} {{ message | tojson(indent=2) }}
    {% endif %}
{% endfor %}
{{ state.turns }} {{ strftime_now('%Y') | length }} {{ tools is none }} {{ missing is defined }}
{% if enable_thinking is false %}<think></think>{% endif %}
{% if add_generation_prompt %}assistant:{% endif %}
"""


def ids(planned) -> list[int]:
    return planned.choices[0].prompt


def params(planned):
    return planned.choices[0].params


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol_folder())


@pytest.mark.parametrize("template", [None, DEMANDING_TEMPLATE])
def test_chats_give_the_same_ids_as_in_transformers(reference, template):
    files = smol_files()
    model = ModelFrontend(replace(files, chat_template=template or files.chat_template), len(reference))
    for messages in (CONVERSATION, CONVERSATION[1:2]):
        expected = reference.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=True,
            enable_thinking=False,
            return_dict=True,
        )
        planned = chat(model, [8192], messages=messages, chat_template_kwargs={"enable_thinking": False})
        assert ids(planned) == expected["input_ids"]


def test_texts_give_the_same_ids_as_in_transformers(reference):
    model = ModelFrontend(smol_files(), len(reference))
    for text in ("Hello,  world\n", "<|im_start|>é🙂", ("=" * 64 + "\n") * 40):
        assert ids(completion(model, [200], prompt=text)) == reference.encode(text)


def test_the_start_token_is_added_to_a_text_and_left_to_the_template_in_a_chat():
    tokenizer = Tokenizer.from_str(word_files().tokenizer)
    tokenizer.post_processor = processors.TemplateProcessing("t1 $A", special_tokens=[("t1", 1)])
    tokenizer.enable_truncation(2)
    model = word_model(
        tokenizer=tokenizer.to_str(),
        tokenizer_config=json.dumps({"bos_token": {"content": "t1"}}),
        chat_template="{{ bos_token }} {{ messages[0].content }}",
    )
    assert ids(completion(model, prompt="t5 t6")) == [1, 5, 6]
    assert ids(completion(model, prompt="t5 t6", add_special_tokens=False)) == [5, 6]
    assert ids(chat(model)) == [1, 5]


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "no tokens"),
        ([], "no tokens"),
        ([1, WORDS], f"id {WORDS}"),
        ([-1], "id -1"),
        ([2**70], f"id {2**70}"),
        (["t1", 2], "mixes"),
        (["t1"] * 2049, "batch of 2,049"),
        ([1] * 64, "has 64 tokens"),
        pytest.param("t1 " * 4_000_000, "more than 64 tokens", id="huge"),
    ],
)
def test_a_bad_prompt_is_refused_with_the_value(prompt, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        completion(word_model(), prompt=prompt)
    assert (refusal.value.status, refusal.value.param) == (400, "prompt")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("\n{{ messages[0].absent.text }}", "these messages: it met a missing value at line 2$"),
        (
            "{{ messages + 't1' }}",
            "these messages: it met a value in another form than it expects at line 1$",
        ),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_chats_only(template, complaint):
    model = word_model(chat_template=template)
    with pytest.raises(ApiError, match=complaint) as refusal:
        ids(chat(model))
    assert refusal.value.status == 400
    assert ids(completion(model)) == [5]


def test_template_arguments_cannot_replace_the_messages():
    with pytest.raises(ApiError, match="may not set `messages`"):
        chat(word_model(), chat_template_kwargs={"messages": []})


def test_a_bad_prompt_in_a_batch_is_refused_by_its_index():
    with pytest.raises(ApiError, match="id 5000") as refusal:
        completion(word_model(), prompt=["t1", [1], [5000]])
    assert refusal.value.param == "prompt[2]"


def test_the_default_length_fits_every_worker_that_can_hold_the_prompt():
    model = word_model()

    def saying(count):
        return [{"role": "user", "content": "t5 " * count}]

    assert params(completion(model, prompt=[5] * 10)).max_tokens == 16
    assert params(completion(model, prompt=[5] * 10, min_tokens=30)).max_tokens == 30
    assert params(completion(model, prompt=[5] * 60)).max_tokens == 4
    assert params(chat(model, {64, 128}, messages=saying(10))).max_tokens == 54
    assert params(chat(model, {64, 128}, messages=saying(100))).max_tokens == 28
    assert params(chat(model, messages=saying(10), max_tokens=5, max_completion_tokens=54)).max_tokens == 54
    with pytest.raises(ApiError, match="10 tokens and `max_tokens` is 55"):
        chat(model, messages=saying(10), max_tokens=55)


def test_a_prompt_that_is_only_read_may_fill_the_context():
    assert params(completion(word_model(), prompt=[5] * 64, max_tokens=0)).max_tokens == 0
    with pytest.raises(ApiError, match="has 65 tokens"):
        completion(word_model(), prompt=[5] * 65, max_tokens=0)


def test_unusable_defaults_in_the_generation_config_are_left_out():
    config = {"do_sample": False, "temperature": 0.7, "top_p": 7, "top_k": None, "max_new_tokens": 9}
    got = params(chat(word_model(generation_config=json.dumps(config))))
    assert (got.temperature, got.top_p, got.top_k, got.max_tokens) == (0, 1, 0, 9)


def test_penalties_default_to_the_generation_config_and_a_neutral_value_turns_them_off():
    model = word_model(generation_config=json.dumps({"repetition_penalty": 1.05, "min_p": 0.1}))
    unset, off = params(chat(model, min_p=None)), params(chat(model, repetition_penalty=1, min_p=0))
    assert (unset.repetition_penalty, unset.min_p, off.repetition_penalty, off.min_p) == (1.05, 0.1, 1, 0)


def test_huge_integers_are_folded_into_range():
    got = params(chat(word_model(), seed=2**80 + 5, top_k=10**400))
    assert (got.seed, got.top_k) == (5, 0)


def test_choices_have_distinct_seeds_that_depend_on_the_requests_alone():
    def seeds(**fields):
        return [choice.params.seed for choice in completion(word_model(), **fields).choices]

    assert seeds(seed=7, n=3, prompt=["t1", "t2"]) == seeds(seed=7, n=3) * 2
    assert seeds(seed=7, n=3)[:2] == seeds(seed=7, n=2) and seeds(seed=7) == [7]
    assert len({*seeds(seed=7, n=128), *seeds(seed=8, n=128)}) == 256
    assert len(set(seeds(prompt=["t1", "t1"]))) == 2


@pytest.mark.parametrize("word", ["t9", {"content": "t9"}])
def test_the_tokenizers_own_end_of_sequence_stops_too(word, tmp_path):
    tokenizer = Tokenizer.from_str(word_files().tokenizer)
    tokenizer.add_special_tokens(["t9"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": 2}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": word}))
    model = ModelFrontend(read_tokenizer_files(Checkpoint(str(tmp_path), None), EngineOptions()), WORDS)
    assert params(completion(model)).stop_token_ids == (2, 9)


@pytest.mark.parametrize("route", [chat, completion])
@pytest.mark.parametrize("form", [{"regex": "t[0-9]"}, {"response_format": {"type": "json_object"}}])
def test_a_formatted_answer_ends_at_the_end_token_even_if_that_is_to_be_ignored(route, form):
    got = params(route(word_model(), ignore_eos=True, **form))
    assert got.grammar and got.stop_token_ids == (2,)


@pytest.mark.parametrize(
    ("template", "effort", "expected"),
    [
        ("{{ 't1' if enable_thinking else 't3' }}{# <think> #}", "high", [1]),
        ("{{ 't3' if enable_thinking is false else 't1' }}{# <think> #}", "none", [3]),
        ("{{ 't1' if reasoning_effort == 'low' else 't3' }}", "low", [1]),
        ("t1{# <think> #}", "low", [1]),
        ("t1{# <think> #}", "none", "always thinks"),
        ("t1", "none", [1]),
        ("t1", "low", "does not think"),
    ],
)
def test_reasoning_effort_reaches_the_template_or_is_refused(template, effort, expected):
    model = word_model(chat_template=template)
    if isinstance(expected, list):
        assert ids(chat(model, reasoning_effort=effort)) == expected
    else:
        with pytest.raises(ApiError, match=expected):
            chat(model, reasoning_effort=effort)


@pytest.mark.parametrize("route", [chat, completion])
@pytest.mark.parametrize(
    ("stop", "text", "finish"),
    [
        ("<|im_start|>user", "Hello", "stop"),
        ("o<|im_start|>", "Hell", "stop"),
        ("<|im_start|>system", "Hellouser", "length"),
    ],
)
def test_a_stop_string_may_hold_a_special_token_that_the_text_leaves_out(route, stop, text, finish):
    model = smol_model()
    tokens = ids(completion(model, prompt="Hello<|im_start|>user"))
    (choice,) = whole(route(model, stop=stop), tokens)["choices"]
    assert (choice.get("text") or choice["message"]["content"], choice["finish_reason"]) == (text, finish)


@pytest.mark.parametrize("route", [chat, completion])
def test_a_special_token_as_a_stop_string_stops_the_worker(route):
    assert params(route(smol_model(), stop=["<|im_start|>", "Hello"])).stop_token_ids == (1, 2)
