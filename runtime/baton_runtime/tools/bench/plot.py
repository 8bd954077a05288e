"""A plot that compares saved runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from baton_runtime.tools.bench.results import BenchResult, ResultError, read_result
from baton_runtime.tools.bench.table import describe_load, describe_targets, figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PERCENTILES = {"p50": "#9ecae1", "p95": "#4292c6", "p99": "#08306b"}
_RATE_COLOUR = "#41ab5d"


def plot(paths: Sequence[Path], output: Path) -> None:
    names = [path.stem for path in paths]
    if len(set(names)) < len(names):
        names = [str(path.with_suffix("")) for path in paths]
    if (kind := output.suffix[1:].lower() or "png") not in ("png", "svg", "pdf"):
        raise ResultError(f"cannot write {output}: the name must end in .png, .svg or .pdf")
    figure = draw(names, [read_result(path) for path in paths])
    try:
        figure.savefig(output, dpi=130, format=kind)
    except (OSError, ValueError) as error:
        raise ResultError(f"cannot write {output}: {getattr(error, 'strerror', error)}") from None


def draw(names: Sequence[str], results: Sequence[BenchResult]) -> "Figure":
    """A row for each run, and a panel for each figure."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ResultError(
            "plotting needs matplotlib, from the `plot` extra: pip install 'baton-serving[plot]'"
        ) from None

    rates: dict[str, list[float | None]] = {
        "Throughput, output tokens/s": [result.throughput.output_tokens_per_s for result in results]
    }
    if any(result.goodput for result in results):
        rates["Goodput, requests/s"] = [r.goodput.requests_per_s if r.goodput else None for r in results]
    latencies = {
        "TTFT, ms": [result.ttft_ms for result in results],
        "TPOT, ms": [result.tpot_ms for result in results],
        "End to end, ms": [result.e2e_ms for result in results],
    }
    columns = len(rates) + len(latencies)
    figure = Figure(figsize=(3 + 2.4 * columns, 1.2 + 0.8 * len(results)), layout="constrained")
    panels = dict(zip([*rates, *latencies], figure.subplots(1, columns, sharey=True), strict=True))
    for title, values in rates.items():
        _bars(panels[title], values, 0, 0.5, _RATE_COLOUR)
    for title, rows in latencies.items():
        for position, (name, colour) in enumerate(_PERCENTILES.items(), -1):
            values = [getattr(row, name) if row else None for row in rows]
            _bars(panels[title], values, 0.27 * position, 0.25, colour, name)
    for title, axes in panels.items():
        axes.set_title(title, fontsize=10, loc="left")
        axes.margins(x=0.25)
        axes.set_xticks([])
        axes.tick_params(left=False)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    first = figure.axes[0]
    first.set_yticks(range(len(results)), list(map(_label, names, results)), fontsize=9, parse_math=False)
    first.set_ylim(len(results) - 0.5, -0.5)
    figure.legend(
        *figure.axes[-1].get_legend_handles_labels(), loc="outside lower right", ncols=3, frameon=False
    )
    return figure


def _bars(
    axes: "Axes", values: Sequence[float | None], offset: float, height: float, colour: str, name: str = ""
) -> None:
    positions = [row + offset for row in range(len(values))]
    bars = axes.barh(positions, [value or 0 for value in values], height, color=colour, label=name)
    axes.bar_label(bars, ["" if value is None else figure(value) for value in values], padding=3, fontsize=8)


def _label(name: str, result: BenchResult) -> str:
    """Says what would make a comparison unfair: another load, other targets, or missing requests."""
    faults = [f"{result.requests.failed:,} failed"] * bool(result.requests.failed)
    faults += ["interrupted"] * result.interrupted
    title = f"{name} ({', '.join(faults)})" if faults else name
    return "\n".join(filter(None, [title, describe_load(result.settings), describe_targets(result.settings)]))
