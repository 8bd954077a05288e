"""`/v1/responses`, from tokens that a test chooses, against the `openai` package's own types."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.openai.responses.custom_tools import CustomInputReader
from baton_runtime.protocol.messages import RequestOutput
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.api.chat_formats import CALLS, SAMPLES, TIERED_FAMILIES, TOOLS, family
from tests.support.api.patches import PATCH_GRAMMAR
from tests.support.api.plans import USAGE, chat, plan, whole
from tests.support.fakes.scripted_model import call
from tests.support.fakes.worker import score_of

TOKENIZER = family("hermes").tokenizer
TEMPLATE = "{{ tools | tojson }}{{ messages | tojson }}{{ enable_thinking }}"
FUNCTIONS = [{"type": "function", **tool.described()["function"]} for tool in TOOLS]
FULL = f"<think>Hm.</think>\n\nWait.\n{SAMPLES['hermes']}"
EVENT = TypeAdapter(ResponseStreamEvent)


@cache
def model():
    files = TokenizerFiles(TOKENIZER.to_str(), "{}", "{}", TEMPLATE, (0,), "", "hermes", "qwen3")
    return ModelFrontend(files, TOKENIZER.get_vocab_size())


def planned(**fields):
    return plan("/v1/responses", model(), (4096,), **{"input": "Hello", **fields})


def answered(text, finish="stop", /, **fields):
    body = whole(planned(**fields), TOKENIZER.encode(text).ids, finish)
    return Response.model_validate(body, strict=True)


def streamed(text, finish="stop", error=None, **fields):
    (choice,), reply = planned(stream=True, **fields)
    body = reply.opening()
    for token in TOKENIZER.encode(text).ids:
        body += reply.update(choice.read(RequestOutput(0, [token], logprobs=[score_of(token, 0)])))
    if error:
        body += reply.failure(error)
    else:
        body += reply.update(choice.read(RequestOutput(0, [], finish))) + reply.closing(USAGE)
    events = []
    for block in body.decode().removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: "), strict=True))
        assert (name, events[-1].sequence_number) == (f"event: {events[-1].type}", len(events) - 1)
    return events


def summary(response):
    return [
        (item.name, json.loads(item.arguments))
        if item.type == "function_call"
        else (item.type, item.content[0].text)
        for item in response.output
    ]


def test_reasoning_text_and_calls_are_items():
    response = answered(FULL, tools=FUNCTIONS, instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert summary(response) == [("reasoning", "Hm."), ("message", "Wait."), *CALLS]
    assert len({item.call_id for item in response.output[2:]}) == 2
    assert {response.status, *(item.status for item in response.output)} == {"completed"}
    assert (response.instructions, response.metadata, response.temperature) == ("Be brief.", {"a": "b"}, 0.5)
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.input_tokens_details.cached_tokens) == (3, 2, 1)


def test_a_stream_opens_fills_and_closes_each_item_in_turn():
    events = streamed(FULL, tools=FUNCTIONS)
    types = [event.type.removeprefix("response.") for event in events]

    def item(stem, part):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before] == [
        "created",
        "in_progress",
        *item("reasoning_text", part=True),
        *item("output_text", part=True),
        *item("function_call_arguments", part=False) * 2,
        "completed",
    ]
    response = events[-1].response
    assert summary(response) == summary(answered(FULL, tools=FUNCTIONS))
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for index, done in enumerate(response.output):
        own = [event for event in events if getattr(event, "item_id", None) == done.id]
        assert {event.output_index for event in own} == {index}
        text = "".join(event.delta for event in own if event.type.endswith(".delta"))
        assert text == (done.arguments if done.type == "function_call" else done.content[0].text)


@pytest.mark.parametrize("text", ["", "<think>Hm", "Wai", FULL[: FULL.index("rich")]])
def test_an_answer_at_its_limit_is_incomplete(text):
    last = streamed(text, "length", tools=FUNCTIONS)[-1]
    assert last.type == "response.incomplete"
    for response in (last.response, answered(text, "length", tools=FUNCTIONS)):
        assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert [item.status for item in response.output][::-1] == [
            "incomplete",
            *["completed"] * (len(response.output) - 1),
        ]


def test_a_stream_that_fails_says_so_and_keeps_its_text():
    *_, error, failed = streamed("Wai", error=ApiError(503, "worker_lost", "the worker died"))
    assert (error.type, error.code, error.message) == ("error", "worker_lost", "the worker died")
    assert (failed.type, failed.response.status, failed.response.output_text) == (
        "response.failed",
        "failed",
        "Wai",
    )


def test_logprobs_come_with_the_text_when_they_are_included():
    text, include = "<think>Hm.</think>Wait.", ["message.output_text.logprobs"]
    for response in (answered(text, include=include), streamed(text, include=include)[-1].response):
        assert "".join(entry.token for entry in response.output[1].content[0].logprobs) == "Wait."
    assert answered(text).output[1].content[0].logprobs == []


def test_its_output_and_the_results_go_back_in_as_the_same_chat():
    output = [item.to_dict() for item in answered(FULL, tools=FUNCTIONS).output]
    ids = [item["call_id"] for item in output[2:]]
    items = [
        {"role": "developer", "content": "In French."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hello"}]},
        *output,
        {"type": "function_call_output", "call_id": ids[0], "output": "Sunny"},
        {
            "type": "function_call_output",
            "call_id": ids[1],
            "output": [{"type": "input_text", "text": "Noon"}],
        },
    ]
    calls = [
        {"id": id, "function": {"name": name, "arguments": json.dumps(given)}}
        for id, (name, given) in zip(ids, CALLS, strict=True)
    ]
    messages = [
        {"role": "system", "content": "Be brief.\n\nIn French."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": ids[0], "content": "Sunny"},
        {"role": "tool", "tool_call_id": ids[1], "content": "Noon"},
    ]
    (own,) = planned(input=items, instructions="Be brief.", tools=FUNCTIONS).choices
    (same,) = chat(model(), (4096,), messages=messages, tools=[tool.described() for tool in TOOLS]).choices
    assert TOKENIZER.decode(own.prompt) == TOKENIZER.decode(same.prompt)


SCHEMA = {"name": "n", "schema": {"type": "integer"}, "strict": True}
CLOCK, CHAT_CLOCK = (
    {"type": "function", "name": "get_time"},
    {"type": "function", "function": {"name": "get_time"}},
)


@pytest.mark.parametrize(
    ("own", "same"),
    [
        ({"max_output_tokens": 7, "top_p": 0.5}, {"max_tokens": 7, "top_p": 0.5}),
        ({"reasoning": {"effort": "none"}}, {"reasoning_effort": "none"}),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        (
            {"text": {"format": {"type": "json_schema", **SCHEMA}}},
            {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
        ),
        ({"tool_choice": CLOCK}, {"tool_choice": CHAT_CLOCK}),
        ({"parallel_tool_calls": False}, {"parallel_tool_calls": False}),
        (
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [CLOCK]}},
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [CHAT_CLOCK]},
                }
            },
        ),
    ],
)
def test_a_parameter_means_what_its_twin_in_a_chat_means(own, same):
    def asked(planned):
        return planned.choices[0].prompt, planned.choices[0].params

    hello, tools = [{"role": "user", "content": "Hello"}], [tool.described() for tool in TOOLS]
    twin = chat(model(), (4096,), messages=hello, tools=tools, seed=1, **same)
    assert (
        asked(planned(tools=FUNCTIONS, seed=1, **own))
        == asked(twin)
        != asked(planned(tools=FUNCTIONS, seed=1))
    )
    assert answered("", tools=FUNCTIONS, **own).status == "completed"


EDIT = {"type": "custom", "name": "edit", "description": "Edits a file."}
FILES = {"type": "namespace", "name": "files", "description": "On the disk.", "tools": [CLOCK, EDIT]}
PATCH = '*** Begin Patch\n*** Add File: a "b".txt\n+é \\n 😀\n*** End Patch'


def with_grammar(syntax, definition):
    return {**EDIT, "format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def test_a_call_names_its_namespace_and_a_custom_one_has_plain_text():
    text = call("files__get_time") + "\n" + call("files__edit", input=PATCH) + "\n" + call("edit", input="x")
    events = streamed(text, tools=[FILES, EDIT])
    for response in (events[-1].response, answered(text, tools=[FILES, EDIT])):
        assert [(item.type, item.namespace, item.name) for item in response.output] == [
            ("function_call", "files", "get_time"),
            ("custom_tool_call", "files", "edit"),
            ("custom_tool_call", None, "edit"),
        ]
        assert [item.input for item in response.output[1:]] == [PATCH, "x"]
        assert [tool.type for tool in response.tools] == ["namespace", "custom"]
    *deltas, done = [e for e in events if e.type.startswith("response.custom") and e.output_index == 1]
    assert len(deltas) > 1 and "".join(event.delta for event in deltas) == done.input == PATCH


def test_those_calls_go_back_in_as_the_model_wrote_them():
    (item,) = answered(call("files__edit", input=PATCH), tools=[FILES]).output
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Done"}
    (choice,) = planned(
        input=[{"role": "user", "content": "Go"}, item.to_dict(), result], tools=[FILES]
    ).choices
    prompt = TOKENIZER.decode(choice.prompt)
    tools, end = json.JSONDecoder().raw_decode(prompt)
    _, turn, outcome = json.JSONDecoder().raw_decode(prompt, end)[0]
    assert [tool["function"]["name"] for tool in tools] == ["files__get_time", "files__edit"]
    assert "On the disk." in tools[0]["function"]["description"]
    assert turn["tool_calls"][0]["function"] == {"name": "files__edit", "arguments": {"input": PATCH}}
    assert (outcome["role"], outcome["content"]) == ("tool", "Done")


def test_a_hosted_tool_that_is_not_forced_is_left_out():
    hosted = [{"type": "web_search"}, {"type": "file_search", "vector_store_ids": ["v"]}]
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [hosted[0], CLOCK]}
    for choice, same in (("auto", "auto"), ("required", "required"), (allowed, "required")):
        (own,) = planned(tools=[*hosted, CLOCK], tool_choice=choice, seed=1).choices
        (twin,) = planned(tools=[CLOCK], tool_choice=same, seed=1).choices
        assert (own.prompt, own.params) == (twin.prompt, twin.params)
    assert answered("Hi", tools=hosted).tools == []


@pytest.mark.parametrize("name", TIERED_FAMILIES)
def test_a_custom_tools_grammar_constrains_its_input_in_every_format(name):
    own = family(name)
    files = TokenizerFiles(own.tokenizer.to_str(), "{}", "{}", TEMPLATE, (0,), "", name, "qwen3")
    frontend = ModelFrontend(files, own.tokenizer.get_vocab_size())
    for tool, good, bad in (
        (with_grammar("lark", PATCH_GRAMMAR), PATCH, PATCH.replace("+é", "é")),
        (with_grammar("regex", r"\d+|none"), "42", "42none"),
        (with_grammar("regex", r'^"[^/]+"$'), '"a"', "a"),
    ):
        forced = {"tools": [{**FILES, "tools": [tool]}], "tool_choice": {"type": "custom", "name": "edit"}}
        made = plan("/v1/responses", frontend, (8192,), input="Hello", **forced)
        right, wrong = (own.call_format.write([("files__edit", {"input": text})]) for text in (good, bad))
        grammar = made.choices[0].params.grammar
        assert own.accepts(grammar, right) and not own.accepts(grammar, wrong)
        assert whole(made, own.tokenizer.encode(right).ids, "stop")["output"][-1]["input"] == good


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text('a"\\/u\n\x00é😀'), st.booleans(), st.integers(1, 9))
def test_a_custom_input_is_the_same_however_it_is_split(text, ascii_only, size):
    written, reader = json.dumps({"input": text}, ensure_ascii=ascii_only), CustomInputReader()
    pieces = [reader.feed(written[start : start + size]) for start in range(0, len(written), size)]
    assert "".join(pieces) + reader.finish() == text


@pytest.mark.parametrize(
    ("written", "text"),
    [
        ('{"patch": "a"}', "a"),
        ('{"n": 1, "input": "a"}', "a"),
        ("[1]", "[1]"),
        (r'{"input": "\d \ud83d!"}', r"\d \ud83d!"),
        ('{"input": "cut', "cut"),
    ],
)
def test_a_custom_input_that_the_model_wrote_badly_is_kept(written, text):
    reader = CustomInputReader()
    assert "".join(map(reader.feed, written)) + reader.finish() == text


BAD = {"type": "object", "properties": {"a": {"type": "text"}}}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"conversation": "conv_1"}, "conversation"),
        ({"input": None}, "input"),
        ({"stop": "."}, "stop"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "functoin"}]}, "tools[0].type"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}}, "tool_choice.type"),
        ({"tools": [{"type": "web_search"}, {"type": "custom", "name": "a b"}]}, "tools[1].name"),
        ({"tools": [{**FILES, "tools": [CLOCK, {"type": "web_search"}]}]}, "tools[0].tools[1].type"),
        ({"tools": [{**FILES, "tools": [CLOCK, CLOCK]}]}, "tools[0].tools[1].name"),
        ({"tools": [FILES, {**FILES, "name": "more"}], "tool_choice": CLOCK}, "tool_choice.name"),
        ({"tools": [with_grammar("lark", "start: other")]}, "tools[0].format.definition"),
        ({"tools": [with_grammar("regex", "(")]}, "tools[0].format.definition"),
        ({"input": [{"type": "custom_tool_call", "name": "edit", "call_id": "c"}]}, "input[0].input"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
        ({"tools": [{"type": "function", "name": "a b"}]}, "tools[0].name"),
        ({"tools": [{**CLOCK, "strict": True, "parameters": BAD}]}, "tools[0].parameters"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice.type"),
        ({"tool_choice": CLOCK}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "schema": BAD}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"input": []}, "input"),
        ({"input": "x" * 5000}, "input"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input[0].type"),
        ({"input": [{"content": "Hello"}]}, "input[0].role"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type"),
        ({"input": [{"type": "function_call_output", "call_id": "c"}]}, "input[0].output"),
        ({"input": [{"type": "reasoning", "summary": []}]}, "input"),
    ],
)
def test_a_refusal_names_this_routes_own_parameter(fields, param):
    with pytest.raises(ApiError) as caught:
        planned(**fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert "`messages" not in caught.value.message
