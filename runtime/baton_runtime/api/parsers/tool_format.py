"""The interface of a tool-call format: a reader, a writer and a grammar, which must agree."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from baton_runtime.api.grammars.constraints import SchemaConstraint
from baton_runtime.api.grammars.lark import LarkBuilder
from baton_runtime.api.parsers.constraints import TOOL_NAME, ToolSpec
from baton_runtime.api.parsers.cursor import MalformedCall, Reading, Sink, TextCursor, TextEnded, discard
from baton_runtime.api.parsers.events import ArgumentsDelta, OutputEvent, ToolCallStart


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class ToolCallSink:
    """Where a reader puts what it finds."""

    def __init__(self, tools: Sequence[ToolSpec], cursor: TextCursor, events: list[OutputEvent]) -> None:
        self.tools = {tool.name: tool for tool in tools}
        self.count = 0
        self._cursor, self._events = cursor, events

    def begin(self, name: str) -> None:
        """From here on, what was read cannot become content."""
        if not TOOL_NAME.fullmatch(name):
            raise MalformedCall
        self._cursor.commit()
        self._events.append(ToolCallStart(self.count, name))
        self.count += 1

    def arguments(self, text: str) -> None:
        if self._events and isinstance(last := self._events[-1], ArgumentsDelta):
            self._events[-1] = ArgumentsDelta(last.index, last.text + text)
        elif text:
            self._events.append(ArgumentsDelta(self.count - 1, text))


class ToolCallFormat(ABC):
    openers: tuple[str, ...]  # each begins one or more calls
    closers: tuple[str, ...] = ()  # each ends what an opener began
    inner: tuple[str, ...] = ()  # the other markers
    bare = ""  # the character with which an answer that is a call may begin, with no opener
    usually_bare = False
    lead = ""  # between content and the first call

    @property
    def markers(self) -> tuple[str, ...]:
        return self.openers + self.closers + self.inner

    @property
    def beginnings(self) -> tuple[str, ...]:
        """After each of these, `read` is tried."""
        return self.openers

    @property
    def endings(self) -> tuple[str, ...]:
        """What may follow where `read` stops, in this order, and still belongs to the call."""
        return self.closers

    @abstractmethod
    def read(self, cursor: TextCursor, calls: ToolCallSink, bare: bool = False) -> Reading[None]:
        """With `bare`, only a declared tool makes a call. However it ends, the cursor is then rewound.

        So a reader marks the cursor before whatever it may pass over, and that becomes content.
        """

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """Calls, each a name and its arguments, as the model would have written them."""

    @abstractmethod
    def rule(self, lark: LarkBuilder, tools: dict[str, SchemaConstraint], parallel: bool) -> str:
        """The grammar of all that follows the first opener."""

    def read_json(self, cursor: TextCursor, sink: Sink) -> Reading[None]:
        """Passes on one JSON value as it comes. Only its strings and brackets are checked."""
        depth = 0
        if (yield from cursor.skip()) not in '"[{':
            yield from cursor.until((",", "}", *self.markers), sink)
            return
        while True:
            found = yield from cursor.until(('"', "{", "}", "[", "]", "`", *self.markers), sink)
            if found not in '"{}[]':
                raise MalformedCall
            cursor.at += 1
            sink(found)
            if found == '"':
                yield from self._read_string(cursor, sink)
            depth += (found in "{[") - (found in "}]")
            if depth == 0:
                return

    def _read_string(self, cursor: TextCursor, sink: Sink) -> Reading[None]:
        if (yield from _read_characters(cursor, self.markers, sink)):
            return
        # This marker is the string's own text only if the string goes on to a proper end.
        with cursor.held() as start:
            end, proper = 0, False
            try:
                yield from _read_characters(cursor, (), discard)
                end = cursor.at
                proper = (yield from cursor.skip()) in ",:]}"
            except TextEnded:
                proper = bool(end)
            if not proper:
                cursor.at = start
                raise MalformedCall
            cursor.at = end
            sink(cursor.text[start:end])


def _read_characters(cursor: TextCursor, markers: tuple[str, ...], sink: Sink) -> Reading[bool]:
    """True after a string's closing quote, and False before a marker."""
    while (found := (yield from cursor.until(('"', "\\", *markers), sink))) not in markers:
        cursor.at += 1
        sink(found)
        if found == '"':
            return True
        if (escaped := (yield from cursor.peek())) in '"\\':
            cursor.at += 1
            sink(escaped)
    return False
