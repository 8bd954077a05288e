"""The grammar of a whole answer: free thinking, and then calls, a formatted answer or text."""

from collections.abc import Mapping
from typing import Any

from baton_runtime.api.errors import ApiError
from baton_runtime.api.grammars.checks import Checker, refusal
from baton_runtime.api.grammars.lark import MAX_GRAMMAR_CHARACTERS, Lark, TooLarge, regex
from baton_runtime.api.grammars.schemas import ANNOTATIONS
from baton_runtime.api.parsers.constraints import Named, Regex, Schema, Tool, Wanted
from baton_runtime.api.parsers.streaming import THINK, THINK_END, Thought
from baton_runtime.api.parsers.tool_format import Syntax

_NEWLINES = r"/\n{1,2}/?"


def answer_grammar(answer: Schema | Regex) -> str:
    lark = Lark({})
    return lark.finished(_answer(lark, Checker(), answer))


def turn_grammar(wanted: Wanted, syntax: Syntax, thought: Thought, tokens: Mapping[str, int]) -> str:
    lark, checker = Lark(tokens), Checker()
    try:
        body = lark.rule(" | ".join(_bodies(lark, checker, wanted, syntax, thought)))
    except TooLarge:
        raise refusal("tools", f"their grammar exceeds {MAX_GRAMMAR_CHARACTERS:,} characters") from None
    # A regex decides about its first newlines itself.
    gap = "" if isinstance(wanted.answer, Regex) else _NEWLINES
    if thought in ("possible", "open"):
        thinking = f"{lark.text_through([THINK_END], THINK_END)} {gap}"
        # One lexeme, or free text that begins with the same newlines would outlast it.
        opening = f"{gap} {lark.marker(THINK)}" if THINK in tokens else rf"/\n{{0,2}}{THINK}/"
        start = thinking if thought == "open" else f"({opening} {thinking})?"
    else:
        start = gap if thought == "closed" else ""
    grammar = lark.finished(f"{start} {body}")
    if wanted.callable_tools():
        checker.check_whole(grammar, "tools")
    return grammar


def _bodies(lark: Lark, checker: Checker, wanted: Wanted, syntax: Syntax, thought: Thought) -> list[str]:
    answer = wanted.answer and _answer(lark, checker, wanted.answer)
    tools = {tool.name: _arguments(checker, tool, index) for index, tool in wanted.callable_tools().items()}
    reserved = (*syntax.markers, *([THINK] if thought == "possible" else []))
    if not tools:
        return [answer or lark.text(reserved)]
    calls = lark.rule(syntax.rule(lark, tools, wanted.parallel and not isinstance(wanted.choice, Named)))
    bodies = [calls] if syntax.usually_bare else []
    if wanted.must_call or answer:
        bodies += [f"{lark.marker(opener)} {calls}" for opener in syntax.openers]
        return bodies if wanted.must_call or not answer else [*bodies, answer]
    not_first = syntax.bare if syntax.usually_bare else ""
    bodies += [f"{lark.text_through(reserved, opener, not_first)} {calls}" for opener in syntax.openers]
    return [*bodies, lark.text(reserved, not_first)]


def _answer(lark: Lark, checker: Checker, answer: Schema | Regex) -> str:
    if isinstance(answer, Regex):
        return regex(checker.enforceable(answer).pattern)
    return lark.json(checker.enforceable(answer).schema, answer.lenient)


def _arguments(checker: Checker, tool: Tool, index: int) -> Schema:
    """A tool that is not strict keeps to as much of its schema as can be enforced."""
    param = f"tools[{index}].function.parameters"
    schema = _closed({"type": "object", **(tool.parameters or {"properties": {}})})
    try:
        if schema["type"] != "object":
            raise refusal(param, "its `type` must be `object`")
        return checker.enforceable(Schema(schema, param, lenient=not tool.strict))
    except ApiError as error:
        if tool.strict or checker.is_overdue or error.code != "invalid_schema":
            raise
        return Schema({"type": "object"}, param, lenient=True)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless it says otherwise."""
    properties, required = schema.get("properties"), schema.get("required", [])
    plain = schema.keys() <= ANNOTATIONS | {"type", "properties", "required"}
    if not (plain and isinstance(properties, dict) and isinstance(required, list)):
        return schema
    listed = all(isinstance(name, str) and name in properties for name in required)
    return {**schema, "additionalProperties": False} if listed else schema
