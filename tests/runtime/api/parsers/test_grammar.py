"""Grammars under a real matcher: what they accept is what the splitter reads."""

import pytest

from baton_runtime.api.parsers import Named, Regex, Schema, Tool
from baton_runtime.api.parsers.model_formats import SYNTAXES
from tests.support.api.chat_formats import CALLS, CLOCK, FAMILIES, SAMPLES, WEATHER, family, split

STRICT = (Tool(WEATHER.name, None, WEATHER.parameters, strict=True), CLOCK)
PERSON = Schema({"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]})

pytestmark = [
    pytest.mark.parametrize("name", FAMILIES),
    pytest.mark.parametrize("kind", ["special", "added", "spelled"]),
]


def test_required_takes_the_makers_layout_and_no_prose(name, kind):
    model = family(name, kind)
    turn = model.turn(choice="required")
    assert model.accepts(turn.grammar, SAMPLES[name])
    assert split(turn, SAMPLES[name]).parsed_calls() == CALLS
    for wrong in ("", "Hello", SAMPLES[name].replace("get_time", "get_date"), SAMPLES[name][:-1]):
        assert not model.accepts(turn.grammar, wrong)


def test_a_named_tool_is_called_exactly_once(name, kind):
    model, write = family(name, kind), SYNTAXES[name].write
    grammar = model.turn(choice=Named("get_weather")).grammar
    assert model.accepts(grammar, write(CALLS[:1]))
    assert not model.accepts(grammar, write(CALLS[1:]))
    assert not model.accepts(grammar, write(CALLS[:1] * 2))


def test_without_parallel_calls_there_is_text_or_one_call(name, kind):
    model, write = family(name, kind), SYNTAXES[name].write
    grammar = model.turn(parallel=False).grammar
    assert model.accepts(grammar, "It is 3 < 4.")
    assert model.accepts(grammar, write(CALLS[:1]))
    assert not model.accepts(grammar, write(CALLS))


def test_a_strict_tool_binds_the_call_and_leaves_the_text_free(name, kind):
    model, write = family(name, kind), SYNTAXES[name].write
    turn = model.turn(STRICT)
    before = "Let me look.\n" + ("<|python_tag|>" if name == "llama3" else "")
    assert model.accepts(turn.grammar, before + write(CALLS))
    assert split(turn, before + write(CALLS)).content == "Let me look."
    for wrong in ({"days": 2}, {"city": "Bern", "days": "two"}, {"city": "Bern", "unit": "C"}):
        assert not model.accepts(turn.grammar, write([("get_weather", wrong)]))
        assert not model.accepts(turn.grammar, before + write([("get_weather", wrong)]))


def test_with_tools_and_a_schema_the_model_calls_or_answers(name, kind):
    model = family(name, kind)
    turn = model.turn(answer=PERSON)
    assert model.accepts(turn.grammar, SAMPLES[name])
    assert split(turn, SAMPLES[name]).parsed_calls() == CALLS
    for text in ('{"name": "Ada"}', '{"name": "get_time"}', '{"name": "get_time", "age": 3}'):
        assert model.accepts(turn.grammar, text)
        assert split(turn, text).content == text
    assert not model.accepts(turn.grammar, "Ada")


@pytest.mark.parametrize(("opening", "start"), [("", "<think>\n"), ("", "\n<think>"), ("<think>\n", "")])
def test_thinking_is_free_before_any_constraint(name, kind, opening, start):
    model, thought = family(name, kind), start + 'Not JSON: {"a" <\n</think>\n\n'
    for wanted, text in [
        ({"tools": (), "answer": PERSON}, '{"name": "Ada"}'),
        ({"choice": "required"}, SAMPLES[name]),
        ({"tools": STRICT}, SAMPLES[name]),
        ({"tools": STRICT}, "Hello"),
    ]:
        turn = model.turn(opening=opening, **wanted)
        assert model.accepts(turn.grammar, thought + text)
        assert model.accepts(turn.grammar, text) == (not opening)
        assert not model.accepts(turn.grammar, start + "unfinished")
        assert split(turn, thought + text).thinking == 'Not JSON: {"a" <'


def test_a_regex_after_thinking_keeps_its_own_whitespace(name, kind):
    model = family(name, kind)
    turn = model.turn((), "<think>", answer=Regex(r"\n \d+"))
    assert model.accepts(turn.grammar, "Hm</think>\n 12")
    assert split(turn, "Hm</think>\n 12").content == "\n 12"


def test_references_in_a_tools_schema_start_at_its_own_root(name, kind):
    node = {"type": "object", "properties": {"n": {"type": "integer"}, "rest": {"$ref": "#"}}}
    schema = {"$defs": {"Node": node}, "properties": {"head": {"$ref": "#/$defs/Node"}}, "required": ["head"]}
    other = {"$defs": {"Node": {"enum": ["x"]}}, "properties": {"head": {"$ref": "#/$defs/Node"}}}
    model, write = family(name, kind), SYNTAXES[name].write
    turn = model.turn([Tool("walk", None, schema, True), Tool("jump", None, other, True)], choice="required")
    right = [("walk", {"head": {"n": 1, "rest": {"head": {"n": 2}}}}), ("jump", {"head": "x"})]
    assert model.accepts(turn.grammar, write(right))
    assert split(turn, write(right)).parsed_calls() == right
    assert not model.accepts(turn.grammar, write([("walk", {"head": {"rest": {"n": 2}}})]))
    assert not model.accepts(turn.grammar, write([("jump", {"head": {"n": 1}})]))
