"""Today's code reads what release 0.1.0 sent and stored, and loses none of it."""

import json

import msgspec
import pytest

from baton_runtime.kernels import tuning_tables
from baton_runtime.kernels.moe.tiles import ExpertShape
from baton_runtime.load import RouterReport
from baton_runtime.protocol.frames import decode, encode
from baton_runtime.protocol.worker_info import TokenizerFiles, WorkerInfo
from baton_runtime.tools.bench.results import as_json, read_result
from tests.support.paths import FIXTURES

RELEASED = FIXTURES / "released"
FRAMES = json.loads((RELEASED / "messages.json").read_text())


def assert_kept(old, new, path="$"):
    """`new` may have further keys, and further items where a struct travels as an array."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{path}.{key} is lost"
            assert_kept(value, new[key], f"{path}.{key}")
    elif isinstance(old, list):
        assert len(old) <= len(new), path
        for index, value in enumerate(old):
            assert_kept(value, new[index], f"{path}[{index}]")
    else:
        assert old == new, path


@pytest.mark.parametrize("tag", FRAMES)
def test_a_message_keeps_its_tag_and_every_field(tag):
    for frame in map(bytes.fromhex, FRAMES[tag]):
        again = encode(*decode(frame))
        assert_kept(msgspec.msgpack.decode(frame), msgspec.msgpack.decode(again))


@pytest.mark.parametrize(
    ("route", "struct"), [("bootstrap", WorkerInfo), ("tokenizer", TokenizerFiles), ("load", RouterReport)]
)
def test_a_json_body_between_pods_keeps_every_field(route, struct):
    for body in (RELEASED / f"{route}.jsonl").read_bytes().splitlines():
        again = msgspec.json.encode(msgspec.json.decode(body, type=struct))
        assert_kept(json.loads(body), json.loads(again))


def test_a_tuning_table_is_found_and_read_whole(monkeypatch):
    monkeypatch.setenv("BATON_TUNING_DIR", str(RELEASED))
    (path,) = RELEASED.glob("experts-*.json")
    stored = json.loads(path.read_text())
    shape = msgspec.convert(stored["shape"], ExpertShape)
    table = tuning_tables.read_table(stored["card"], stored["dtype"], shape)
    assert table
    assert_kept(stored, json.loads(msgspec.json.encode(table)))


def test_a_bench_run_is_read_whole():
    path = RELEASED / "bench.json"
    assert_kept(json.loads(path.read_text()), json.loads(as_json(read_result(path))))
