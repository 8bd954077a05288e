"""The constraints that a grammar can put on a text: a JSON schema or a regex."""

from typing import Any

from msgspec import Struct


class SchemaConstraint(Struct, frozen=True):
    """`json_object` is the schema `{"type": "object"}`."""

    schema: dict[str, Any]
    param: str = "response_format"  # what an error names
    lenient: bool = False  # for `strict: false`: a keyword that cannot be enforced is no error


class RegexConstraint(Struct, frozen=True):
    pattern: str
    param: str = "regex"
