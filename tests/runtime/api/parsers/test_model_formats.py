"""Detection, and what a template is given. Each template here has one trait of a maker's."""

# ruff: noqa: RUF001
import json

import pytest

from baton_runtime.api.errors import ApiError
from baton_runtime.api.parsers import ModelFormats, OutputConstraints
from baton_runtime.api.parsers.known_formats import REASONING_FORMATS, TOOL_CALL_FORMATS
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.api.chat_formats import (
    CALLS,
    CLOCK,
    PLAIN,
    QUESTION,
    SAMPLES,
    TOOLS,
    family,
    renderer,
    tokenizer_with,
)


def formats_of(template, markers=(), **options):
    files = TokenizerFiles("", "{}", "{}", template, (0,), **options)
    return ModelFormats(files, tokenizer_with(markers, "special"), renderer(template))


def round_trip(arguments=None):
    calls = [
        {"id": name, "function": {"name": name, "arguments": arguments or json.dumps(given)}}
        for name, given in CALLS
    ]
    results = [{"role": "tool", "tool_call_id": name, "content": f"from {name}"} for name, _ in CALLS]
    return [*QUESTION, {"role": "assistant", "content": "Wait.", "tool_calls": calls}, *results]


def prompt(template, messages, tools=(), **options):
    return (
        formats_of(template, **options)
        .render_chat(messages, renderer(template), OutputConstraints(tools))
        .prompt
    )


def template_with(calls):
    return "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls + "{% endfor %}"


def each_call(arguments):
    return template_with(
        "{% for c in m.tool_calls %}({{ c.function.name }} {{ " + arguments + " }}){% endfor %}"
    )


@pytest.mark.parametrize(
    ("mentions", "markers", "tools", "reasoning"),
    [
        ("<tool_call> </tool_call>", (), "hermes", "none"),
        ("<tool_call> <think> </think>", (), "hermes", "qwen3"),
        ("<tool_call> <arg_key> </think>", (), "glm45", "qwen3"),
        ("<｜tool▁sep｜> ```json", (), "deepseekv3", "none"),
        ("<｜tool▁sep｜> </think>", (), "deepseekv31", "qwen3"),
        ("<|start_of_role|> <|tool_call|>", (), "granite", "none"),
        ("<|start_of_role|> <tool_call>", ("<|start_of_role|>", "<|tool_call|>"), "hermes", "none"),
        ('ipython "parameters"', ("<|python_tag|>",), "llama3", "none"),
        ("<tool_call> <function=", (), None, "none"),
        ("<tool_call> <invoke name=", (), None, "none"),
        ("[INST]", ("[TOOL_CALLS]",), "mistral", "none"),
        ("", ("[TOOL_CALLS]",), None, "none"),
        ("[func_name1(params_name1=", (), "pythonic", "none"),
        ("<|tool_calls_section_begin|> <think>", (), "kimi_k2", "kimi_k2"),
        ("", ("<|python_tag|>",), None, "none"),
    ],
)
def test_formats_are_read_off_the_template_and_vocabulary(mentions, markers, tools, reasoning):
    formats = formats_of(PLAIN + mentions, markers)
    assert (formats.tool_format, formats.reasoning_format) == (tools, reasoning)


def test_the_engine_options_name_exactly_the_known_formats():
    options = EngineOptions.model_json_schema(by_alias=False)["properties"]
    assert set(options["tool_call_parser"]["enum"]) == {"auto", *TOOL_CALL_FORMATS}
    assert set(options["reasoning_parser"]["enum"]) == {"auto", "none", *REASONING_FORMATS}


def test_only_the_special_tokens_that_will_be_read_are_kept():
    model = family("granite", "special")

    def kept(**constraints):
        return {model.tokenizer.id_to_token(token) for token in model.render_chat(**constraints).kept_tokens}

    assert kept() == {*model.markers, "<think>", "</think>"}
    assert kept(tools=()) == {"<think>", "</think>"}
    assert kept(tools=(), opening="</think>") == set()


@pytest.mark.parametrize(
    "arguments", ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"]
)
def test_arguments_come_in_the_type_that_the_template_wants(arguments):
    text = prompt(each_call(arguments), round_trip()).replace("\\u00fc", "ü")
    calls = '(get_weather {"city": "Zürich", "days": 2})(get_time {})'
    assert text == f"[user]Hello[assistant]Wait.{calls}[tool]from get_weather[tool]from get_time"


@pytest.mark.parametrize(
    "calls",
    [
        "",
        "{% if m.content is none %}{{ m.tool_calls | tojson }}{% endif %}",
        "{% if 'tool_calls' in m %}{{ m.tool_calls[0] | tojson }}{% endif %}",
        "{% if m.tool_calls | length > 1 %}{{ refuse() }}{% endif %}{{ m.tool_calls }}",
    ],
)
def test_calls_that_a_template_would_lose_are_written_as_the_model_writes_them(calls):
    text = prompt(template_with(calls), round_trip(), tool_call_parser="granite")
    assert text == f"[user]Hello[assistant]Wait.{SAMPLES['granite']}[tool]from get_weather[tool]from get_time"


