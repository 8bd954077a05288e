"""A builder of grammars in llguidance's Lark syntax. A user's text enters a grammar only through it."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

# All whitespace is bounded: a model that wants to write something else would fill its answer with it.
_SPACE = r"[ \t]{1,2}|\n[ \t]{0,40}"
GAP = f"/{_SPACE}/?"
MAX_GRAMMAR_CHARACTERS = 2 << 20

_ANYTHING = "(?s:.*)"


class GrammarTooLarge(Exception):
    pass


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    """`\\d` and `\\w` are ASCII, as in JSON Schema. Two slashes in a row would begin a comment."""
    return f"/{regex_to_lark(pattern, 'dw')}/" if pattern else '""'


def _any_of(texts: Sequence[str]) -> str:
    return "(?:" + "|".join(re.sub(r"[|/]", r"\\\g<0>", text) for text in texts) + ")"


class LarkBuilder:
    """`tokens` has the ids of the markers that are single tokens. No text or regex matches such a token."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens = tokens
        self._names: dict[tuple[str, str], str] = {}
        self._size = 0

    def finished(self, start: str) -> str:
        lines = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        return "\n".join([f"start: {start}", *lines])

    def rule(self, body: str) -> str:
        return self._define("rule", "", body)

    def json(self, schema: dict[str, Any], lenient: bool) -> str:
        options = {"whitespace_pattern": _SPACE, "lenient": lenient}
        return self.rule(
            "%json "
            + json.dumps({**schema, "x-guidance": options}, separators=(",", ":"), ensure_ascii=False)
        )

    def marker(self, text: str) -> str:
        return f"<[{self._tokens[text]}]>" if text in self._tokens else literal(text)

    def text(self, without: Sequence[str], not_first: str = "") -> str:
        """Free text that does not spell out these markers, nor has `not_first` as its first mark."""
        body = f"/{_ANYTHING}/ & ~/{_ANYTHING}{_any_of(without)}{_ANYTHING}/"
        if not_first:
            body += rf" & ~/[ \t\r\n]*\{not_first}{_ANYTHING}/"
        return self._define("TEXT", "", body)

    def text_through(self, without: Sequence[str], marker: str, not_first: str = "") -> str:
        """The same, and then `marker`, which is one of `without`."""
        text = self.text(without, not_first)
        if marker in self._tokens:
            return f"{text} {self.marker(marker)}"
        # The lexer never steps back, so the text and a marker of several tokens must be one lexeme.
        return self._define("rule", "[lazy]", f"{text} {literal(marker)}")

    def _define(self, kind: str, options: str, body: str) -> str:
        if (options, body) not in self._names:
            self._size += len(body)
            if self._size > MAX_GRAMMAR_CHARACTERS:
                raise GrammarTooLarge
            self._names[options, body] = f"{kind}_{len(self._names)}"
        return self._names[options, body]
