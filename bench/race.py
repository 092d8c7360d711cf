"""Runs several loaders on one workload, in interleaved rounds."""

from __future__ import annotations

import statistics
from typing import Any

from bench import measure
from bench.report import Row
from bench.workloads import Workload


class Race:
    def __init__(self, benchmark: Any, rounds: int) -> None:
        self._benchmark, self._rounds = benchmark, rounds

    def __call__(
        self,
        workload: Workload,
        makers: dict[str, measure.Prepare],
        least_batches: dict[str, int] | None = None,
    ) -> dict[str, Row]:
        timers = {
            name: measure.Timer(make, (least_batches or {}).get(name, workload.batches))
            for name, make in makers.items()
        }
        self._benchmark.pedantic(
            lambda: [timer.run() for timer in timers.values()], rounds=self._rounds
        )
        rows, checksums = {}, set()
        for name, timer in timers.items():
            checksum, peaks = timer.checksum_and_peaks(workload.batches)
            checksums.add(checksum)
            columns = [(each.ms, each.cpu_ms, each.first_batch_ms) for each in timer.timings]
            ms, cpu_ms, first_ms = zip(*columns, strict=True)
            medians = map(statistics.median, (ms, cpu_ms, first_ms))
            rows[name] = Row(*medians, min(ms), max(ms), peaks.pss_mib, peaks.descriptors)
        assert len(checksums) == 1
        return rows
