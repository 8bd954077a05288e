"""The grammar of a model's whole output: free reasoning, and then tool calls, formatted content or text."""

from collections.abc import Mapping
from typing import Any

from baton_runtime.api.errors import ApiError
from baton_runtime.api.grammars.checks import GrammarChecker, refusal
from baton_runtime.api.grammars.constraints import RegexConstraint, SchemaConstraint
from baton_runtime.api.grammars.lark import MAX_GRAMMAR_CHARACTERS, GrammarTooLarge, LarkBuilder, regex
from baton_runtime.api.grammars.schemas import ANNOTATIONS
from baton_runtime.api.parsers.constraints import ForcedTool, OutputConstraints, ToolSpec
from baton_runtime.api.parsers.streaming import THINK, THINK_END, ReasoningState
from baton_runtime.api.parsers.tool_format import ToolCallFormat

_NEWLINES = r"/\n{1,2}/?"


def answer_grammar(answer: SchemaConstraint | RegexConstraint) -> str:
    lark = LarkBuilder({})
    return lark.finished(_answer(lark, GrammarChecker(), answer))


def chat_grammar(
    constraints: OutputConstraints,
    call_format: ToolCallFormat,
    reasoning_state: ReasoningState,
    tokens: Mapping[str, int],
) -> str:
    lark, checker = LarkBuilder(tokens), GrammarChecker()
    try:
        body = lark.rule(" | ".join(_bodies(lark, checker, constraints, call_format, reasoning_state)))
    except GrammarTooLarge:
        raise refusal("tools", f"their grammar exceeds {MAX_GRAMMAR_CHARACTERS:,} characters") from None
    # A regex decides about its first newlines itself.
    gap = "" if isinstance(constraints.answer, RegexConstraint) else _NEWLINES
    if reasoning_state in ("possible", "open"):
        reasoning = f"{lark.text_through([THINK_END], THINK_END)} {gap}"
        # One lexeme, or free text that begins with the same newlines would outlast it.
        opening = f"{gap} {lark.marker(THINK)}" if THINK in tokens else rf"/\n{{0,2}}{THINK}/"
        start = reasoning if reasoning_state == "open" else f"({opening} {reasoning})?"
    else:
        start = gap if reasoning_state == "closed" else ""
    grammar = lark.finished(f"{start} {body}")
    if constraints.callable_tools():
        checker.check_whole(grammar, "tools")
    return grammar


def _bodies(
    lark: LarkBuilder,
    checker: GrammarChecker,
    constraints: OutputConstraints,
    call_format: ToolCallFormat,
    reasoning_state: ReasoningState,
) -> list[str]:
    answer = constraints.answer and _answer(lark, checker, constraints.answer)
    tools = {
        tool.name: _arguments(checker, tool, index) for index, tool in constraints.callable_tools().items()
    }
    reserved = (*call_format.markers, *([THINK] if reasoning_state == "possible" else []))
    if not tools:
        return [answer or lark.text(reserved)]
    calls = lark.rule(
        call_format.rule(lark, tools, constraints.parallel and not isinstance(constraints.choice, ForcedTool))
    )
    bodies = [calls] if call_format.usually_bare else []
    if constraints.must_call or answer:
        bodies += [f"{lark.marker(opener)} {calls}" for opener in call_format.openers]
        return bodies if constraints.must_call or not answer else [*bodies, answer]
    not_first = call_format.bare if call_format.usually_bare else ""
    bodies += [f"{lark.text_through(reserved, opener, not_first)} {calls}" for opener in call_format.openers]
    return [*bodies, lark.text(reserved, not_first)]


def _answer(lark: LarkBuilder, checker: GrammarChecker, answer: SchemaConstraint | RegexConstraint) -> str:
    if isinstance(answer, RegexConstraint):
        return regex(checker.enforceable(answer).pattern)
    return lark.json(checker.enforceable(answer).schema, answer.lenient)


def _arguments(checker: GrammarChecker, tool: ToolSpec, index: int) -> SchemaConstraint:
    """A tool that is not strict keeps to as much of its schema as can be enforced."""
    param = f"tools[{index}].function.parameters"
    schema = _closed({"type": "object", **(tool.parameters or {"properties": {}})})
    try:
        if schema["type"] != "object":
            raise refusal(param, "its `type` must be `object`")
        return checker.enforceable(SchemaConstraint(schema, param, lenient=not tool.strict))
    except ApiError as error:
        if tool.strict or checker.is_overdue or error.code != "invalid_schema":
            raise
        return SchemaConstraint({"type": "object"}, param, lenient=True)


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes only the arguments that it lists, unless it says otherwise."""
    properties, required = schema.get("properties"), schema.get("required", [])
    simple = schema.keys() <= ANNOTATIONS | {"type", "properties", "required"}
    if not (simple and isinstance(properties, dict) and isinstance(required, list)):
        return schema
    listed = all(isinstance(name, str) and name in properties for name in required)
    return {**schema, "additionalProperties": False} if listed else schema
