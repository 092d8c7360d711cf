"""Draws the results."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from bench.report import Report
from bench.tables import Table

_COLOURS = {
    "shmloader": "#0b6fc2",
    "stock": "#555",
    "SPDL": "#e08a1e",
    "Grain": "#5aa469",
    "torchdata": "#bbb",
}


def _pyplot() -> Any:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmloader"})
    from matplotlib import pyplot

    return pyplot


def draw_bars(table: Table, axis_title: str, path: Path) -> None:
    """The table has a row for each workload, and a column of gains for each loader."""
    (_, *names), *rows = table
    figure, axes = _pyplot().subplots(figsize=(11, 3.8), layout="constrained")
    width = 0.86 / len(names)
    for place, name in enumerate(names):
        gains = [float(row[place + 1]) for row in rows]
        centres = [at + (place - (len(names) - 1) / 2) * width for at in range(len(gains))]
        bars = axes.bar(centres, gains, width, label=name, color=_COLOURS[name])
        labels = [f"{gain:.0f}" if gain >= 10 else f"{gain:.1f}" for gain in gains]
        axes.bar_label(bars, labels, fontsize=7)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.set_ylim(bottom=0.5)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_xticks(range(len(rows)), [row[0] for row in rows], fontsize=8)
    axes.set_ylabel(axis_title)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(names))
    figure.savefig(path, metadata={"Date": None})


def draw_sweep(report: Report, path: Path) -> None:
    """Batches a second by the number of workers, for each workload."""
    results = report.with_workers
    columns = min(len(results), 5)
    lines = math.ceil(len(results) / columns)
    figure = _pyplot().figure(figsize=(2.4 * columns + 1, 2.4 * lines + 0.6), layout="constrained")
    for place, (workload, rows) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        for name in ("shmloader", "stock"):
            rates = [1000 / ms for ms in report.sweep(rows, name).values()]
            axes.plot(list(map(str, report.counts)), rates, "o-", label=name, color=_COLOURS[name])
        axes.set_title(workload.name, fontsize=10)
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel("Workers")
    figure.supylabel("Batches a second")
    figure.legend(
        *axes.get_legend_handles_labels(), frameon=False, loc="outside upper center", ncols=2
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
