"""Which bodies are taken, and what the others are told."""

import json
import random
from hashlib import sha256

import pytest

from baton_runtime.api import bodies
from baton_runtime.api.bodies import parse
from baton_runtime.api.chat.conversation import template_messages
from baton_runtime.api.endpoint import ServedModel
from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.endpoints import ENDPOINTS
from baton_runtime.api.openai.requests import ChatRequest, CompletionRequest
from baton_runtime.protocol.frames import decode, encode
from baton_runtime.protocol.messages import GenerateRequest
from tests.support.api.plans import CHAT, COMPLETIONS, word_model

HELLO = {"messages": [{"role": "user", "content": "t5"}], "prompt": "t5", "input": "t5", "tokens": [5]}
SERVED = ServedModel("model", word_model(), {64})
TOOL = {"type": "function", "function": {"name": "f"}}


def body(**fields) -> bytes:
    return json.dumps({**HELLO, **fields}).encode()


def planned(data: bytes, path: str):
    return ENDPOINTS[path].plan(parse(data, ENDPOINTS[path].body), SERVED)


def refusal(data: bytes, path=CHAT) -> ApiError:
    with pytest.raises(ApiError) as raised:
        planned(data, path)
    assert raised.value.status == 400 and json.loads(raised.value.body())
    return raised.value


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": "high"}, "top_p"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"min_tokens": 6, "max_tokens": 5}, "min_tokens"),
        ({"min_tokens": 1, "regex": "a"}, "min_tokens"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"1000": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"word": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"stop": "x" * 1025}, "stop"),
        ({"stop_token_ids": [2**40]}, "stop_token_ids"),
        ({"stream_options": {"include_usage": 3}}, "stream_options.include_usage"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        ({"regex": "("}, "regex"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "regex"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}},
            "response_format.json_schema.schema",
        ),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice"),
        (
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}},
            "tool_choice",
        ),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "assistant", "function_call": {}}]}, "messages[0].function_call"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_bad_value_is_refused_by_its_path(fields, param):
    error = refusal(body(**fields))
    assert error.param == param and param in error.message


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": float("nan")},
        {"logit_bias": {"1": float("-inf")}},
        {"stop": ["x", "\udc00"]},
        {"messages": [{"role": "user", "content": "a\ud800 lone surrogate"}]},
    ],
)
def test_nan_and_lone_surrogates_are_invalid_json_at_their_byte(fields):
    error = refusal(body(**fields))
    assert error.code == "invalid_json" and "(byte " in error.message


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b"{}",
        body(chat_template_kwargs={"\ud800": 1}),
        body().replace(b"t5", b"\xff"),
        body(seed=1).replace(b"1}", b"9" * 5000 + b"}"),
        body(chat_template_kwargs={"a": 1}).replace(b"1}", b"[" * 100_000 + b"]" * 100_000 + b"}"),
    ],
    ids=["empty", "list", "bare", "surrogate", "not-utf-8", "long-number", "deep"],
)
def test_a_malformed_body_is_refused(data):
    assert json.loads(refusal(data).body())["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/v1/responses", "/v1/embeddings"])
def test_a_cache_salt_reaches_the_workers_as_its_digest(path):
    def salt(**fields):
        own = {"prompt": None} if path == "/v1/responses" else {"prompt": ["t5", "t6"], "n": 2}
        (digest,) = {choice.params.cache_salt for choice in planned(body(**own, **fields), path).choices}
        return digest

    assert salt() == salt(cache_salt="") == b""
    assert salt(cache_salt="ab") == salt(extra_key="ab") == sha256(b"ab").digest()
    pairs = [("ab", None), ("a", None), ("a", "b"), ("b", "a"), ("a", "bc"), ("ab", "c")]
    assert len({salt(cache_salt=one, extra_key=other) for one, other in pairs}) == len(pairs)


def test_the_developer_role_and_text_parts_become_what_templates_know():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    request = parse(body(messages=[{"role": "developer", "content": parts}]), ChatRequest)
    assert template_messages(request.messages) == [{"role": "system", "content": "one\ntwo"}]


def test_any_body_is_refused_or_becomes_a_message_that_a_worker_can_decode():
    """A message that it could not decode would close the link, and with it every other request."""
    rng, taken = random.Random(0), 0
    atoms = [None, True, 0, 1, -1, 2**31, 2**64, -(2**70), 0.5, 1e308, 1e-320, "", "t7", "\0", "\udfff"]
    values = [*atoms, *([atom] for atom in atoms), [[1]], {}, {"a": 1}, {"7": 0.5}, {"2147483648": 1}]
    for _ in range(5000):
        kind = ENDPOINTS[path := rng.choice([CHAT, COMPLETIONS, "/v1/embeddings"])].body
        fields = {name: rng.choice(values) for name in rng.sample(kind.__struct_fields__, rng.randint(1, 2))}
        try:
            choice = planned(body(**fields), path).choices[-1]
            message = GenerateRequest(1, choice.prompt, choice.params)
        except ApiError as error:
            assert error.status == 400 and json.loads(error.body())
        else:
            assert decode(encode("router", message))[1] == message
            taken += 1
    assert taken > 100


@pytest.mark.parametrize(
    ("item", "count", "named"),
    [
        ("[]", 60_000, "arrays"),
        ('""', 110_000, "strings"),
        ("1", 1_300_000, "values"),
        ("9" * 501, 1, "digits"),
    ],
)
def test_a_body_with_too_many_values_is_refused_before_it_is_built(item, count, named):
    with pytest.raises(ApiError, match=named) as refusal:
        parse(f'{{"prompt": [{",".join([item] * count)}]}}'.encode(), CompletionRequest)
    assert refusal.value.status == 400


def test_brackets_and_quotes_inside_a_text_are_no_values():
    text = '"[{,\\' * 400_000 + "," * 1_000_000
    assert parse(json.dumps({"prompt": text, "user": text}).encode(), CompletionRequest).prompt == text


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64])
def test_a_body_is_measured_alike_wherever_its_slices_end(monkeypatch, size):
    monkeypatch.setattr(bodies, "SLICE_BYTES", size)
    text = '\\"' + "[" * 200 + '\\\\"' + "1" * 600 + "\\"
    assert parse(json.dumps({"prompt": text, "seed": 10**499}).encode(), CompletionRequest).prompt == text
    with pytest.raises(ApiError, match="500 digits"):
        parse(json.dumps({"prompt": text, "seed": 10**500}).encode(), CompletionRequest)


def test_nesting_is_taken_up_to_its_limit():
    def nested(depth):
        return body(unheard_of=0).replace(b"0}", b"[" * (depth - 1) + b"]" * (depth - 1) + b"}")

    assert planned(nested(100), CHAT).choices
    assert "100 levels" in refusal(nested(101)).message


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": ["t1"] * 17, "n": 128}, "prompt"),
        ({"prompt": [[1] * 60] * 2000, "echo": True, "logprobs": 20, "max_tokens": 0}, "echo"),
    ],
)
def test_a_small_body_cannot_ask_for_a_huge_answer(fields, param):
    error = refusal(body(**fields), COMPLETIONS)
    assert (error.code, error.param) == ("too_many_values", param)
