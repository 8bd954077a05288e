"""Refusing a schema or a regex before a worker meets it."""

import json
import re
from functools import lru_cache

from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.formats.lark import Lark, regex
from baton_runtime.api.formats.schemas import endless_references, objects
from baton_runtime.api.formats.trial import fault_of
from baton_runtime.api.formats.wanted import Regex, Schema

MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_NESTING = 100  # llguidance's JSON parser stops at 128
MAX_REGEX_CHARACTERS = 16 << 10
CACHED_CHARACTERS = 32 << 10  # the verdict on a longer grammar is not kept


def check(answer: Schema | Regex) -> None:
    if reason := _regex_fault(answer.pattern) if isinstance(answer, Regex) else _schema_fault(answer):
        raise refusal(answer.param, reason)


def check_whole(grammar: str, param: str) -> None:
    """Parts that are each within the limits may exceed them together."""
    if reason := _fault(grammar, has_tokens=True):
        raise refusal(param, reason)


def refusal(param: str, reason: str) -> ApiError:
    return invalid(param, f"`{param}` cannot be enforced: {reason}", "invalid_schema")


def _regex_fault(pattern: str) -> str:
    if len(pattern) > MAX_REGEX_CHARACTERS:
        return f"it has more than {MAX_REGEX_CHARACTERS:,} characters"
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:  # which `regex` would drop without a word
        return "it ends in a backslash"
    return _fault(Lark({}).finished(regex(pattern)), has_tokens=False)


def _schema_fault(answer: Schema) -> str:
    try:
        size = len(json.dumps(answer.schema, separators=(",", ":"), ensure_ascii=False))
    except RecursionError:
        return f"it has more than {MAX_NESTING} levels of nesting"
    if size > MAX_SCHEMA_CHARACTERS:
        return f"it has more than {MAX_SCHEMA_CHARACTERS:,} characters"
    if any(depth >= MAX_NESTING for _, depth in objects(answer.schema)):
        return f"it has more than {MAX_NESTING} levels of nesting"
    lark = Lark({})
    if reason := _fault(lark.finished(lark.json(answer.schema, answer.lenient)), has_tokens=False):
        return reason
    # llguidance takes these, and the answer would nest until it is cut off.
    endless = endless_references(answer.schema)
    return f"nothing matches {min(endless)[:200]!r}, which always contains itself" if endless else ""


_remembered = lru_cache(1024)(fault_of)


def _fault(grammar: str, *, has_tokens: bool) -> str:
    """In words for the user, who never saw the grammar."""
    message = (_remembered if len(grammar) <= CACHED_CHARACTERS else fault_of)(grammar, has_tokens=has_tokens)
    if message.startswith("NoExtension"):
        return "nothing matches it"
    if message.startswith("panic"):
        return "it is too complex to compile"
    message = re.split(r"\n +\d+ \| ", message)[0]
    message = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", message)
    message = re.sub(r"Enable 'coerce_one_of'.*", "Use anyOf if the choices can overlap", message)
    message = " ".join(message.split())
    return message if len(message) <= 400 else f"{message[:200]} ... {message[-200:]}"
