"""The formats in which a call is a JSON object with a name and arguments."""

from collections.abc import Sequence
from typing import Any

import msgspec

from baton_runtime.api.grammars.constraints import SchemaConstraint
from baton_runtime.api.grammars.lark import GAP, LarkBuilder
from baton_runtime.api.grammars.schemas import embedded
from baton_runtime.api.parsers.cursor import SPACE, MalformedCall, Reading, TextCursor, discard
from baton_runtime.api.parsers.tool_format import ToolCallFormat, ToolCallSink, dumps


class JsonCallFormat(ToolCallFormat):
    arguments_key = "arguments"

    def read(self, cursor: TextCursor, calls: ToolCallSink, bare: bool = False) -> Reading[None]:
        # Models mix these formats up, so each takes a list as well as objects in a row.
        yield from cursor.skip()
        listed = yield from cursor.accept("[")
        before = calls.count
        while (yield from cursor.skip(SPACE + ",;")) == "{":
            cursor.at += 1
            yield from self._read_call(cursor, calls, bare and calls.count == before)
            cursor.mark()
        if listed and calls.count > before and (yield from cursor.accept("]")):
            cursor.commit()

    def _read_call(self, cursor: TextCursor, calls: ToolCallSink, doubtful: bool) -> Reading[None]:
        name: str | None = None
        early: list[str] = []  # arguments that came before the name
        begun = False
        while (yield from cursor.skip(SPACE + ",")) != "}":
            key = yield from self._read_text(cursor)
            if (yield from cursor.skip()) != ":":
                raise MalformedCall
            cursor.at += 1
            if key == "name" and name is None:
                name = yield from self._read_text(cursor)
                if doubtful and name not in calls.tools:
                    raise MalformedCall
            elif key in ("arguments", "parameters") and not begun and not early:
                whole = yield from self._read_unless_object(cursor)
                if name is not None:
                    calls.begin(name)
                    begun = True
                sink = calls.arguments if begun else early.append
                if whole:
                    sink(whole)
                else:
                    yield from self.read_json(cursor, sink)
            elif doubtful and not begun and key != "type":
                raise MalformedCall
            else:
                yield from self.read_json(cursor, discard)
            if begun:
                cursor.mark()
        cursor.at += 1
        if not begun:
            if name is None or (doubtful and not early):
                raise MalformedCall
            calls.begin(name)
            calls.arguments("".join(early) or "{}")

    def _read_unless_object(self, cursor: TextCursor) -> Reading[str]:
        """Arguments that are written as a string or as null. Empty before an object, which stays unread."""
        if (first := (yield from cursor.skip())) == "{":
            return ""
        if first == '"':
            return (yield from self._read_text(cursor)) or "{}"
        yield from cursor.expect("null")
        return "{}"

    def _read_text(self, cursor: TextCursor) -> Reading[str]:
        if (yield from cursor.skip()) != '"':
            raise MalformedCall
        parts: list[str] = []
        yield from self.read_json(cursor, parts.append)
        try:
            return msgspec.json.decode("".join(parts), type=str)
        except msgspec.DecodeError:
            raise MalformedCall from None

    def _objects(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
        return [dumps({"name": name, self.arguments_key: arguments}) for name, arguments in calls]

    def _call(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint]) -> str:
        choices = []
        for name, tool in tools.items():
            fields = {"name": {"const": name}, self.arguments_key: embedded(tool.schema)}
            call = {"type": "object", "properties": fields, "required": [*fields]}
            choices.append(lark.json({**call, "additionalProperties": False}, tool.lenient))
        return lark.rule(" | ".join(choices))


class HermesFormat(JsonCallFormat):
    """Also of Qwen 2.5 and 3, and of Granite 4."""

    openers, closers, lead = ("<tool_call>",), ("</tool_call>",), "\n"

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in self._objects(calls))

    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        call = lark.rule(f"{GAP} {self._call(lark, tools)} {GAP} {lark.marker('</tool_call>')}")
        return f"{call} ({GAP} {lark.marker('<tool_call>')} {call})*" if parallel else call


class Llama3Format(JsonCallFormat):
    openers, bare, usually_bare = ("<|python_tag|>",), "{", True
    arguments_key = "parameters"

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "; ".join(self._objects(calls))

    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        call = self._call(lark, tools)
        return f'{call} (";" {GAP} {call})*' if parallel else call


class GraniteFormat(JsonCallFormat):
    """Granite 3. Its template asks for the first opener, and 3.1 writes the second."""

    openers, bare = ("<|tool_call|>", "<tool_call>"), "["
    closers = ("</tool_call>",)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return f"<|tool_call|>[{', '.join(self._objects(calls))}]"

    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        call = self._call(lark, tools)
        more = f'("," {GAP} {call})*' if parallel else ""
        return f'{GAP} "[" {GAP} {call} {more} {GAP} "]"'
