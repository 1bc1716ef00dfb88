"""Summaries as a chart: a dot per case and a bar to each row's geometric mean."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from moeroute.bench.report import machine_line, times, titled
from moeroute.bench.results import Summary


def draw(summaries: Sequence[Summary], machine: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 1.6 + 0.4 * len(summaries)), dpi=130, layout="constrained")
    axes = figure.subplots()
    labels = []
    for place, summary in enumerate(summaries):
        axes.barh(place, summary.mean - 1, 0.6, left=1, color="#9cc3e6" if summary.mean >= 1 else "#f0a58f")
        axes.plot(summary.ratios, [place] * len(summary.ratios), "o", color="#1f3b57", markersize=3, alpha=0.6)
        axes.text(1.01, place, times(summary.mean), transform=axes.get_yaxis_transform(), va="center", weight="bold")
        against = summary.against
        labels.append(titled(summary.title, summary.mode) + (f", against {against}" if against else ""))
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel("Speed-up over the fastest peer: each case, and the geometric mean")
    figure.supxlabel(textwrap.fill(machine_line(machine), 150), fontsize=7, color="gray", parse_math=False)
    figure.savefig(path)
