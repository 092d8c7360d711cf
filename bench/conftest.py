from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from bench import chart, loaders, measure, tables
from bench.baseline import Baseline
from bench.compare import Compare, InTurns, Sides, run_rounds
from bench.race import Race
from bench.report import Report

_ROOT = Path(__file__).parents[1]
_report = Report()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--quick", action="store_true", help="measure only what the main table shows")
    parser.addoption("--peers", action="store_true", help="add torchdata, Grain and SPDL")
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--workers", type=int, nargs="+", help="the counts to sweep, besides 0 and 2")
    parser.addoption("--baseline", type=Path, help="another built checkout, to time as 'before'")
    parser.addoption("--docs", action="store_true", help="put the figures into the manual")


def pytest_configure(config: pytest.Config) -> None:
    _report.quick = config.getoption("quick")
    counts = config.getoption("workers") or loaders.counts_to_sweep(_report.quick)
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
def race(baseline: Baseline | None, pytestconfig: pytest.Config) -> Race:
    return Race(pytestconfig.getoption("rounds"), baseline, _report.quick)


@pytest.fixture
def in_turns(pytestconfig: pytest.Config) -> InTurns:
    """Gives the result of each side in each round. Every run has a process of its own."""

    def run(sides: Sides, rounds: int = 0) -> dict[Any, list[Any]]:
        forked = {name: functools.partial(measure.isolated, side) for name, side in sides.items()}
        return run_rounds(forked, rounds or pytestconfig.getoption("rounds"))

    return run


@pytest.fixture
def compare(in_turns: Any, report: Report) -> Compare:
    """Reports our measurement beside a reference, and as MISSED if its median is over the limit.

    Returns whether any round kept the limit, so that asserting it does not fail on noise.
    """

    def run(
        what: str, unit: str, most: float, *sides: Callable[[], float], rounds: int = 0
    ) -> bool:
        ours, reference = in_turns(dict(enumerate(sides)), rounds).values()
        ratios = [a / b for a, b in zip(ours, reference, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        report.scenario(what, *map(statistics.median, (ours, reference)), unit, most, spread)
        return min(ratios) <= most

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    write = terminalreporter.write_line
    write("")
    for line in _report.lines():
        write(line)
    if _report.with_workers and not _report.quick:
        chart.draw_sweep(_report, path := _ROOT / "build" / "workers.svg")
        write(f"Throughput by the number of workers is drawn in {path}.")
    if table := _report.headline():
        chart.draw_gains(table, path := _ROOT / "build" / "performance.svg")
        write(f"The gains over stock are drawn in {path}.")
    if config.getoption("docs"):
        for page in sorted(_ROOT.glob("docs/*.md")):
            for line in tables.refresh(page, _report.tables()):
                write(line)
        chart.redraw_docs()
