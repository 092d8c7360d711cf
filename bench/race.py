"""Runs several loaders on one workload, in interleaved rounds."""

from __future__ import annotations

import collections
import functools
import math
import operator
import statistics
from collections.abc import Callable
from typing import Any

from bench import measure
from bench.baseline import Baseline
from bench.report import Row
from bench.workloads import Workload


class Timer:
    """Times one loader round after round, on enough batches to fill a window."""

    def __init__(self, prepare: measure.Prepare, count: int, baseline: Baseline | None) -> None:
        self._prepare, self._count = prepare, count
        self._call = baseline.call if baseline else operator.methodcaller("__call__")
        self.timings: list[measure.Timing] = []

    def run(self) -> None:
        while True:
            timing = self._call(functools.partial(measure.timing_of, self._prepare, self._count))
            assert timing.batches == self._count
            window_s = timing.ms * (timing.batches - measure.SKIPPED) / 1000
            if window_s >= measure.LEAST_WINDOW_S:
                return self.timings.append(timing)
            wanted_ms = 1.3 * measure.LEAST_WINDOW_S * 1000
            self._count = measure.SKIPPED + math.ceil(wanted_ms / timing.ms)

    def checksum_and_peaks(self, count: int) -> tuple[int, measure.Peaks]:
        return self._call(functools.partial(measure.checksum_and_peaks, self._prepare, count))


class Race:
    def __init__(self, benchmark: Any, rounds: int, baseline: Baseline | None = None) -> None:
        self._benchmark, self._rounds, self._baseline = benchmark, rounds, baseline

    def __call__(
        self,
        workload: Workload,
        makers: dict[str, measure.Prepare],
        least_batches: dict[str, int] | None = None,
        before: dict[str, measure.Prepare] | None = None,
        floor: Callable[[], float] | None = None,
    ) -> dict[str, Row]:
        """`before` runs on the baseline, if there is one. `floor` gives milliseconds a batch."""
        timers = {
            name: Timer(make, (least_batches or {}).get(name, workload.batches), None)
            for name, make in makers.items()
        }
        if before and self._baseline:
            timers |= {
                n: Timer(make, workload.batches, self._baseline) for n, make in before.items()
            }
        floors: list[float] = []
        turns = collections.deque(timers.values())

        def one_round() -> None:
            for timer in turns:
                timer.run()
            turns.rotate()  # A run is affected by the one before it, so none is always first.
            if floor:
                floors.append(measure.isolated(floor))

        self._benchmark.pedantic(one_round, rounds=self._rounds)
        rows, checksums = {}, {}
        for name, timer in timers.items():
            checksums[name], peaks = timer.checksum_and_peaks(workload.batches)
            columns = [(each.ms, each.cpu_ms, each.first_batch_ms) for each in timer.timings]
            ms, cpu_ms, first_ms = zip(*columns, strict=True)
            medians = map(statistics.median, (cpu_ms, first_ms))
            rows[name] = Row(statistics.median(ms), min(ms), max(ms), *medians, peaks)
        assert len(set(checksums.values())) == 1, checksums
        if floors:
            rows["floor"] = Row(statistics.median(floors), min(floors), max(floors))
        return rows
