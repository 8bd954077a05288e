"""Which bodies are taken, and what the others are told."""

import json
import random

import pytest

from baton_runtime import links
from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import Model
from baton_runtime.api.requests import ChatRequest, CompletionRequest, parse
from baton_runtime.protocol import Generate
from tests.router.scripted import WORDS, word_files

HELLO = {"messages": [{"role": "user", "content": "t5"}], "prompt": "t5"}


def body(**fields) -> bytes:
    return json.dumps({**HELLO, **fields}).encode()


def refusal(data: bytes, kind=ChatRequest) -> ApiError:
    with pytest.raises(ApiError) as raised:
        parse(data, kind).conversation()
    assert raised.value.status == 400
    return raised.value


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
def test_null_neutral_and_unknown_fields_change_nothing(kind):
    nulls = {name: None for name in (*kind.unsupported, *kind.__struct_fields__) if name not in HELLO}
    neutral = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "response_format": {"type": "text"}}
    for fields in (nulls, neutral, {"tools": [], "user": "kim", "unheard_of": {"a": [1]}}):
        assert parse(body(**fields), kind) == parse(body(), kind)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (ChatRequest, "n", 2),
        (ChatRequest, "tools", [{"type": "function"}]),
        (ChatRequest, "tool_choice", "required"),
        (ChatRequest, "logprobs", True),
        (ChatRequest, "frequency_penalty", 0.5),
        (ChatRequest, "response_format", {"type": "json_object"}),
        (CompletionRequest, "logprobs", 0),
        (CompletionRequest, "echo", True),
    ],
)
def test_an_unsupported_field_is_refused_by_name(kind, name, value):
    error = refusal(body(**{name: value}), kind)
    assert (error.code, error.param) == ("unsupported_parameter", name)
    assert name in error.message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_bad_value_is_refused_by_its_path(fields, param):
    assert refusal(body(**fields)).param == param


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"{}",
        body(temperature=float("nan")),
        body(messages=[{"role": "user", "content": "\ud800"}]),
        body().replace(b"t5", b"\xff"),
        body(seed=1).replace(b"1}", b"9" * 5000 + b"}"),
        body(chat_template_kwargs={"a": 1}).replace(b"1}", b"[" * 100_000 + b"]" * 100_000 + b"}"),
    ],
    ids=["empty", "list", "bare", "nan", "surrogate", "not-utf-8", "long-number", "deep"],
)
def test_a_malformed_body_is_refused(data):
    assert json.loads(refusal(data).body())["error"]["type"] == "invalid_request_error"


def test_the_developer_role_and_text_parts_become_what_templates_know():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    request = parse(body(messages=[{"role": "developer", "content": parts}]), ChatRequest)
    assert request.conversation() == [{"role": "system", "content": "one\ntwo"}]


def test_any_body_is_refused_or_becomes_a_message_that_a_worker_can_decode():
    """A message that it could not decode would close the link, and with it every other request."""
    model, rng, taken = Model(word_files(), WORDS), random.Random(0), 0
    atoms = [None, True, 0, 1, -1, 2**31, 2**64, -(2**70), 0.5, 1e308, 1e-320, "", "t7", "\0", "\udfff"]
    values = [*atoms, *([atom] for atom in atoms), [[1]], {}, {"a": 1}]
    for _ in range(5000):
        kind = rng.choice([ChatRequest, CompletionRequest])
        fields = {name: rng.choice(values) for name in rng.sample(kind.__struct_fields__, rng.randint(1, 2))}
        try:
            request = parse(body(**fields), kind)
            prompt = model.prompt(request, 64)
            message = Generate(1, prompt, model.sampling(request, len(prompt), {64}))
        except ApiError as error:
            assert error.status == 400 and json.loads(error.body())
        else:
            assert links.decode(links.encode("router", message))[1] == message
            taken += 1
    assert taken > 100


@pytest.mark.parametrize(
    ("item", "count", "named"),
    [("[]", 60_000, "arrays"), ('""', 110_000, "strings"), ("1", 1_300_000, "values")],
)
def test_a_body_with_too_many_values_is_refused_before_it_is_built(item, count, named):
    with pytest.raises(ApiError, match=named) as refusal:
        parse(f'{{"prompt": [{",".join([item] * count)}]}}'.encode(), CompletionRequest)
    assert refusal.value.status == 400


def test_brackets_and_quotes_inside_a_text_are_no_values():
    text = '"[{,\\' * 400_000 + "," * 1_000_000
    assert parse(json.dumps({"prompt": text, "user": text}).encode(), CompletionRequest).prompt == text


@pytest.mark.parametrize("word", ["t9", {"content": "t9"}])
def test_the_tokenizers_own_end_of_sequence_stops_too(word):
    model = Model(word_files(tokenizer_config=json.dumps({"eos_token": word})), WORDS)
    assert model.sampling(CompletionRequest(prompt="t1"), 1, [100]).stop_token_ids == (2, 9)
