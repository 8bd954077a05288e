"""`baton bench plot`."""

import json
import sys

import pytest

from baton_runtime.tools.bench.plot import draw
from baton_runtime.tools.bench.results import read_result


@pytest.fixture
def runs(server, command, tmp_path):
    """The second has neither a TPOT nor a goodput."""
    loads = {"a.json": "--concurrency 2 --ttft 1h", "b.json": "--rate 500 --output-tokens 1"}
    for name, load in loads.items():
        (tmp_path / name).write_text(command(f"{server.url} --requests 4 {load} --json").out)
    return [tmp_path / name for name in loads]


def test_the_bars_are_the_saved_figures(runs):
    a, b = map(read_result, runs)
    panels = draw(["a", "b"], [a, b]).axes
    bars = {axes.get_title("left"): [bar.get_width() for bar in axes.patches] for axes in panels}
    assert bars["Throughput, output tokens/s"] == [run.throughput.output_tokens_per_s for run in (a, b)]
    assert bars["Goodput, requests/s"] == [a.goodput.requests_per_s, 0]
    assert bars["TPOT, ms"] == [a.tpot_ms.p50, 0, a.tpot_ms.p95, 0, a.tpot_ms.p99, 0]
    assert panels[0].get_yticklabels()[1].get_text() == "b\nPoisson at 500/s, 1024 in, 1 out"


def test_the_command_writes_a_png(runs, command, tmp_path):
    command(f"plot {runs[0]} {runs[1]} --output {tmp_path}/runs.png")
    assert (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")


def test_another_image_format_is_refused(runs, command, tmp_path):
    assert ".png, .svg or .pdf" in command(f"plot {runs[0]} --output {tmp_path}/runs.pgf", status=1).err


def test_without_matplotlib_the_error_names_the_extra(runs, command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "baton-serving[plot]" in command(f"plot {runs[0]} --output {tmp_path}/runs.png", status=1).err


@pytest.mark.parametrize(
    ("text", "message"),
    [(json.dumps({"format_version": 2}), "has format_version 2"), ("Server  model", "is not the output of")],
)
def test_a_file_that_is_not_a_saved_run_is_named(command, tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    assert f"run.json {message}" in command(f"plot {tmp_path}/run.json", status=1).err
