"""Gathers the results into tables, and says which targets were missed."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bench import tables
from bench.loaders import PEERS, WORKERS, setting_name
from bench.measure import Peaks
from bench.tables import Table, figure
from bench.workloads import Workload


@dataclass
class Row:
    rounds_ms: list[float]
    cpu_ms: float = 0.0
    first_batch_ms: float = 0.0
    peaks: Peaks | None = None
    setting: str = ""

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds_ms)

    def __str__(self) -> str:
        return _with_spread(self.ms, self.rounds_ms)

    def gain_over(self, other: Row) -> str:
        """The ratio of the medians, with the least and the greatest ratio within a round."""
        gains = [
            theirs / ours for ours, theirs in zip(self.rounds_ms, other.rounds_ms, strict=True)
        ]
        return _with_spread(other.ms / self.ms, gains)


def _with_spread(value: float, rounds: list[float]) -> str:
    if len(rounds) == 1:
        return figure(value)
    return f"{figure(value)} ({figure(min(rounds))} to {figure(max(rounds))})"


Rows = dict[str, Row]
Results = dict[Workload, Rows]
_SCENARIO = "Scenario, and what it is compared with", "Ours", "That", "Ratio", "Range", "Target"


class Report:
    def __init__(self) -> None:
        self.quick = False
        self.counts: list[int] = []  # Of workers, in the sweep.
        self.jobs: dict[str, Rows] = {}
        self.with_workers: Results = {}
        self.in_process: Results = {}
        self.remote: Results = {}
        self._tables: dict[tuple[str, ...], Table] = {}

    def row(self, header: tuple[str, ...], *cells: str) -> None:
        self._tables.setdefault(header, [list(header)]).append(list(cells))

    def scenario(
        self, what: str, ours: float, reference: float, unit: str, most: float, spread: str = ""
    ) -> None:
        """The target is that `ours` is at most `most` times `reference`."""
        ratio = ours / reference
        verdict = f"{most:.3g} {'met' if ratio <= most else 'MISSED'}"
        figures = [f"{figure(value)} {unit}" for value in (ours, reference)]
        self.row(_SCENARIO, what, *figures, f"{ratio:.2f}", spread, verdict)

    def gain(
        self,
        title: str,
        what: str,
        ours: list[float],
        theirs: list[float],
        least: float,
        beside: dict[str, str] | None = None,
    ) -> None:
        """Takes a time for each round. The target is that we are `least` times as fast."""
        gains = [their / our for our, their in zip(ours, theirs, strict=True)]
        our, their = statistics.median(ours), statistics.median(theirs)
        cells = {
            title: what,
            "Ours": figure(our),
            "Theirs": figure(their),
            "Gain": f"{their / our:.2f}",
            "Spread": f"{min(gains):.2f} to {max(gains):.2f}",
            "Target": f"{least:g} {'met' if their / our >= least else 'MISSED'}",
            **(beside or {}),
        }
        self.row(tuple(cells), *cells.values())

    def sweep(self, rows: Rows, loader: str) -> dict[int, Row]:
        """The loader's rows, by the number of workers."""
        names = {count: setting_name(loader, count) for count in self.counts}
        return {count: rows[name] for count, name in names.items() if name in rows}

    def headline(self) -> Table:
        """The main table: the workloads with workers, and the whole jobs."""
        named = {workload.name: rows for workload, rows in self.with_workers.items()} | self.jobs
        return _table("Workload or job", {n: self._headline(rows) for n, rows in named.items()})

    def _headline(self, rows: Rows) -> dict[str, str]:
        ours, stock = self.sweep(rows, "shmloader"), self.sweep(rows, "stock")
        # Batches are handed off only with workers. A job may have been run with none.
        workers = _fastest({count: row for count, row in ours.items() if count} or ours)
        best = _fastest(stock)
        cells = {
            "Workers": str(workers),
            "shmloader, ms": figure(ours[workers].ms),
            "Stock, ms": figure(stock[workers].ms),
            "Times stock": ours[workers].gain_over(stock[workers]),
            "Stock's best workers": str(best),
            "Times stock's best": ours[workers].gain_over(stock[best]),
        }
        if before := self.sweep(rows, "before").get(workers):
            cells["Times before"] = ours[workers].gain_over(before)
        return cells

    def tables(self) -> list[Table]:
        if self.quick:
            return list(filter(None, [*self._tables.values(), self.headline()]))
        summaries = [
            _summary("Workload, no workers", self.in_process, _against_stock),
            _summary("Workload, two workers", self.with_workers, _against_stock),
            _summary("Workload, best settings", self.with_workers, self._best_settings),
            _summary("Workload, other loaders", self.with_workers, _against_peers),
            _summary("Workload, ours / stock's", self.with_workers, _resources),
            _summary("Workload, remote", self.remote, _against_stock),
        ]
        return list(filter(None, [*summaries, *self._tables.values(), self.headline()]))

    def _best_settings(self, rows: Rows) -> dict[str, str]:
        ours, stock = self.sweep(rows, "shmloader"), self.sweep(rows, "stock")
        our_best, stocks_best = _fastest(ours), _fastest(stock)
        return {
            "shmloader's best workers": str(our_best),
            "shmloader, ms": str(ours[our_best]),
            "Stock's best workers": str(stocks_best),
            "Stock, ms": str(stock[stocks_best]),
            "Best over best": ours[our_best].gain_over(stock[stocks_best]),
        }

    def lines(self) -> Iterator[str]:
        groups = list(filter(None, (self.in_process, self.with_workers, self.remote)))
        for results in groups:
            for workload, rows in results.items():
                for what, (ratio, least) in _targets(workload, rows).items():
                    if ratio < least:
                        missed = f"MISSED on {workload.name}: {ratio:.2f} {what}"
                        yield f"{missed}; the target is {least:.3g}."
        details = [] if self.quick else map(_every_run, groups)
        for table in [*details, *self.tables()]:
            yield from ["", *tables.lines(table)]


