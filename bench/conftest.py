from __future__ import annotations

from pathlib import Path
from typing import Any

import pytest

from bench.report import Report

_report = Report()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--peers", action="store_true", help="add torchdata, Grain, SPDL and the floor"
    )
    parser.addoption("--rounds", type=int, default=5)
    parser.addoption("--chart", type=Path, help="draw the result into this SVG file")


@pytest.fixture
def report() -> Report:
    return _report


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    terminalreporter.write_line("")
    for line in _report.lines():
        terminalreporter.write_line(line)
    if (chart := config.getoption("chart")) and _report.rows:
        _report.draw(chart)
