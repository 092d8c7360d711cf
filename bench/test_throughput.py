"""Each workload through each loader, in interleaved rounds."""

from __future__ import annotations

import functools
import statistics
from typing import Any

import pytest

from bench import loaders, measure
from bench.report import Report, Row
from bench.workloads import WORKLOADS, Workload


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_throughput(
    workload: Workload, benchmark: Any, report: Report, pytestconfig: pytest.Config
) -> None:
    dataset = workload.dataset()
    job = loaders.Job(
        dataset, workload.index_batches(dataset, workload.batches), workload.collate_fn
    )
    with_peers = pytestconfig.getoption("peers")
    makers = {**loaders.OURS_AND_STOCK, **(loaders.PEERS if with_peers else {})}
    runs = {name: functools.partial(make, job) for name, make in makers.items()}
    timings: dict[str, list[measure.Timing]] = {name: [] for name in runs}
    floors: list[float] = []

    def one_round() -> None:
        for name, run in runs.items():
            timings[name].append(measure.isolated(functools.partial(measure.time_loader, run)))
        if with_peers:
            floors.append(loaders.floor_ms(job, measure.SKIPPED))

    benchmark.pedantic(one_round, rounds=pytestconfig.getoption("rounds"))

    checksums = set()
    for name, run in runs.items():
        checksums.add(measure.isolated(lambda run=run: measure.checksum(run())))
        peaks = measure.Peaks()
        measure.isolated(functools.partial(measure.time_loader, run), peaks)
        medians = [
            statistics.median(getattr(timing, column) for timing in timings[name])
            for column in ("ms", "cpu_ms", "first_batch_ms")
        ]
        row = Row(*medians, peaks.pss_mib, peaks.descriptors)
        report.rows[workload][name] = row
        benchmark.extra_info[name] = vars(row)
    if floors:
        report.floors[workload] = statistics.median(floors)

    every_run = [timing for each in timings.values() for timing in each]
    assert {timing.batches for timing in every_run} == {workload.batches}
    assert len({timing.touched for timing in every_run}) == 1
    assert len(checksums) == 1
