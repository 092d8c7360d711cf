from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from bench import chart, measure
from bench.compare import Compare
from bench.race import Race
from bench.report import Report

_report = Report()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--peers", action="store_true", help="add torchdata, Grain and SPDL")
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--charts", type=Path, help="draw the results into this folder")


@pytest.fixture
def report() -> Report:
    return _report


@pytest.fixture
def race(benchmark: Any, pytestconfig: pytest.Config) -> Race:
    return Race(benchmark, pytestconfig.getoption("rounds"))


@pytest.fixture
def compare(benchmark: Any, report: Report, pytestconfig: pytest.Config) -> Compare:
    """Reports the medians of two measurements, which take turns."""

    def run(
        what: str, unit: str, most: float, *sides: Callable[[], float], rounds: int = 0
    ) -> None:
        results: list[list[float]] = []
        benchmark.pedantic(
            lambda: results.append([measure.isolated(side) for side in sides]),
            rounds=rounds or pytestconfig.getoption("rounds"),
        )
        ours, reference = zip(*results, strict=True)
        ratios = [a / b for a, b in zip(ours, reference, strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(ratios) > 1 else ""
        report.scenario(what, *map(statistics.median, (ours, reference)), unit, most, spread)

    return run


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    terminalreporter.write_line("")
    for line in _report.lines():
        terminalreporter.write_line(line)
    if (folder := config.getoption("charts")) and _report.with_workers:
        title = "Times stock with two workers"
        chart.draw(_report.with_workers, title, folder / "performance.svg")
    if folder and _report.in_process:
        chart.draw(
            _report.in_process, "Times stock, both with no workers", folder / "no-workers.svg"
        )
