"""Refusing a schema or a regex before a worker meets it."""

import json
import re
from functools import cache, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.formats.lark import Lark, regex
from baton_runtime.api.formats.wanted import Regex, Schema

MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_REGEX_CHARACTERS = 16 << 10

_LIMITS = LLParserLimits(verbose_errors=False)


def check(answer: Schema | Regex) -> None:
    lark = Lark({})
    if isinstance(answer, Regex):
        if len(answer.pattern) > MAX_REGEX_CHARACTERS:
            raise refusal(answer.param, f"it has more than {MAX_REGEX_CHARACTERS:,} characters")
        if (len(answer.pattern) - len(answer.pattern.rstrip("\\"))) % 2:
            raise refusal(answer.param, "it ends in a backslash")
        start = regex(answer.pattern)
    else:
        if len(json.dumps(answer.schema, separators=(",", ":"))) > MAX_SCHEMA_CHARACTERS:
            raise refusal(answer.param, f"it has more than {MAX_SCHEMA_CHARACTERS:,} characters")
        start = lark.json(answer.schema, answer.lenient)
    if fault := _fault_at_start(lark.finished(start)):
        raise refusal(answer.param, fault)


def check_whole(grammar: str, param: str) -> None:
    """Parts that are each within llguidance's limits may exceed them together."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    if failed:
        raise refusal(param, _plain(messages[0]))


def refusal(param: str, reason: str) -> ApiError:
    return invalid(param, f"`{param}` cannot be enforced: {reason}", "invalid_schema")


@cache
def _bytes() -> LLTokenizer:
    return LLTokenizer("byte")


@lru_cache(256)
def _fault_at_start(grammar: str) -> str:
    matcher = LLMatcher(_bytes(), grammar, log_level=0, limits=_LIMITS)
    if matcher.is_error():
        return _plain(matcher.get_error())
    matcher.compute_bitmask()
    if matcher.is_error():
        return "nothing matches it" if "NoExtension" in matcher.get_error() else _plain(matcher.get_error())
    return ""


def _plain(message: str) -> str:
    """Without the place in the grammar, which the user never saw."""
    message = re.split(r"\n +\d+ \| ", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    return " ".join(message.split())[:400]
