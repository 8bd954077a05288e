"""GLM-4.5's tool calls: a name, then keys and values in tags.

A string is written as it is and any other value as JSON, so only the tool's schema tells `7` from `"7"`.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec

from baton_runtime.api.errors import invalid
from baton_runtime.api.grammars.constraints import SchemaConstraint
from baton_runtime.api.grammars.lark import GAP, LarkBuilder, literal
from baton_runtime.api.grammars.schemas import ANNOTATIONS, alternatives, detached
from baton_runtime.api.parsers.cursor import Reading, Sink, TextCursor, TextEnded, discard
from baton_runtime.api.parsers.tool_format import ToolCallFormat, ToolCallSink, dumps

CALL, CALL_END = "<tool_call>", "</tool_call>"
KEY, KEY_END, VALUE, VALUE_END = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"

_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
_SIMPLE_OBJECT = ANNOTATIONS | {"type", "properties", "required", "additionalProperties"}


class _GlmParameter:
    """What the schema of one argument allows."""

    def __init__(self, schema: object, root: dict[str, Any]) -> None:
        self.types: set[str] = set()  # empty if it does not say
        self.any_text = False
        self.values: list[Any] = []
        self.only_values = True
        for choice in alternatives(schema, root):
            values = [choice["const"]] if "const" in choice else choice.get("enum")
            kind = choice.get("type")
            if isinstance(values, list) or kind == "null":
                self.values += values if isinstance(values, list) else [None]
                continue
            self.only_values = False
            if isinstance(kind, str):
                self.types.add("number" if kind == "integer" else kind)
            self.any_text |= kind == "string" and choice.keys() <= ANNOTATIONS | {"type"}
        self.types |= {_TYPES.get(type(value), "null") for value in self.values}

    def to_json(self, text: str) -> str:
        if text in self.values:
            return dumps(text)
        try:
            kind = _TYPES.get(type(msgspec.json.decode(text)), "null")
        except (msgspec.DecodeError, RecursionError):
            return dumps(text)
        fits = not self.any_text if kind == "string" else kind in self.types
        return text.strip() if fits or "string" not in self.types else dumps(text)


def _spelled(value: object) -> str:
    return value if isinstance(value, str) else dumps(value)


def _object_of(root: dict[str, Any]) -> dict[str, Any]:
    """A recursive model's schema is only a reference to its definition."""
    choices = alternatives(root, root)
    return choices[0] if len(choices) == 1 and isinstance(choices[0].get("properties"), dict) else {}


def _next_marker(cursor: TextCursor, closer: str, markers: tuple[str, ...]) -> Reading[str]:
    """Models sometimes leave out `closer`."""
    yield from cursor.skip()
    if (found := (yield from cursor.expect(closer, *markers))) != closer:
        return found
    yield from cursor.skip()
    return (yield from cursor.expect(*markers))


