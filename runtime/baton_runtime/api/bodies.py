"""Parsing of JSON request bodies, within limits that keep one body from delaying other requests."""

import re
from itertools import accumulate
from typing import ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from baton_runtime.api.allowed_values import allowed_values
from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.openai.unsupported import UnsupportedFields, refuse_unsupported
from baton_runtime.protocol.messages import WorkerFeature

MAX_BODY_BYTES = 16 << 20
# Decoding holds the interpreter, and costs time and memory by the value rather than by the byte.
MAX_STRINGS = 100_000
MAX_CONTAINERS = 50_000
MAX_VALUES = 1_200_000
MAX_DEPTH = 100
MAX_DIGITS = 500  # in a row; an integer's cost grows with their square
SLICE_BYTES = 128 << 10  # other threads get the interpreter between these

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_DIGITS_ALIKE = bytes.maketrans(b"123456789", b"0" * 9)


class ImageInput(NamedTuple):
    """An image as a request gives it, in the field `param`."""

    url: str
    low_detail: bool
    param: str


class RequestBody(Struct, kw_only=True):
    """In every field, null means unset. A field that is not named is ignored."""

    # Fields that would change the answer and are not implemented, with the values that ask for nothing.
    unsupported: ClassVar[UnsupportedFields] = {}
    # A `model` that begins with one of these, and is no adapter's name, means the served model.
    alias_prefixes: ClassVar[tuple[str, ...]] = ()

    model: str | None = None

    @property
    def grammar_field(self) -> str | None:
        """The one that may need a grammar, if any does."""
        return None

    @property
    def is_costly(self) -> bool:
        """Whether planning it can take long although it is small."""
        return False

    @property
    def has_text(self) -> bool:
        """Whether planning it tokenizes or detokenizes, and so takes far longer than parsing it."""
        return True

    @property
    def worker_features(self) -> tuple[WorkerFeature, ...]:
        return ()

    @property
    def queue_priority(self) -> int:
        """Its order among its tenant's requests; lower goes first."""
        return 0

    @property
    def end_user(self) -> str:
        """The client's own name for whoever asks, if it gives one."""
        return ""

    @property
    def routing_key(self) -> bytes:
        """A digest of the client's name for prompts that start alike, if it gives one."""
        return b""

    @property
    def output_limit(self) -> int | None:
        """The most tokens that it asks for in an answer, if it says."""
        return None

    def image_inputs(self) -> list[ImageInput]:
        return []


B = TypeVar("B", bound=RequestBody)


def parse(body: bytes, kind: type[B]) -> B:
    """Raises nothing but `ApiError`. The JSON decoder itself refuses NaN and lone surrogates."""
    check_json_limits(body)
    try:
        refuse_unsupported(msgspec.json.decode(body, type=dict[str, msgspec.Raw]), kind.unsupported)
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _field_error(str(error), kind) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON in UTF-8: {error}", "invalid_json") from None


def check_json_limits(text: bytes) -> None:
    """Measures JSON with byte operations alone, before anything is built."""
    if len(text) <= MAX_DEPTH:
        return
    if excess := _excess(text):
        raise invalid(None, f"the body has more than {excess}", "too_many_values")


def _excess(text: bytes) -> str | None:
    quotes, commas, brackets, escape, tail = 0, 0, b"", b"", b""
    for start in range(0, len(text), SLICE_BYTES):
        stop_if_abandoned()
        part = escape + text[start : start + SLICE_BYTES]
        if b"\\" in part:  # a search for one byte is many times faster than for two
            part = part.replace(b"\\\\", b"")
            escape = b"\\" if part.endswith(b"\\") else b""
            part = part.replace(b'\\"', b"")
        runs = part.split(b'"')
        outside = b"".join(runs[quotes % 2 :: 2])  # of strings
        tail = tail[-MAX_DIGITS:] + outside.translate(_DIGITS_ALIKE)
        if (quotes := quotes + len(runs) - 1) > 2 * MAX_STRINGS:
            return f"{MAX_STRINGS:,} strings"
        if (commas := commas + outside.count(b",")) > MAX_VALUES:
            return f"{MAX_VALUES:,} values"
        if len(brackets := brackets + outside.translate(None, _NOT_BRACKETS)) > 2 * MAX_CONTAINERS:
            return f"{MAX_CONTAINERS:,} arrays and objects"
        if b"0" * (MAX_DIGITS + 1) in tail:
            return f"{MAX_DIGITS} digits in a number"
    depth = max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0)
    return f"{MAX_DEPTH} levels of nesting" if depth > MAX_DEPTH else None


def _field_error(complaint: str, kind: type[RequestBody]) -> ApiError:
    """msgspec's error, with its path as OpenAI's `param`."""
    match = re.search(r" - at (?:`key` in )?`\$\.([^`]+)`$", complaint)
    path = match[1].partition("[...]")[0] if match else None
    if missing := re.match(r"Object missing required field `(\w+)`", complaint):
        param = f"{path}.{missing[1]}" if path else missing[1]
        return invalid(param, f"`{param}` is required", "missing_required_parameter")
    fault = complaint[: match.start() if match else None][:200]
    if path and re.match("Invalid (enum )?value", fault) and (allowed := allowed_values(kind, path)):
        *others, last = map(repr, sorted(allowed))
        fault += f"; use {', '.join(others)} or {last}" if others else f"; use {last}"
    return invalid(path, f"`{path}` is invalid: {fault}" if path else f"the body is invalid: {fault}")
