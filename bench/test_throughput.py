"""Each workload through each loader, in interleaved rounds."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from bench import loaders, measure
from bench.compare import OURS, STOCK
from bench.report import Report, Row
from bench.workloads import IN_PROCESS, WORKLOADS, Workload

Makers = dict[str, measure.Prepare]
Race = Callable[[Workload, Makers], dict[str, Row]]


@pytest.fixture
def race(benchmark: Any, pytestconfig: pytest.Config) -> Race:
    def run(workload: Workload, makers: Makers) -> dict[str, Row]:
        timers = {name: measure.Timer(make, workload.batches) for name, make in makers.items()}
        benchmark.pedantic(
            lambda: [timer.run() for timer in timers.values()],
            rounds=pytestconfig.getoption("rounds"),
        )
        rows, checksums = {}, set()
        for name, timer in timers.items():
            checksum, peaks = timer.checksum_and_peaks(workload.batches)
            checksums.add(checksum)
            ms, cpu_ms, first_ms = zip(
                *((t.ms, t.cpu_ms, t.first_batch_ms) for t in timer.timings), strict=True
            )
            medians = map(statistics.median, (ms, cpu_ms, first_ms))
            rows[name] = Row(*medians, min(ms), max(ms), peaks.pss_mib, peaks.descriptors)
        assert len(checksums) == 1
        return rows

    return run


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_two_workers(
    workload: Workload, race: Race, report: Report, pytestconfig: pytest.Config
) -> None:
    dataset = workload.dataset()

    def prepare(make: Any, count: int) -> Callable[[], Iterable[Any]]:
        job = loaders.Job(dataset, workload.index_batches(dataset, count), workload.collate_fn)
        return functools.partial(make, job)

    makers = loaders.OURS_AND_STOCK | (loaders.PEERS if pytestconfig.getoption("peers") else {})
    report.with_workers[workload] = race(
        workload, {name: functools.partial(prepare, make) for name, make in makers.items()}
    )


@pytest.mark.parametrize("workload", IN_PROCESS, ids=lambda workload: workload.name)
def test_no_workers(workload: Workload, race: Race, report: Report) -> None:
    dataset = workload.dataset()

    def epochs(cls: Any, count: int) -> Callable[[], Iterable[Any]]:
        """The shuffle at the start of each epoch is part of the time."""
        generator = torch.Generator().manual_seed(0)
        loader = cls(dataset, workload.batch_sizes[0], shuffle=True, generator=generator)
        return lambda: itertools.islice(
            itertools.chain.from_iterable(itertools.repeat(loader)), count
        )

    classes = {"shmloader": OURS, "stock": STOCK}
    report.in_process[workload] = race(
        workload, {name: functools.partial(epochs, cls) for name, cls in classes.items()}
    )
