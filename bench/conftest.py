from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from bench import chart, loaders, measure, tables
from bench.baseline import Baseline
from bench.compare import Compare, InTurns
from bench.race import Race
from bench.report import Report

_ROOT = Path(__file__).parents[1]
_report = Report()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--peers", action="store_true", help="add torchdata, Grain and SPDL")
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--workers", type=int, nargs="+", help="the counts to sweep, besides 0 and 2")
    parser.addoption("--baseline", type=Path, help="another built checkout, to time as 'before'")
    parser.addoption("--docs", action="store_true", help="put the figures into the manual")


def pytest_configure(config: pytest.Config) -> None:
    counts = config.getoption("workers") or loaders.counts_to_sweep()
    _report.counts = sorted({0, loaders.WORKERS, *counts})


@pytest.fixture
def report() -> Report:
    return _report


@pytest.fixture(scope="session")
def baseline(pytestconfig: pytest.Config) -> Iterator[Baseline | None]:
    checkout = pytestconfig.getoption("baseline")
    server = checkout and Baseline(checkout.resolve())
    yield server
    if server:
        server.close()


@pytest.fixture
def race(benchmark: Any, baseline: Baseline | None, pytestconfig: pytest.Config) -> Race:
    return Race(benchmark, pytestconfig.getoption("rounds"), baseline)


@pytest.fixture
def in_turns(benchmark: Any, pytestconfig: pytest.Config) -> InTurns:
    """Gives the result of each side in each round. Every run has a process of its own."""

    def run(sides: dict[str, Callable[[], float]]) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in sides}

        def one_round() -> None:
            for name, side in sides.items():
                times[name].append(measure.isolated(side))

        benchmark.pedantic(one_round, rounds=pytestconfig.getoption("rounds"))
        return times

    return run


@pytest.fixture
def compare(benchmark: Any, report: Report, pytestconfig: pytest.Config) -> Compare:
    """Reports the medians of two measurements, taken in turn. Says if the target is met."""

    def run(
        what: str, unit: str, most: float, *sides: Callable[[], float], rounds: int = 0
    ) -> bool:
        results: list[list[float]] = []
        benchmark.pedantic(
            lambda: results.append([measure.isolated(side) for side in sides]),
            rounds=rounds or pytestconfig.getoption("rounds"),
        )
        ours, reference = zip(*results, strict=True)
        ratios = [a / b for a, b in zip(ours, reference, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        our_median, other_median = map(statistics.median, (ours, reference))
        report.scenario(what, our_median, other_median, unit, most, spread)
        return our_median <= most * other_median

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    terminalreporter.write_line("")
    for line in _report.lines():
        terminalreporter.write_line(line)
    if _report.with_workers:
        chart.draw_sweep(_report, curve := _ROOT / "build" / "workers.svg")
        terminalreporter.write_line(f"Throughput by the number of workers is drawn in {curve}.")
    if config.getoption("docs"):
        for line in _write_docs(config.getoption("rounds")):
            terminalreporter.write_line(line)


def _write_docs(rounds: int) -> Iterator[str]:
    main = _ROOT / "docs" / "performance.md"
    main.write_text(re.sub(r"(?<=Rounds behind these figures: )\d+", str(rounds), main.read_text()))
    for page in sorted(_ROOT.glob("docs/*.md")):
        yield from tables.refresh(page, _report.tables())
    for table in tables.in_page(main):
        if table[0][0] == "Workload, other loaders":
            chart.draw_bars(table, "Times stock, with two workers", _ROOT / "docs/performance.svg")
        elif table[0][0] == "Workload, no workers":
            column = table[0].index("Times stock")
            gains = [["", "shmloader"], *([row[0], row[column]] for row in table[1:])]
            chart.draw_bars(gains, "Times stock, with no workers", _ROOT / "docs/no-workers.svg")
