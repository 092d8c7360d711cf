"""Draws throughput as a multiple of stock's."""

from __future__ import annotations

from pathlib import Path

from bench.report import Results

_COLOURS = {
    "shmloader": "#0b6fc2",
    "shmloader, no workers": "#7db8e8",
    "stock, no workers": "#555",
    "SPDL": "#e08a1e",
    "Grain": "#5aa469",
    "torchdata": "#bbb",
}


def draw(results: Results, axis_title: str, path: Path) -> None:
    import matplotlib

    matplotlib.use("svg")
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmloader"})
    from matplotlib import pyplot

    names = [name for name in _COLOURS if all(name in rows for rows in results.values())]
    figure, axes = pyplot.subplots(figsize=(11, 3.8), layout="constrained")
    width = 0.86 / max(len(names), 2)
    for place, name in enumerate(names):
        gains = [rows["stock"].ms / rows[name].ms for rows in results.values()]
        centres = [at + (place - (len(names) - 1) / 2) * width for at in range(len(gains))]
        bars = axes.bar(centres, gains, width, label=name, color=_COLOURS[name])
        labels = [f"{gain:.0f}" if gain >= 10 else f"{gain:.1f}" for gain in gains]
        axes.bar_label(bars, labels, fontsize=6 if len(names) > 2 else 9)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log")
    axes.set_ylim(bottom=0.5)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.set_xticks(range(len(results)), [workload.name for workload in results], fontsize=8)
    axes.set_ylabel(axis_title)
    axes.spines[["top", "right"]].set_visible(False)
    if len(names) > 1:
        figure.legend(frameon=False, loc="outside upper center", ncols=len(names))
    figure.savefig(path, metadata={"Date": None})
