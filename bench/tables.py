"""Markdown tables: printing them, and putting fresh figures into those of a page."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

Table = list[list[str]]  # The first row is the header.
_TABLE = re.compile(r"(?m)^\|.*\n\|[-| ]+\n(?:\|.*\n)*")


def figure(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def lines(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def _parse(text: str) -> Table:
    header, _, *rows = ([c.strip() for c in line[1:-1].split("|")] for line in text.splitlines())
    return [header, *rows]


def in_page(page: Path) -> list[Table]:
    return list(map(_parse, _TABLE.findall(page.read_text())))


def refresh(page: Path, measured: list[Table]) -> Iterator[str]:
    """The page chooses columns by their titles, and rows by their first cells.

    Yields a line for each row that keeps its old figures in a table that got new ones.
    """
    text = page.read_text()
    for old in _TABLE.findall(text):
        header, *rows = _parse(old)
        source = next((t for t in measured if t[0][0] == header[0] and {*header} <= {*t[0]}), None)
        if source is None:
            continue
        fresh = {row[0]: dict(zip(source[0], row, strict=True)) for row in source[1:]}
        for row in rows:
            if row[0] in fresh:
                row[:] = [fresh[row[0]][title] for title in header]
            else:
                yield f"{page.name} keeps its old figures for: {row[0]}"
        first, *rest = (f"| {' | '.join(row)} |\n" for row in [header, *rows])
        text = text.replace(old, "".join([first, "|---" * len(header), "|\n", *rest]))
    page.write_text(text)
