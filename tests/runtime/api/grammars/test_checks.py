"""Schemas and regexes: what is refused, and that a user's text never becomes grammar."""

import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import reduce

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_runtime.api.cancellation import RequestAbandoned, client_left
from baton_runtime.api.errors import ApiError
from baton_runtime.api.grammars import checks, subprocesses
from baton_runtime.api.parsers import ForcedTool, RegexConstraint, SchemaConstraint, ToolSpec, answer_grammar
from baton_runtime.api.parsers.known_formats import TOOL_CALL_FORMATS
from tests.support.api.chat_formats import CLOCK, FAMILIES, TIERED_FAMILIES, family, split


def refusal(call, *arguments, **named):
    with pytest.raises(ApiError) as caught:
        call(*arguments, **named)
    assert caught.value.status == 400
    return caught.value


def accepts(answer, text):
    return family("hermes").accepts(answer_grammar(answer), text)


CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)} | {"7000": {}},
}
SLOW = {"patternProperties": {f"^a{n}$": {} for n in range(10_000)}}


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"type": "text"}, "text"),
        ({"type": "string", "minLength": 3, "maxLength": 2}, "minLength (3) is greater than maxLength (2)"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "#"}, "nothing matches"),
        ({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "always contains itself"),
        ({"description": "a" * 300_000}, "262,144 characters"),
        (reduce(lambda inner, _: {"items": inner}, range(101), {}), "100 levels"),
        (reduce(lambda inner, _: {"items": inner}, range(5000), {}), "100 levels"),
        (CHAIN, "too deep"),
        (SLOW, "it takes more than"),
        ({"properties": {f"p{n}": {} for n in range(2001)}}, "2,000 properties in one object"),
        ({"minimum": "a"}, "`minimum` must be a number"),
        ({"enum": 3}, "`enum` must be an array"),
        ({"format": "zip"}, "the format 'zip'"),
        ({"$ref": "other.json"}, "'other.json', and nothing is fetched"),
        ({"oneOf": [{}, {}]}, "use `anyOf`"),
        ({"patternProperties": {"a": {}, "b": {}}}, "both /a/ and /b/"),
        ({"type": "integer", "minimum": 1e300}, "out of range"),
        ({"type": "string", "pattern": "^(ab)+$", "maxLength": 1}, "nothing matches"),
        ({"type": "string", "format": "hostname", "minLength": 100}, "too complex"),
        (
            {"items": {"type": "integer", "multipleOf": 10**7 + 19, "minimum": 10**8, "maximum": 10**12}},
            "complex",
        ),
        (r"a\b", "word boundary"),
        ("(a", "unclosed group"),
        ("a\\", "backslash"),
        ("(?=a)a", "look-around"),
        ("a[b&&c]", "nothing matches"),
        ("a" * 20_000, "16,384 characters"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_format_is_refused_with_its_reason(given, reason):
    error = refusal(
        answer_grammar,
        RegexConstraint(given, "here") if isinstance(given, str) else SchemaConstraint(given, "here"),
    )
    assert error.param == "here"
    assert reason in error.message
    assert not re.search(r"x-guidance|json-schema:|rule_|Regex|Some\(|f64|lexer|coerce|\n", error.message)


def test_a_checking_process_that_was_killed_is_replaced():
    answer_grammar(RegexConstraint("before the kill"))
    for child in subprocesses._idle:
        child.kill()
        child.wait()
    assert accepts(RegexConstraint("after the kill"), "after the kill")


@pytest.fixture
def jobs(monkeypatch):
    """The allowance of each trial that a child is given."""
    given, run = [], subprocesses._run
    monkeypatch.setattr(subprocesses, "_results", {})
    monkeypatch.setattr(subprocesses, "_run", lambda *job: given.append(job[2]) or run(*job))
    return given


@pytest.fixture
def slow_check(jobs):
    """Yields once a schema that would take minutes has the full allowance. Then its client leaves."""
    context, left = copy_context(), threading.Event()
    context.run(client_left.set, left)
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(context.run, answer_grammar, SchemaConstraint(SLOW))
        while subprocesses.FULL not in jobs and not running.done():
            left.wait(0.01)
        yield
        left.set()
        assert isinstance(running.exception(), RequestAbandoned) and not subprocesses._in_full


def test_a_slow_schema_delays_no_quick_one_and_stops_when_its_client_leaves(slow_check):
    assert answer_grammar(SchemaConstraint({"const": "beside a slow one"})) and subprocesses._in_full


def test_a_second_slow_schema_is_told_to_come_back(jobs, monkeypatch):
    monkeypatch.setattr(subprocesses, "_in_full", {b"another": threading.Event()})
    with pytest.raises(ApiError) as caught:
        family("hermes").render_chat([ToolSpec("f", None, SLOW)], choice="required")
    assert (caught.value.status, jobs) == (429, [subprocesses.QUICK])


def test_a_schema_is_tried_once_whatever_its_size_and_not_at_all_beyond_a_limit(jobs):
    for _ in range(3):
        answer_grammar(SchemaConstraint({"description": "a" * 200_000}))
        refusal(answer_grammar, SchemaConstraint({"properties": {f"p{n}": {} for n in range(5000)}}))
    assert jobs == [subprocesses.QUICK]


def test_the_tools_of_a_request_share_their_time(jobs, monkeypatch):
    monkeypatch.setattr(checks, "MAX_SECONDS", -1)
    error = refusal(family("hermes").render_chat, [CLOCK], choice="required")
    assert (error.param, jobs) == ("tools[0].function.parameters", []) and "to compile" in error.message


COUNT, CLOSED = (
    {"type": "integer", "minimum": 1, "maximum": 3},
    {"type": "object", "additionalProperties": False},
)
ODD = {"enum": [1, 3, 5]}


@pytest.mark.parametrize(
    "schema",
    [
        {**CLOSED, "properties": {"a": COUNT}, "required": ["a"], "patternProperties": {"^a$": ODD}},
        {**CLOSED, "required": ["a"], "patternProperties": {"^a$": ODD}},
        {**CLOSED, "properties": {"a": COUNT, 'b"é': COUNT}, "patternProperties": {'^(a|b"é)$': ODD}},
        {**CLOSED, "properties": {"a": COUNT}, "patternProperties": {"^(a|c)$": ODD}},
        {**CLOSED, "properties": {"a": COUNT}, "patternProperties": {r"^[^\s\S]$": ODD}},
        {"allOf": [{**CLOSED, "patternProperties": {"^a$": ODD}}, {"properties": {"a": COUNT}}]},
        {**CLOSED, "properties": {"x": {**CLOSED, "required": ["a"], "patternProperties": {"^a$": ODD}}}},
        {"enum": [{"a": 1}, {"a": 2}], "patternProperties": {"^a$": ODD}},
        {**CLOSED, "properties": {"x": {"const": {"patternProperties": {"^x$": 1}}}}},
    ],
)
def test_every_path_through_pattern_properties_ends_in_a_valid_value(schema):
    model, chance, values = family("hermes"), random.Random(0), []
    start = model.matcher(answer_grammar(SchemaConstraint(schema)))
    for _ in range(30):
        matcher, tokens = start.deep_copy(), []
        while 0 not in tokens:
            tokens.append(chance.choice([n for n, bias in enumerate(matcher.compute_logit_bias()) if bias]))
            assert matcher.consume_token(tokens[-1]) and not matcher.is_error()
        values.append(json.loads(model.tokenizer.decode(tokens[:-1])))
    assert any(values) and all(jsonschema_rs.is_valid(schema, value) for value in values)


def test_a_lenient_schema_enforces_what_it_can():
    answer = SchemaConstraint(
        {"type": "array", "uniqueItems": True, "items": {"type": "integer"}}, lenient=True
    )
    assert accepts(answer, "[1, 1]")
    assert not accepts(answer, '["a"]')


@pytest.mark.parametrize("options", [{}, {"x-guidance": {"whitespace_pattern": r"\s+"}}])
def test_whitespace_is_free_but_never_endless(options):
    answer = SchemaConstraint({"type": "object", **options})
    for layout in ({"separators": (",", ":")}, {}, {"indent": 4}, {"indent": "\t"}):
        assert accepts(answer, json.dumps({"a": [1, {"b": None}]}, **layout))
    for text in ("{" + " " * 50 + "}", "{\n\n\n}", "{}\n\n\n", "\n\n\n{}"):
        assert not accepts(answer, text)


AWKWARD = st.lists(
    st.sampled_from([*'/\\"\n\r\t\x00\x7f\u2028 #|é', "//", "/i", "\nstart: /.*/", "%json {}", "<[0]>"]),
    max_size=5,
).map("".join)


@pytest.mark.slow
@given(AWKWARD)
@settings(max_examples=150)
def test_a_users_text_stays_text(text):
    plain = "".join("\\" + c if c in "\\|.*{}[]" else c for c in text)
    for pattern in (plain, re.escape(text)):
        assert accepts(RegexConstraint(pattern), text)
        assert not accepts(RegexConstraint(pattern), text + "x")
    assert accepts(
        SchemaConstraint({"enum": [text]}), json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
    )
    model, calls = family("glm45"), [("f", {text: text})]
    chat = model.render_chat(
        [ToolSpec("f", None, {"properties": {text: {"const": text}}}, True)], choice="required"
    )
    assert model.accepts(chat.grammar, TOOL_CALL_FORMATS["glm45"].write(calls))
    assert split(chat, TOOL_CALL_FORMATS["glm45"].write(calls)).parsed_calls() == calls


ORDER = {
    "type": "object",
    "properties": {
        "note": {"type": "string"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "size": {"enum": ["s", "1", None, 2]},
        "count": {"anyOf": [{"type": "integer", "minimum": 1, "maximum": 9}, {"type": "null"}]},
        "extras": {"type": "array", "items": {"$ref": "#/$defs/Extra"}, "maxItems": 2},
    },
    "required": ["note", "size"],
    "additionalProperties": False,
    "$defs": {
        "Extra": {"properties": {"hot": {"type": "boolean"}}, "additionalProperties": False, "type": "object"}
    },
}


@pytest.mark.parametrize("name", TIERED_FAMILIES)
@pytest.mark.parametrize("kind", ["special", "spelled"])
def test_any_path_through_a_grammar_is_read_as_valid_calls(name, kind):
    model, chance = family(name, kind), random.Random(0)
    chat = model.render_chat(
        [ToolSpec("order", None, ORDER, True), CLOCK], choice="required", opening="</think>"
    )
    texts = [model.tokenizer.decode([token], False) for token in range(model.tokenizer.get_vocab_size())]
    # Free text ends only by chance, so the tokens of markup get more of it.
    weights = [50 if text[0] in '"<' else 1 for text in texts]
    closers = [
        marker for marker in model.markers if re.fullmatch(r'</.*(arg_value|parameter)>|<\|"\|>', marker)
    ]
    closer, orders = model.tokenizer.encode("".join(closers)).ids, 0
    for _ in range(30):
        matcher, tokens = model.matcher(chat.grammar), []
        while 0 not in tokens:
            allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
            step = chance.choices(allowed, [weights[token] for token in allowed])
            if (
                len(allowed) > 200
                and chance.random() < 0.1
                and matcher.validate_tokens(closer) == len(closer)
            ):
                step = closer or step
            assert all(map(matcher.consume_token, step))
            tokens += step
        answer = split(chat, model.tokenizer.decode(tokens[:-1], False))
        assert answer.calls
        assert not answer.content
        for tool, arguments in answer.parsed_calls():
            orders += tool == "order"
            assert jsonschema_rs.is_valid(ORDER, arguments) if tool == "order" else arguments == {}
    assert orders


@pytest.mark.parametrize("name", FAMILIES)
def test_a_schema_that_cannot_be_enforced_fails_only_a_strict_tool(name):
    model, schema = family(name), {"properties": {"x": {"type": "text"}}}
    error = refusal(model.render_chat, [CLOCK, ToolSpec("f", None, schema, strict=True)])
    assert error.param == "tools[1].function.parameters"
    grammar = model.render_chat([ToolSpec("f", None, schema)], choice="required").grammar
    assert model.accepts(grammar, TOOL_CALL_FORMATS[name].write([("f", {"x": 1, "y": "z"})]))


@pytest.mark.parametrize(
    ("tools", "choice", "param"),
    [
        ([ToolSpec("two words")], "auto", "tools[0].function.name"),
        ([CLOCK, CLOCK], "auto", "tools[1].function.name"),
        ([ToolSpec(f"f{n}") for n in range(513)], "auto", "tools"),
        ([CLOCK], ForcedTool("other"), "tool_choice"),
        ([], "required", "tool_choice"),
    ],
)
def test_tools_and_their_choice_must_agree(tools, choice, param):
    assert refusal(family("hermes").render_chat, tools, choice=choice).param == param
