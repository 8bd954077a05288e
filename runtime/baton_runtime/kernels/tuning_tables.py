"""Tuning tables: the MoE tiles that `baton tune` measured for one shape, type and GPU."""

import logging
import os
import re
from pathlib import Path

import msgspec
from msgspec import Struct

from baton_runtime.kernels.moe.tiles import ExpertShape, MoETiles
from baton_runtime.kernels.sizes import Size

log = logging.getLogger(__name__)

FOLDER_ENV = "BATON_TUNING_DIR"
VERSION = 1  # raised only if an older Baton would misread a table; it ignores fields that it does not know


class TuningRow(MoETiles, frozen=True, kw_only=True):
    tokens: Size  # a power of two, for the steps that round up to it
    microseconds: float | None = None  # of a layer, as measured


class TuningTable(Struct, frozen=True, kw_only=True):
    version: int
    card: str
    dtype: str
    shape: ExpertShape
    triton: str | None = None
    rows: list[TuningRow]


class _TableVersion(Struct):
    version: int


def table_path(card: str, dtype: str, shape: ExpertShape) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    sizes = f"e{shape.experts}-k{shape.top_k}-h{shape.hidden}-w{shape.width}-s{shape.shared_width}"
    name = f"experts-{re.sub('[^a-z0-9]+', '-', card.lower())}-{dtype}-{sizes}.json"
    return Path(os.environ.get(FOLDER_ENV) or cache / "baton" / "tuning") / name


def write_table(table: TuningTable) -> Path:
    """Workers may be reading the folder, so the file appears whole."""
    path = table_path(table.card, table.dtype, table.shape)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.urandom(4).hex()}")
    temporary.write_bytes(msgspec.json.format(msgspec.json.encode(table)) + b"\n")
    return temporary.replace(path)


def read_table(card: str, dtype: str, shape: ExpertShape) -> TuningTable | None:
    """A table only adds speed, so a bad one is reported and the worker starts without it."""
    path = table_path(card, dtype, shape)
    try:
        text = path.read_bytes()
        if (version := msgspec.json.decode(text, type=_TableVersion).version) != VERSION:
            raise ValueError(f"it has version {version}, and this Baton reads {VERSION}")
        table = msgspec.json.decode(text, type=TuningTable)
        if (table.card, table.dtype, table.shape) != (card, dtype, shape):
            raise ValueError(f"it is for {table.shape} in {table.dtype} on {table.card}")
    except FileNotFoundError:
        log.info("the experts run with default tiles; `baton tune` would write %s", path)
        return None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        log.warning("ignoring the tuning table %s: %s", path, error)
        return None
    log.info("the experts run with the tiles of %s", path)
    return table
