"""DeepSeek's tool calls: a section of calls, each with a separator between its name and its JSON."""

# ruff: noqa: RUF001
from collections.abc import Sequence
from typing import Any

from baton_runtime.api.grammars.constraints import SchemaConstraint
from baton_runtime.api.grammars.lark import GAP, LarkBuilder, literal
from baton_runtime.api.parsers.constraints import TOOL_NAME
from baton_runtime.api.parsers.cursor import MalformedCall, Reading, TextCursor
from baton_runtime.api.parsers.tool_format import ToolCallFormat, ToolCallSink, dumps

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
FENCE = "```"


class DeepSeekFormat(ToolCallFormat):
    """V3 and R1 write `function`, the separator, the name and a fenced block. V3.1 is not `fenced`."""

    openers, closers, inner = (SECTION,), (SECTION_END,), (CALL, SEPARATOR, CALL_END)

    def __init__(self, *, fenced: bool) -> None:
        self._fenced = fenced

    @property
    def beginnings(self) -> tuple[str, ...]:
        return SECTION, CALL

    @property
    def endings(self) -> tuple[str, ...]:
        return FENCE, CALL_END, SECTION_END

    def read(self, cursor: TextCursor, calls: ToolCallSink, bare: bool = False) -> Reading[None]:
        yield from cursor.skip()
        yield from cursor.accept(CALL)
        yield from cursor.skip()
        name = yield from cursor.word(self.markers)
        if not TOOL_NAME.fullmatch(name):
            raise MalformedCall
        yield from cursor.expect(SEPARATOR)
        yield from cursor.skip()
        if self._fenced:
            name = yield from cursor.word(self.markers)
        if (yield from cursor.accept(FENCE)):
            yield from cursor.accept("json")
        if (yield from cursor.skip()) == "{":
            calls.begin(name)
            yield from self.read_json(cursor, calls.arguments)
        else:
            yield from cursor.expect(FENCE, CALL_END)
            calls.begin(name)
            calls.arguments("{}")

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        if self._fenced:
            bodies = [f"function{SEPARATOR}{name}\n```json\n{dumps(given)}\n```" for name, given in calls]
        else:
            bodies = [f"{name}{SEPARATOR}{dumps(given)}" for name, given in calls]
        between = "\n" if self._fenced else ""
        return SECTION + between.join(CALL + body + CALL_END for body in bodies) + SECTION_END

    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        separator, bodies = lark.marker(SEPARATOR), []
        for name, tool in tools.items():
            arguments = lark.json(tool.schema, tool.lenient)
            if self._fenced:
                opening, closing = literal(f"{name}\n```json\n"), literal("\n```")
                bodies.append(f'"function" {separator} {opening} {arguments} {closing}')
            else:
                bodies.append(f"{literal(name)} {separator} {arguments}")
        call = lark.rule(f"{lark.marker(CALL)} ({' | '.join(bodies)}) {lark.marker(CALL_END)} {GAP}")
        return f"{call}{'+' if parallel else ''} {lark.marker(SECTION_END)}"
