"""From the text of one answer to its events."""

from contextlib import suppress
from typing import Literal

from baton_runtime.api.parsers.constraints import Regex, Wanted
from baton_runtime.api.parsers.cursor import SPACE, Cursor, Ended, Malformed, Reading
from baton_runtime.api.parsers.events import Content, Event, Thinking
from baton_runtime.api.parsers.tool_format import Calls, Syntax

THINK, THINK_END = "<think>", "</think>"

# Where the prompt leaves the model: unable to think, free to begin, in the middle of it, or just after.
Thought = Literal["never", "possible", "open", "closed"]


class _Trimmed:
    """Passes text on, but whitespace only once something follows it."""

    def __init__(self, kind: type[Thinking | Content], events: list[Event]) -> None:
        self.space = ""
        self.begun = False
        self.keeps_first_space = kind is Content
        self._kind, self._events = kind, events

    def __call__(self, text: str) -> None:
        if solid := text.rstrip(SPACE):
            whole = self.space + solid
            self._events.append(
                self._kind(whole if self.begun or self.keeps_first_space else whole.lstrip(SPACE))
            )
            self.space, self.begun = "", True
        self.space += text[len(solid) :]


class Splitter:
    """However a text is cut into pieces, its events join to the same answer.

    Whatever is neither thinking nor part of a call is content, markers included.
    """

    def __init__(self, wanted: Wanted, syntax: Syntax, thought: Thought, constrained: bool) -> None:
        self._wanted, self._syntax = wanted, syntax
        # Under a grammar, what lacks an opener was not held to a tool's schema.
        self._bare = syntax.bare if syntax.usually_bare or not constrained else ""
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._calls = Calls(wanted.tools, self._cursor, self._events)
        self._content = _Trimmed(Content, self._events)
        self._only_content = False  # from here on, which spares most streams the reader's cost
        self._reader = self._read(thought)

    @property
    def calls(self) -> int:
        return self._calls.count

    def feed(self, text: str, last: bool) -> list[Event]:
        """The events that are now certain."""
        if self._only_content and not last:
            return [Content(text)] if text else []
        self._cursor.extend(text, last)
        next(self._reader, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self, thought: Thought) -> Reading[None]:
        with suppress(Ended):
            if thought == "open" or (thought == "possible" and (yield from self._comes(THINK))):
                yield from self._read_thinking()
                thought = "closed"
            if thought == "closed" and not isinstance(self._wanted.answer, Regex):
                yield from self._cursor.accept("\n")
                yield from self._cursor.accept("\n")
            if self._wanted.callable_tools():
                yield from self._read_with_calls()
            self._only_content = True
            yield from self._cursor.until((), lambda text: self._events.append(Content(text)))
        if self._content.space and not self.calls:
            self._events.append(Content(self._content.space))

    def _comes(self, *markers: str) -> Reading[bool]:
        """Reads whitespace and one of these, or nothing."""
        self._cursor.mark()
        with suppress(Ended):
            yield from self._cursor.skip()
            if (yield from self._cursor.accept(*markers)):
                self._cursor.commit()
        return not self._cursor.rewind()

    def _read_thinking(self) -> Reading[None]:
        yield from self._comes(THINK)  # some models repeat the prompt's
        yield from self._read_text((THINK_END,), _Trimmed(Thinking, self._events))

    def _read_text(self, markers: tuple[str, ...], sink: _Trimmed) -> Reading[str]:
        try:
            return (yield from self._cursor.through(markers, sink))
        except Ended:
            sink(self._cursor.rest())
            raise

    def _read_with_calls(self) -> Reading[None]:
        """Returns only before a formatted answer, in which a marker is text like any other."""
        cursor, syntax = self._cursor, self._syntax
        if self._bare:
            yield from self._try(self._read_bare_calls())
        if self._wanted.answer and not self.calls and not (yield from self._try(self._read_calls())):
            return
        while True:
            marker = yield from self._read_text(syntax.beginnings, self._content)
            cursor.at -= len(marker)
            if not (yield from self._try(self._read_calls())):
                cursor.at += len(marker)
                self._content(marker)

    def _read_bare_calls(self) -> Reading[None]:
        """JSON at the start of an answer is a call only if it names a tool and gives it arguments."""
        if (yield from self._cursor.skip()) == self._bare:
            yield from self._syntax.read(self._cursor, self._calls, bare=True)

    def _read_calls(self) -> Reading[None]:
        yield from self._cursor.skip()
        yield from self._cursor.expect(*self._syntax.beginnings)
        yield from self._syntax.read(self._cursor, self._calls)

    def _try(self, reading: Reading[None]) -> Reading[bool]:
        """Whether it found a call. If not, it has read nothing."""
        cursor, before = self._cursor, self.calls
        cursor.mark()
        try:
            yield from reading
        except Malformed:
            pass
        except Ended:
            if not cursor.rewind():
                raise  # within a call
        cursor.rewind()
        if self.calls == before:
            return False
        self._content.keeps_first_space = False
        for ending in self._syntax.endings:
            cursor.mark()
            with suppress(Malformed):
                yield from cursor.skip(SPACE + "]}")  # models miscount these
                yield from cursor.expect(ending)
                cursor.commit()
            cursor.rewind()
        return True