# Like Mistral's, it shows no content beside calls, wants short ids, and counts only other turns as turns.
NARROW = (
    "{% set turn = namespace(user=true) %}{% for m in messages %}"
    "{% if m.tool_calls %}[calls]{{ m.tool_calls | map(attribute='function') | list | tojson }}"
    "{% elif m.role == 'tool' %}{{ refuse() if m.tool_call_id | length > 11 }}[tool]{{ m.content }}"
    "{% else %}{{ refuse() if (m.role == 'user') != turn.user }}{% set turn.user = not turn.user %}"
    "[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
)
GOING_ON = [{"role": "assistant", "content": "Sunny."}, *QUESTION]


def test_a_template_that_loses_only_some_calls_gets_the_others_as_they_are():
    question, said, *results = round_trip()
    calls = [{"function": {"name": name, "arguments": given}} for name, given in CALLS]
    expected = renderer(NARROW)([question, {"tool_calls": calls}, *results, *GOING_ON], None)
    assert prompt(NARROW, [question, {**said, "content": ""}, *results, *GOING_ON]) == expected


@pytest.mark.parametrize(("content", "prefix"), [("Wait.", ""), ("", "call_0123456789")])
def test_a_conversation_that_such_a_template_cannot_show_goes_on_as_text(content, prefix):
    question, said, *results = round_trip()
    results = [{**result, "tool_call_id": prefix + result["tool_call_id"]} for result in results]
    text = prompt(NARROW, [question, {**said, "content": content}, *results, *GOING_ON])
    assert all(part in text for part in (content, SAMPLES["hermes"], "from get_time", "Sunny."))


def test_a_template_that_shows_calls_only_beside_null_gets_null():
    template = template_with("{% if m.content is none %}{{ m.tool_calls | tojson }}{% endif %}")
    question, said, *results = round_trip()
    assert '"type": "function"' in prompt(template, [question, {**said, "content": ""}, *results])


def test_a_template_that_takes_arguments_as_text_gets_the_clients_text():
    template = each_call("'' + c.function.arguments")
    assert '(get_weather {"a":1.50})' in prompt(template, round_trip('{"a":1.50}'))
    assert '(get_weather {"a": 1})' in prompt(template, round_trip('{"a":1,'))


def test_results_that_a_template_would_lose_come_from_the_user():
    template = "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    results = [f"<tool_response>\nfrom {name}\n</tool_response>" for name, _ in CALLS]
    assert prompt(template, round_trip()).endswith("[user]" + "\n".join(results))


@pytest.mark.parametrize(
    ("template", "messages", "start"),
    [
        (PLAIN, QUESTION, "[system]You can call"),
        (PLAIN, [{"role": "system", "content": "Be brief."}, *QUESTION], "[system]Be brief.\n\nYou can call"),
        (PLAIN.replace("messages", "messages if m.role != 'system'"), QUESTION, "[user]You can call"),
    ],
)
def test_tools_that_a_template_would_lose_are_described(template, messages, start):
    text = prompt(template, messages, TOOLS)
    assert text.startswith(start)
    assert all(
        part in text for part in ("The weather in a city.", '"days"', "get_time", "<tool_call>", "Hello")
    )


def test_a_template_with_an_unknown_format_of_its_own_refuses_tools():
    template = "{{ tools | tojson }}" + PLAIN
    with pytest.raises(ApiError, match="toolCallParser"):
        prompt(template, QUESTION, TOOLS)
    assert prompt(template, QUESTION, TOOLS, tool_call_parser="hermes").endswith(
        '"get_time"}}][user]Hello[assistant]'
    )


def test_a_tools_missing_fields_are_filled_in_only_for_a_template_that_needs_them():
    def shown(needs):
        template = "{# <tool_call> #}{% for t in tools %}{{ t.function | tojson" + needs + " }}{% endfor %}"
        return json.loads(prompt(template, QUESTION, [CLOCK]))

    assert shown("") == {"name": "get_time"}
    assert shown(" + t.function.description") == CLOCK.described()["function"]


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"a": [1, {"b": "cut of', {"a": [1, {"b": "cut of"}]}),
        ('{"a": 1, "b": ', {"a": 1}),
        ("null", {}),
        *((text, {"arguments": text}) for text in ("[1]", "a=1", '{"a": "\\ud800"}', '{"a":' + "[" * 500)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_earlier_arguments_that_are_no_json_object_are_shown_as_one(arguments, shown):
    text = prompt(each_call("c.function.arguments | tojson"), round_trip(arguments))
    assert f"(get_weather {json.dumps(shown)})" in text


def test_the_choice_none_hides_the_tools_and_forbids_another_call():
    model = family("hermes")
    first = model.render_chat(choice="none")
    assert (first.prompt, first.grammar) == ("[user]Hello[assistant]", None)
    grammar = model.render_chat(choice="none", messages=round_trip()).grammar
    assert model.accepts(grammar, "It is sunny.")
    assert not model.accepts(grammar, SAMPLES["hermes"])
