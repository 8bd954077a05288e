"""From the text of one answer to its events."""

import re
from contextlib import suppress
from typing import Literal

from baton_runtime.api.formats.cursor import SPACE, Cursor, Ended, Malformed, Reading, discard
from baton_runtime.api.formats.events import Content, Event, Thinking
from baton_runtime.api.formats.syntax import Calls, Syntax
from baton_runtime.api.formats.wanted import Regex, Wanted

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
    """However a text is cut into pieces, its events join to the same answer."""

    def __init__(self, wanted: Wanted, syntax: Syntax, thought: Thought, constrained: bool) -> None:
        self._wanted, self._syntax = wanted, syntax
        # Under a grammar, what lacks an opener was not held to a tool's schema.
        self._bare = syntax.bare if syntax.usually_bare or not constrained else ""
        self._cursor = Cursor()
        self._events: list[Event] = []
        self._calls = Calls(wanted.tools, self._events)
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
        with self._cursor.held() as start:
            with suppress(Ended):
                yield from self._cursor.skip()
                if (yield from self._cursor.accept(*markers)):
                    return True
            self._cursor.at = start
            return False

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
        syntax = self._syntax
        if not (yield from self._read_bare_calls()) and self._wanted.answer:
            if not (yield from self._comes(*syntax.openers)):
                return
            yield from self._read_calls()
        while True:
            if (yield from self._read_text(syntax.markers, self._content)) in syntax.openers:
                yield from self._read_calls()

    def _read_calls(self) -> Reading[None]:
        cursor, syntax = self._cursor, self._syntax
        with cursor.held() as start:
            if not re.match(syntax.head, (yield from cursor.skip(syntax.padding))):
                # With a closer this was meant as a call. Without one, it is prose that mentions the opener.
                with suppress(Ended):
                    if (yield from cursor.until(syntax.markers, discard)) not in syntax.openers:
                        return (yield from self._skip_rest_of_call())
                cursor.at = start
                return
        self._content.keeps_first_space = False
        try:
            yield from syntax.read(cursor, self._calls)
        except Malformed:
            yield from self._skip_rest_of_call()
        else:
            if syntax.closers:
                yield from self._skip_rest_of_call()

    def _skip_rest_of_call(self) -> Reading[None]:
        yield from self._cursor.until(self._syntax.openers + self._syntax.closers, discard)

    def _read_bare_calls(self) -> Reading[bool]:
        """JSON at the start of an answer is a call only if it names a tool and gives it arguments."""
        cursor = self._cursor
        with cursor.held() as start:
            try:
                if self._bare and (yield from cursor.skip()) == self._bare:
                    yield from self._syntax.read(cursor, self._calls, bare=True)
            except Malformed:
                if self.calls:
                    yield from self._skip_rest_of_call()
            except Ended:
                name = re.search(r'"name"\s*:\s*"([^"]*)', cursor.text[start:])
                cut_call = name and any(tool.startswith(name[1]) for tool in self._calls.tools)
                if self.calls or cut_call or self._wanted.must_call:
                    raise
            if not self.calls:
                cursor.at = start
        self._content.keeps_first_space = not self.calls
        return bool(self.calls)
