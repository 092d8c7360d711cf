"""Draws the results. `python -m bench.chart` redraws the manual's chart from its table."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Any

from bench import tables
from bench.report import Report
from bench.tables import Table

_COLOURS = {"shmloader": "#0b6fc2", "stock": "#555"}
_BARS = {
    "Times stock": ("Over stock with as many workers", "#9cc7ec"),
    "Times stock's best": ("Over stock at its best", "#0b6fc2"),
}


def _pyplot() -> Any:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmloader"})
    from matplotlib import pyplot

    return pyplot


def draw_gains(table: Table, path: Path) -> None:
    """Draws the main table's gains as bars, and their spreads as whiskers."""
    header, *rows = table
    figure, axes = _pyplot().subplots(figsize=(8, 1.2 + 0.45 * len(rows)), layout="constrained")
    for shift, (column, (label, colour)) in zip((-0.2, 0.2), _BARS.items(), strict=True):
        cells = [row[header.index(column)] for row in rows]
        numbers = [list(map(float, re.findall(r"[\d.]+", cell))) for cell in cells]
        gains = [each[0] for each in numbers]
        whiskers = [[n[0] - min(n) for n in numbers], [max(n) - n[0] for n in numbers]]
        places = [place + shift for place in range(len(rows))]
        widths = [gain - 1 for gain in gains]  # Bars start at 1, so a loss points to the left.
        bars = axes.barh(places, widths, 0.4, 1, xerr=whiskers, label=label, color=colour)
        axes.bar_label(bars, [cell.split()[0] for cell in cells], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.02)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter("")
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(_BARS))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})


def redraw_docs() -> None:
    """Draws docs/performance.svg from the table in docs/performance.md."""
    page = Path(__file__).parents[1] / "docs" / "performance.md"
    table = next(table for table in tables.in_page(page) if {*_BARS} <= {*table[0]})
    draw_gains(table, page.with_suffix(".svg"))


def draw_sweep(report: Report, path: Path) -> None:
    """Batches a second by the number of workers, for each workload."""
    results = report.with_workers
    columns = min(len(results), 5)
    lines = math.ceil(len(results) / columns)
    figure = _pyplot().figure(figsize=(2.4 * columns + 1, 2.4 * lines + 0.6), layout="constrained")
    for place, (workload, rows) in enumerate(results.items(), 1):
        axes = figure.add_subplot(lines, columns, place)
        for name in ("shmloader", "stock"):
            rates = [1000 / row.ms for row in report.sweep(rows, name).values()]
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


if __name__ == "__main__":
    redraw_docs()
