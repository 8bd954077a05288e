"""From a request to token ids and sampling parameters, against transformers."""

import json

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, processors

from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import Model
from baton_runtime.api.requests import ChatRequest, CompletionRequest, parse
from baton_runtime.api.templates import ChatTemplate
from tests.api.vocabularies import smol_files, smol_folder
from tests.router.scripted import WORDS, word_files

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


def chat(**fields) -> ChatRequest:
    return parse(
        json.dumps({"messages": [{"role": "user", "content": "t5"}], **fields}).encode(), ChatRequest
    )


def completion(**fields) -> CompletionRequest:
    return parse(json.dumps({"prompt": "t5", **fields}).encode(), CompletionRequest)


def word_model(**changes) -> Model:
    return Model(word_files(**changes), WORDS)


@pytest.fixture(scope="module")
def reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(smol_folder())


@pytest.mark.parametrize("template", [None, DEMANDING_TEMPLATE])
def test_chats_give_the_same_ids_as_in_transformers(reference, template):
    files = smol_files()
    model = Model(replace(files, chat_template=template or files.chat_template), len(reference))
    for messages in (CONVERSATION, CONVERSATION[1:2]):
        expected = reference.apply_chat_template(
            messages,
            chat_template=template,
            add_generation_prompt=True,
            enable_thinking=False,
            return_dict=True,
        )
        request = chat(messages=messages, chat_template_kwargs={"enable_thinking": False})
        assert model.prompt(request, 8192) == expected["input_ids"]


def test_texts_give_the_same_ids_as_in_transformers(reference):
    model = Model(smol_files(), len(reference))
    for text in ("Hello,  world\n", "<|im_start|>é🙂", ("=" * 64 + "\n") * 40):
        assert model.prompt(completion(prompt=text), 200) == reference.encode(text)


def test_the_start_token_is_added_to_a_text_and_left_to_the_template_in_a_chat():
    tokenizer = Tokenizer.from_str(word_files().tokenizer)
    tokenizer.post_processor = processors.TemplateProcessing("t1 $A", special_tokens=[("t1", 1)])
    tokenizer.enable_truncation(2)
    model = word_model(
        tokenizer=tokenizer.to_str(),
        tokenizer_config=json.dumps({"bos_token": {"content": "t1"}}),
        chat_template="{{ bos_token }} {{ messages[0].content }}",
    )
    assert model.prompt(completion(prompt="t5 t6"), 64) == [1, 5, 6]
    assert model.prompt(chat(), 64) == [1, 5]


@pytest.mark.parametrize(
    ("prompt", "complaint"),
    [
        ("", "no tokens"),
        ([], "no tokens"),
        ([1, WORDS], f"id {WORDS}"),
        ([-1], "id -1"),
        ([2**70], f"id {2**70}"),
        (["t1", "t2"], "batch"),
        ([1] * 64, "has 64 tokens"),
        pytest.param("t1 " * 4_000_000, "more than 64 tokens", id="huge"),
    ],
)
def test_a_bad_prompt_is_refused_with_the_value(prompt, complaint):
    with pytest.raises(ApiError, match=complaint) as refusal:
        word_model().prompt(completion(prompt=prompt), 64)
    assert (refusal.value.status, refusal.value.param) == (400, "prompt")


@pytest.mark.parametrize(
    ("template", "complaint"),
    [
        (None, "no chat template"),
        ("{% if %}", "does not compile"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_fails_refuses_chats_only(template, complaint):
    model = word_model(chat_template=template)
    with pytest.raises(ApiError, match=complaint) as refusal:
        model.prompt(chat(), 64)
    assert refusal.value.status == 400
    assert model.prompt(completion(), 64) == [5]


def test_template_arguments_cannot_replace_the_messages():
    with pytest.raises(ApiError, match="may not set `messages`"):
        ChatTemplate("{{ messages }}", {}).render([], {"messages": []})


def test_the_default_length_fits_every_worker_that_can_hold_the_prompt():
    model = word_model()
    assert model.sampling(completion(), 10, {64}).max_tokens == 16
    assert model.sampling(completion(), 60, {64}).max_tokens == 4
    assert model.sampling(chat(), 10, {64, 128}).max_tokens == 54
    assert model.sampling(chat(), 100, {64, 128}).max_tokens == 28
    assert model.sampling(chat(max_tokens=5, max_completion_tokens=54), 10, {64}).max_tokens == 54
    with pytest.raises(ApiError, match="10 tokens and `max_tokens` is 55"):
        model.sampling(chat(max_tokens=55), 10, {64})


def test_unusable_defaults_in_the_generation_config_are_left_out():
    config = {"do_sample": False, "temperature": 0.7, "top_p": 7, "top_k": None, "max_new_tokens": 9}
    params = word_model(generation_config=json.dumps(config)).sampling(chat(), 1, {64})
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == (0, 1, 0, 9)


def test_huge_integers_are_folded_into_range_or_refused():
    params = word_model().sampling(chat(seed=2**80 + 5, top_k=2**40), 1, {64})
    assert (params.seed, params.top_k) == (5, 0)
    with pytest.raises(ApiError, match="stop_token_ids"):
        word_model().sampling(chat(stop_token_ids=[2**40]), 1, {64})
