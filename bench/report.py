"""Gathers the results into tables, and says which targets were missed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bench.loaders import PEERS
from bench.workloads import Workload


@dataclass
class Row:
    ms: float
    cpu_ms: float
    first_batch_ms: float
    least_ms: float
    most_ms: float
    pss_mib: float
    descriptors: int
    setting: str = ""


Results = dict[Workload, dict[str, Row]]


def _figure(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


class Report:
    def __init__(self) -> None:
        self.with_workers: Results = {}
        self.in_process: Results = {}
        self.remote: Results = {}
        self._scenarios: list[list[str]] = []
        self._tables: dict[tuple[str, ...], list[list[str]]] = {}

    def row(self, header: tuple[str, ...], *cells: str) -> None:
        self._tables.setdefault(header, [list(header)]).append(list(cells))

    def scenario(
        self, what: str, ours: float, reference: float, unit: str, most: float, spread: str = ""
    ) -> None:
        """The target is that `ours` is at most `most` times `reference`."""
        ratio = ours / reference
        verdict = f"{most:.3g} {'met' if ratio <= most else 'MISSED'}"
        figures = [f"{_figure(value)} {unit}" for value in (ours, reference)]
        self._scenarios.append([what, *figures, f"{ratio:.2f}", spread, verdict])

    def lines(self) -> Iterator[str]:
        for results in filter(None, (self.in_process, self.with_workers, self.remote)):
            yield from _table(list(_throughput(results)))
            yield ""
            yield from _misses(results, is_hand_off=results is self.with_workers)
            yield ""
        for rows in self._tables.values():
            yield from ["", *_table(rows)]
        if self._scenarios:
            yield ""
            header = [
                "Scenario, and what it is compared with",
                "Ours",
                "That",
                "Ratio",
                "Range",
                "Target",
            ]
            yield from _table([header, *self._scenarios])


def _throughput(results: Results) -> Iterator[list[str]]:
    yield [
        *("Workload", "Loader", "ms a batch", "Range", "Times stock", "Consumer CPU ms"),
        *("First batch ms", "Peak PSS MiB", "Peak descriptors"),
    ]
    for workload, rows in results.items():
        for position, (name, row) in enumerate(rows.items()):
            spread = f"{_figure(row.least_ms)} to {_figure(row.most_ms)}"
            others = rows["stock"].ms / row.ms, row.cpu_ms, row.first_batch_ms, row.pss_mib
            name += f", {row.setting}" * bool(row.setting)
            title = "" if position else workload.name
            yield [
                title,
                name,
                _figure(row.ms),
                spread,
                *map(_figure, others),
                str(row.descriptors),
            ]


def _misses(results: Results, is_hand_off: bool) -> Iterator[str]:
    for workload, rows in results.items():
        ours, stock = rows["shmloader"], rows["stock"]
        # Each is a measured ratio and the least that it should be.
        targets = {
            "times stock's throughput": (stock.ms / ours.ms, workload.target),
            "stock's PSS over ours": (stock.pss_mib / ours.pss_mib, 1 / 1.25),
        }
        if is_hand_off:
            targets["times less consumer CPU than stock"] = stock.cpu_ms / ours.cpu_ms, 10
            alone = rows["stock, no workers"].ms / rows["shmloader, no workers"].ms
            targets["times stock's throughput with no workers"] = alone, 0.95
        if peers := [rows[name].ms for name in PEERS if name in rows]:
            targets["times the fastest peer's throughput"] = (
                min(peers) / ours.ms,
                workload.over_peers,
            )
        for what, (ratio, least) in targets.items():
            if ratio < least:
                yield f"MISSED on {workload.name}: {ratio:.2f} {what}; the target is {least:g}."
