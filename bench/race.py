"""Runs several loaders on one workload, in interleaved rounds."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench import measure
from bench.baseline import Baseline
from bench.compare import run_rounds
from bench.report import Row, Rows
from bench.workloads import Workload

_QUICK_CHECKSUM_BATCHES = 16


@dataclass(frozen=True)
class Race:
    rounds: int
    baseline: Baseline | None
    quick: bool

    def __call__(
        self,
        workload: Workload,
        makers: dict[str, measure.Prepare],
        least_batches: dict[str, int] | None = None,
        before: dict[str, measure.Prepare] | None = None,
        floor: Callable[[], float] | None = None,
    ) -> Rows:
        """`before` runs on the baseline, if there is one. `floor` gives milliseconds a batch."""
        before = before if before and self.baseline else {}
        makers, least_batches = makers | before, least_batches or {}

        def run(function: Callable[..., Any], name: str, *arguments: Any) -> Any:
            call = functools.partial(function, makers[name], *arguments)
            return self.baseline.call(call) if name in before else call()

        sides = {
            name: functools.partial(run, measure.timing_of, name, least_batches.get(name, 0))
            for name in makers
        }
        if floor:
            sides["floor"] = functools.partial(measure.isolated, floor)
        results = run_rounds(sides, self.rounds)

        rows, checksums = {}, {}
        count = _QUICK_CHECKSUM_BATCHES if self.quick else workload.batches
        for name in makers:
            checksums[name], peaks = run(measure.checksum_and_peaks, name, count, not self.quick)
            rows[name] = Row(
                [timing.ms for timing in results[name]],
                statistics.median(timing.cpu_ms for timing in results[name]),
                statistics.median(timing.first_batch_ms for timing in results[name]),
                peaks,
            )
        assert len(set(checksums.values())) == 1, checksums
        if floor:
            rows["floor"] = Row(results["floor"])
        return rows
