"""The plot of load, replicas and attainment over time."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from baton_operator.cli.simulate.costs import HARDWARE
from baton_operator.cli.simulate.replay import ReplayOutcome, Scenario
from baton_operator.cli.simulate.summary import TITLES

_BINS = 120
_STYLES = {"baton": ("#08519c", "-", 2.2), "static": ("#737373", ":", 1.5), "hpa": ("#e6550d", "--", 1.5)}


def plot(scenario: Scenario, outcomes: Mapping[str, ReplayOutcome], path: Path) -> None:
    end = scenario.seconds / 60
    edges = np.linspace(0, end, _BINS + 1)
    at, prompts, outputs = np.array([request[:3] for request in scenario.requests]).T
    arrived = np.histogram(at / 60, edges)[0]
    picture = Figure(figsize=(10, 9), layout="constrained")
    load, prefill, decode, attained = panels = picture.subplots(4, sharex=True)
    targets = scenario.spec.autoscaling
    picture.suptitle(f"Simulated: {HARDWARE} for each replica; ttft {targets.ttft}, tpot {targets.tpot}")

    for label, tokens, colour in ("Prompt", prompts, "#74c476"), ("Output", outputs, "#00441b"):
        rate = np.histogram(at / 60, edges, weights=tokens)[0] / (60 * edges[1])
        load.stairs(rate / 1000, edges, fill=True, color=colour, label=label)
    load.legend(frameon=False, ncols=2, loc="lower right", bbox_to_anchor=(1, 0.97))
    for name, outcome in outcomes.items():
        colour, dashes, width = _STYLES[name]
        style = {"color": colour, "linestyle": dashes, "linewidth": width}
        times, *counts = np.array([*outcome.pods, (scenario.seconds, *outcome.pods[-1][1:])]).T
        for axes, count in zip((prefill, decode), counts, strict=True):
            axes.step(times / 60, count, where="post", **style)
        missed = np.histogram(np.array(outcome.missed_at) / 60, edges)[0]
        share = np.where(arrived, 100 - 100 * missed / np.maximum(arrived, 1), np.nan)
        label = f"{TITLES[name]}: {outcome.attainment:.2%}, {outcome.gpu_seconds / 3600:.2f} GPU-hours"
        attained.plot((edges[1:] + edges[:-1]) / 2, share, label=label, **style)

    titles = "Load, 1,000 tokens/s", "Prefill replicas", "Decode replicas", "Within both targets, %"
    for axes, title in zip(panels, titles, strict=True):
        axes.set_title(title, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in prefill, decode:
        axes.set_ylim(0, max(1, axes.get_ylim()[1]) + 0.2)
        axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))
    attained.set(xlim=(0, end), ylim=(min(90, attained.get_ylim()[0]), 100.5), xlabel="Minutes")
    picture.legend(*attained.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    picture.savefig(path, dpi=110, format=path.suffix[1:] or "png")
