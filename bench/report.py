"""Gathers the results into a table and a chart, and says which targets were missed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.loaders import PEERS
from bench.workloads import Workload


@dataclass(frozen=True)
class Row:
    ms: float
    cpu_ms: float
    first_batch_ms: float
    pss_mib: float
    descriptors: int


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


class Report:
    def __init__(self) -> None:
        self.rows: dict[Workload, dict[str, Row]] = defaultdict(dict)
        self.floors: dict[Workload, float] = {}
        self._scenarios: list[list[str]] = []

    def scenario(self, what: str, ours: float, reference: float, unit: str, most: float) -> None:
        """The target is that `ours` is at most `most` times `reference`."""
        ratio = ours / reference
        verdict = f"{most:.3g} {'met' if ratio <= most else 'MISSED'}"
        figures = [f"{_figure(value)} {unit}" for value in (ours, reference)]
        self._scenarios.append([what, *figures, f"{ratio:.2f}", verdict])

    def lines(self) -> Iterator[str]:
        if self.rows:
            yield from _table(list(self._throughput()))
            yield ""
            yield from self._misses()
        if self._scenarios:
            yield ""
            header = ["Scenario, and what it is compared with", "Ours", "That", "Ratio", "Target"]
            yield from _table([header, *self._scenarios])

    def _throughput(self) -> Iterator[list[str]]:
        yield [
            *("Workload", "Loader", "ms a batch", "Times stock", "Consumer CPU ms"),
            *("First batch ms", "Peak PSS MiB", "Peak descriptors"),
        ]
        for workload, rows in self.rows.items():
            stock_ms = rows["stock"].ms
            for position, (name, row) in enumerate(rows.items()):
                figures = (row.ms, stock_ms / row.ms, row.cpu_ms, row.first_batch_ms, row.pss_mib)
                title = "" if position else workload.name
                yield [title, name, *map(_figure, figures), str(row.descriptors)]
            if floor := self.floors.get(workload):
                yield ["", "floor", _figure(floor), _figure(stock_ms / floor), *[""] * 4]

    def _misses(self) -> Iterator[str]:
        for workload, rows in self.rows.items():
            ours, stock = rows["shmloader"], rows["stock"]
            # Each is a measured ratio and the least that it should be.
            targets = {
                "times stock's throughput": (stock.ms / ours.ms, workload.target),
                "times less consumer CPU than stock": (stock.cpu_ms / ours.cpu_ms, 10),
                "stock's PSS over ours": (stock.pss_mib / ours.pss_mib, 1 / 1.25),
            }
            if peers := [rows[name].ms for name in PEERS if name in rows]:
                least = 1 if workload.name == "jpeg" else 1.25
                targets["times the fastest peer's throughput"] = min(peers) / ours.ms, least
            for what, (ratio, least) in targets.items():
                if ratio < least:
                    yield f"MISSED on {workload.name}: {ratio:.2f} {what}; the target is {least:g}."

    def draw(self, path: Path) -> None:
        import matplotlib

        matplotlib.use("svg")
        matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "shmloader"})
        from matplotlib import pyplot

        colours = {
            "shmloader": "#0b6fc2",
            "SPDL": "#e08a1e",
            "Grain": "#5aa469",
            "torchdata": "#999",
        }
        names = [name for name in colours if all(name in rows for rows in self.rows.values())]
        figure, axes = pyplot.subplots(figsize=(10, 3.6), layout="constrained")
        width = 0.84 / len(names)
        for place, name in enumerate(names):
            gains = [rows["stock"].ms / rows[name].ms for rows in self.rows.values()]
            centres = [at + (place + 0.5) * width - 0.42 for at in range(len(gains))]
            bars = axes.bar(centres, gains, width, label=name, color=colours[name])
            axes.bar_label(bars, fmt="{:.2g}" if place else "{:.1f}", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(
            range(len(self.rows)), [workload.name for workload in self.rows], fontsize=8
        )
        axes.set_ylabel("Throughput, times stock's")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, metadata={"Date": None})
