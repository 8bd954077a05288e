"""Request traces in Azure's CSV format and Mooncake's JSON Lines format."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

BLOCK_TOKENS = 512  # what one of Mooncake's hash ids stands for
MAX_TOKENS = 100_000_000  # beyond any context, so a larger count is some other column's value

_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_FORMATS = f"a trace is CSV with the columns {', '.join(_COLUMNS)}, or has a JSON object on each line"


class TraceError(Exception):
    """A trace cannot be read. The message names the file, and the line if one is at fault."""


class TraceRequest(NamedTuple):
    at: float  # seconds from the start
    prompt_tokens: int
    output_tokens: int
    blocks: tuple[int, ...] = ()  # ids of the prompt's leading blocks; equal ids hold equal tokens


class _MooncakeRow(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    input_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
    hash_ids: tuple[int, ...] = ()


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests in order of time, the first at 0. The content decides the format, not the name."""
    lines = _lines(path)
    parse, rows = _recognise(path, lines)
    requests = []
    for number, line in rows:
        try:
            requests.append(parse(line))
        except (ValueError, csv.Error) as error:
            raise TraceError(f"{path}, line {number}: {error}") from None
    if not requests:
        raise TraceError(f"{path} has a header but no requests")
    requests.sort(key=lambda request: request.at)
    start = requests[0].at
    return [request._replace(at=round(request.at - start, 6)) for request in requests]


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines, less comments and empty rows."""
    try:
        with path.open("rb") as file:
            # Peeked at, not read, so that a pipe works too.
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(file, "utf-16" if wide else "utf-8", errors="replace")
            for number, raw in enumerate(text, 1):
                line = raw.lstrip("\ufeff").rstrip("\n")  # joined files have a mark in the middle
                if line.strip(' \t,;"\x1a') and not line.lstrip().startswith("#"):
                    yield number, line
    except OSError as error:
        raise TraceError(f"cannot read {path}: {error.strerror}") from None


def _recognise(
    path: Path, lines: Iterator[tuple[int, str]]
) -> tuple[Callable[[str], TraceRequest], Iterator[tuple[int, str]]]:
    """The parser for the file's rows, and those rows. A title above a CSV header is passed over."""
    if (first := next(lines, None)) is None:
        raise TraceError(f"{path} is empty; {_FORMATS}")
    lines = itertools.chain([first], lines)
    if first[1].lstrip().startswith("{"):
        return _mooncake_row, lines
    for _, header in itertools.islice(lines, 10):
        for delimiter in ",;\t":
            names = [re.sub("[^a-z]", "", cell.lower()) for cell in header.split(delimiter)]
            if all(names.count(column.lower()) == 1 for column in _COLUMNS):
                return _azure_parser(names, delimiter), (row for row in lines if row[1] != header)
    raise TraceError(f"{path}, line {first[0]}: found {first[1][:80]!r}, but {_FORMATS}")


def _mooncake_row(line: str) -> TraceRequest:
    try:
        row = msgspec.json.decode(line, type=_MooncakeRow, strict=False)
    except msgspec.DecodeError as error:
        raise ValueError(f"{error}, in {line[:120]!r}") from None
    whole, rest = divmod(row.input_length, BLOCK_TOKENS)
    if len(row.hash_ids) not in (0, whole, whole + bool(rest)):
        raise ValueError(
            f"{len(row.hash_ids)} hash_ids do not fit an input_length of {row.input_length}; "
            f"each stands for {BLOCK_TOKENS} tokens"
        )
    return TraceRequest(row.timestamp / 1000, row.input_length, row.output_length, row.hash_ids)


def _azure_parser(names: list[str], delimiter: str) -> Callable[[str], TraceRequest]:
    places = [names.index(column.lower()) for column in _COLUMNS]
    width = max(place for place, name in enumerate(names) if name) + 1

    def parse(line: str) -> TraceRequest:
        cells = [
            cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        # A surplus cell may be the second half of 1,024.
        if len(cells) <= max(places) or any(cells[width:]):
            raise ValueError(f"the header has {width} columns, but {line[:120]!r} has {len(cells)}")
        moment, prompt, output = (cells[place] for place in places)
        return TraceRequest(_moment(moment), _count(_COLUMNS[1], prompt), _count(_COLUMNS[2], output))

    return parse


def _moment(text: str) -> float:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        moment = None
    # A spreadsheet may drop the seconds, which would turn each minute into one burst.
    if moment is None or not re.search(r"[ T]\d\d:\d\d:\d\d", text):
        raise ValueError(f"TIMESTAMP is {text!r}; write it as 2023-11-16 18:15:46.68")
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _count(column: str, text: str) -> int:
    # Data frames write 374.0, but 1.000 is a thousand in much of the world.
    match = re.fullmatch(r"([0-9]+)([.,]00?)?", text)
    if not match or int(match[1]) > MAX_TOKENS:
        raise ValueError(f"{column} is {text!r}; write a count of tokens in plain digits, such as 1024")
    return int(match[1])
