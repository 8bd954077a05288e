"""Request traces in Azure's CSV format and Mooncake's JSON Lines format."""

import csv
import itertools
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

BLOCK_TOKENS = 512  # what one of Mooncake's hash ids stands for
MAX_TOKENS = 100_000_000  # beyond any context, so a larger count is some other column's value

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_FORMATS = f"a trace is CSV with the header {','.join(_COLUMNS)}, or has a JSON object on each line"

_TokenCount = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class TraceError(Exception):
    """A trace cannot be read. The message names the file, and the line if one is at fault."""


class TraceRequest(NamedTuple):
    at: float  # seconds from the start
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # ids of the prompt's leading blocks; equal ids hold equal tokens


class _AzureRow(msgspec.Struct):
    TIMESTAMP: str  # decoded apart, since a lax decoder would take a bare number for seconds
    ContextTokens: _TokenCount
    GeneratedTokens: _TokenCount


class _MooncakeRow(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]  # in ms
    input_length: _TokenCount
    output_length: _TokenCount
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests in order of time, the first at 0. The content decides the format, not the name."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            requests = _parse(path, file)
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None
    if not requests:
        raise TraceError(f"{path} has no requests; {_FORMATS}")
    requests.sort(key=lambda request: request.at)
    start = requests[0].at
    return [request._replace(at=round(request.at - start, 6)) for request in requests]


def _parse(path: Path, file: Iterable[str]) -> list[TraceRequest]:
    number, line = 0, ""  # the last that was read

    def filled_lines() -> Iterator[str]:
        nonlocal number, line
        for text in file:
            number, line = number + 1, text.strip()
            if line:
                yield line

    try:
        if (first := next(lines := filled_lines(), None)) is None:
            return []
        read = _mooncake_requests if first.startswith("{") else _azure_requests
        return list(read(itertools.chain([first], lines)))
    except UnicodeDecodeError as error:
        raise TraceError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    except (ValueError, csv.Error, msgspec.DecodeError) as error:
        raise TraceError(f"{path}, line {number}: {error}, in {line[:120]!r}") from None


def _azure_requests(lines: Iterable[str]) -> Iterator[TraceRequest]:
    reader = csv.DictReader(lines, skipinitialspace=True)
    if not set(_COLUMNS) <= set(reader.fieldnames or ()):
        raise ValueError(f"{_FORMATS}; a column is missing")
    for cells in reader:
        if None in cells:  # a surplus cell may be the second half of 1,024
            raise ValueError("there are more cells than the header has")
        row = msgspec.convert(cells, _AzureRow, strict=False)
        moment = msgspec.convert(row.TIMESTAMP, datetime)
        at = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        yield TraceRequest(at, row.ContextTokens, row.GeneratedTokens)


def _mooncake_requests(lines: Iterable[str]) -> Iterator[TraceRequest]:
    for line in lines:
        row = msgspec.json.decode(line, type=_MooncakeRow, strict=False)
        whole, rest = divmod(row.input_length, BLOCK_TOKENS)
        if len(row.hash_ids) not in (0, whole, whole + bool(rest)):
            raise ValueError(
                f"{len(row.hash_ids)} hash_ids do not fit an input_length of {row.input_length} "
                f"at {BLOCK_TOKENS} tokens each"
            )
        yield TraceRequest(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids)