def _fastest(sweep: dict[int, Row]) -> int:
    return min(sweep, key=lambda count: sweep[count].ms)


def _summary(title: str, results: Results, cells_of: Callable[[Rows], dict[str, str]]) -> Table:
    return _table(title, {workload.name: cells_of(rows) for workload, rows in results.items()})


def _table(title: str, cells: dict[str, dict[str, str]]) -> Table:
    header = list(dict.fromkeys(name for each in cells.values() for name in each))
    rows = [[name, *(each.get(column, "") for column in header)] for name, each in cells.items()]
    return [[title, *header], *rows] if header else []


def _against_stock(rows: Rows) -> dict[str, str]:
    ours, stock = rows["shmloader"], rows["stock"]
    cells = {"shmloader, ms": str(ours), "Stock, ms": str(stock)}
    cells["Times stock"] = ours.gain_over(stock)
    if ours.setting:
        cells["Setting"] = ours.setting
    for name in ("stock with our malloc", "before", "floor", *PEERS):
        if name in rows:
            cells[f"{name if name in PEERS else name.capitalize()}, ms"] = figure(rows[name].ms)
    return cells


def _against_peers(rows: Rows) -> dict[str, str]:
    if not all(name in rows for name in PEERS):
        return {}
    return {name: figure(rows["stock"].ms / rows[name].ms) for name in ("shmloader", *PEERS)}


def _resources(rows: Rows) -> dict[str, str]:
    ours, stock = (_costs(rows[name]) for name in ("shmloader", "stock"))
    return {title: f"{ours[title]} / {stock[title]}" for title in ours}


def _costs(row: Row) -> dict[str, str]:
    if row.peaks is None:
        return {}
    return {
        "The loop's CPU, ms": figure(row.cpu_ms),
        "First batch, ms": figure(row.first_batch_ms),
        "Peak PSS, MiB": f"{row.peaks.pss_mib:.0f}",
        "Memory added, MiB": f"{row.peaks.added_mib:.0f}",
        "Descriptors": str(row.peaks.descriptors),
    }


def _every_run(results: Results) -> Table:
    titles = list(_costs(next(iter(results.values()))["stock"]))
    table = [["Workload", "Loader", "ms a batch", "Times stock", *titles]]
    for workload, rows in results.items():
        for name, row in rows.items():
            loader = f"{name}, {row.setting}" if row.setting else name
            costs = [_costs(row).get(title, "") for title in titles]
            table.append(
                [workload.name, loader, str(row), figure(rows["stock"].ms / row.ms), *costs]
            )
    return table


def _targets(workload: Workload, rows: Rows) -> dict[str, tuple[float, float]]:
    """Each is a measured ratio and the least that it should be."""
    ours, stock = rows["shmloader"], rows["stock"]
    targets = {}
    if ours.peaks and stock.peaks:
        targets["stock's PSS over ours"] = stock.peaks.pss_mib / ours.peaks.pss_mib, 1 / 1.25
    # Nothing can be much faster than a loader that is near the floor.
    if not ("floor" in rows and rows["floor"].ms <= ours.ms <= 1.25 * rows["floor"].ms):
        targets["times stock's throughput"] = stock.ms / ours.ms, workload.target
        if peers := [rows[name].ms for name in PEERS if name in rows]:
            targets["times the fastest peer's throughput"] = (
                min(peers) / ours.ms,
                workload.over_peers,
            )
    if "floor" in rows:
        targets["times the time of the floor, which is then none"] = ours.ms / rows["floor"].ms, 1
    if (alone := setting_name("shmloader", 0)) in rows:
        targets["times less of the loop's CPU than stock"] = stock.cpu_ms / ours.cpu_ms, 10
        ratio = rows[setting_name("stock", 0)].ms / rows[alone].ms
        targets["times stock's throughput with no workers"] = ratio, 0.95
    for count in (WORKERS, 0):
        if (name := setting_name("before", count)) in rows:
            ratio = rows[name].ms / rows[setting_name("shmloader", count)].ms
            targets[f"times the throughput of '{name}'"] = ratio, 1 / 1.1
    return targets