class GlmFormat(ToolCallFormat):
    openers, closers, inner = (CALL,), (CALL_END,), (KEY, KEY_END, VALUE, VALUE_END)
    lead = "\n"

    def read(self, cursor: TextCursor, calls: ToolCallSink, bare: bool = False) -> Reading[None]:
        yield from cursor.skip("\n")
        name = yield from cursor.word(self.markers)
        # A word between the markers is prose, unless it names a tool or has arguments.
        if name not in calls.tools:
            with cursor.held() as start:
                yield from cursor.expect(KEY)
                yield from cursor.word(self.markers)
                yield from cursor.expect(KEY_END)
                cursor.at = start
        found = yield from cursor.expect(KEY, CALL, CALL_END)
        calls.begin(name)
        root = (name in calls.tools and calls.tools[name].parameters) or {}
        properties = _object_of(root).get("properties", {})
        calls.arguments("{")
        comma = ""
        while found == KEY:
            parts: list[str] = []
            try:
                yield from cursor.until(self.markers, parts.append)
            except TextEnded:
                calls.arguments(comma + dumps("".join(parts))[:-1])
                raise
            key = "".join(parts)
            key = key if key in properties else key.strip()
            calls.arguments(f"{comma}{dumps(key)}: ")
            yield from _next_marker(cursor, KEY_END, (VALUE,))
            yield from self._read_value(cursor, calls, _GlmParameter(properties.get(key), root))
            found, comma = (yield from _next_marker(cursor, VALUE_END, (KEY, CALL, CALL_END))), ", "
        cursor.at -= len(found)
        calls.arguments("}")

    def _read_value(self, cursor: TextCursor, calls: ToolCallSink, parameter: _GlmParameter) -> Reading[None]:
        parts: list[str] = []
        if parameter.types == {"string"} and (parameter.any_text or parameter.only_values):
            calls.arguments('"')
            yield from self._read_raw(cursor, lambda text: calls.arguments(dumps(text)[1:-1]))
            calls.arguments('"')
        elif "string" not in parameter.types and parameter.types and (yield from cursor.skip()) in "[{":
            yield from self.read_json(cursor, calls.arguments)
        else:
            try:
                yield from self._read_raw(cursor, parts.append)
            except TextEnded:
                calls.arguments(parameter.to_json("".join(parts)).removesuffix('"') if parts else "")
                raise
            calls.arguments(parameter.to_json("".join(parts)))

    def _read_raw(self, cursor: TextCursor, sink: Sink) -> Reading[None]:
        if (yield from cursor.until(self.markers, sink)) == VALUE_END:
            return
        # Another marker is the value's own text only if the value is closed before the next one begins.
        with cursor.held() as start:
            with suppress(TextEnded):
                if (yield from cursor.until((VALUE, VALUE_END), discard)) == VALUE_END:
                    sink(cursor.text[start : cursor.at])
                    return
            cursor.at = start

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        lines = []
        for name, arguments in calls:
            lines.append(CALL + name)
            for key, value in arguments.items():
                lines += [KEY + key + KEY_END, VALUE + _spelled(value) + VALUE_END]
            lines.append(CALL_END)
        return "\n".join(lines)

    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        bodies = [f"{literal(name)} {GAP} {self._pairs(lark, tool)}" for name, tool in tools.items()]
        call = lark.rule(f"({' | '.join(bodies)}) {lark.marker(CALL_END)}")
        return f"{call} ({GAP} {lark.marker(CALL)} {call})*" if parallel else call

    def _pairs(self, lark: LarkBuilder, tool: SchemaConstraint) -> str:
        def pair(key: str, value: str) -> str:
            return lark.rule(f"{lark.marker(KEY)} {key} {GAP} {lark.marker(VALUE)} {value} {GAP}")

        schema = _object_of(tool.schema)
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not schema or not schema.keys() <= _SIMPLE_OBJECT or not properties.keys() >= set(required):
            if not tool.lenient:
                reason = "this model's format can enforce only `properties` and `required` at the top"
                raise invalid(tool.param, f"`{tool.param}` cannot be strict: {reason}", "invalid_schema")
            return pair(lark.text_through(self.markers, KEY_END), self._any_text(lark)) + "*"
        return " ".join(
            pair(f"{literal(key)} {lark.marker(KEY_END)}", self._value(lark, tool, key))
            + ("" if key in required else "?")
            for key in properties
            if properties[key] is not False
        )

    def _any_text(self, lark: LarkBuilder) -> str:
        return lark.text_through(self.markers, VALUE_END)

    def _value(self, lark: LarkBuilder, tool: SchemaConstraint, key: str) -> str:
        schema = _object_of(tool.schema)["properties"][key]
        parameter = _GlmParameter(schema, tool.schema)
        if parameter.any_text or not parameter.types:
            return self._any_text(lark)
        if parameter.only_values:
            choices = " | ".join(literal(_spelled(value)) for value in parameter.values)
            return f"({choices}) {lark.marker(VALUE_END)}"
        # This also puts quotes around a string with a pattern, a format or a length, which `to_json` expects.
        return f"{lark.json(detached(schema, tool.schema), tool.lenient)} {lark.marker(VALUE_END)}"
