"""DeepSeek's tool calls: a section of calls, each with a separator between its name and its JSON."""

# ruff: noqa: RUF001
from collections.abc import Sequence
from typing import Any

from baton_runtime.api.formats.cursor import Cursor, Malformed, Reading, discard
from baton_runtime.api.formats.lark import GAP, Lark, literal
from baton_runtime.api.formats.syntax import Calls, Syntax, dumps
from baton_runtime.api.formats.wanted import Schema

SECTION, SECTION_END = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
CALL, SEPARATOR, CALL_END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"


class DeepSeek(Syntax):
    """V3 and R1 write `function`, the separator, the name and a fenced block. V3.1 is not `fenced`."""

    openers, closers, inner = (SECTION,), (SECTION_END,), (CALL, SEPARATOR, CALL_END)
    head = "<"

    def __init__(self, *, fenced: bool) -> None:
        self._fenced = fenced

    def read(self, cursor: Cursor, calls: Calls, bare: bool = False) -> Reading[None]:
        while (yield from cursor.until((CALL, SECTION, SECTION_END), discard)) == CALL:
            cursor.at += len(CALL)
            try:
                yield from self._read_call(cursor, calls)
            except Malformed:
                continue

    def _read_call(self, cursor: Cursor, calls: Calls) -> Reading[None]:
        name: list[str] = []
        if (yield from cursor.until(self.markers, name.append)) != SEPARATOR:
            raise Malformed
        cursor.at += len(SEPARATOR)
        if self._fenced:
            name = []
            yield from cursor.until(("\n", *self.markers), name.append)
        calls.begin("".join(name).strip())
        if (yield from cursor.until(("{", *self.markers), discard)) == "{":
            yield from self.read_json(cursor, calls.arguments)
        else:
            calls.arguments("{}")

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        if self._fenced:
            bodies = [f"function{SEPARATOR}{name}\n```json\n{dumps(given)}\n```" for name, given in calls]
        else:
            bodies = [f"{name}{SEPARATOR}{dumps(given)}" for name, given in calls]
        between = "\n" if self._fenced else ""
        return SECTION + between.join(CALL + body + CALL_END for body in bodies) + SECTION_END

    def rule(self, lark: Lark, tools: dict[str, Schema], parallel: bool) -> str:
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
