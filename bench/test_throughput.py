"""Each workload through each loader, in interleaved rounds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from bench import loaders, measure
from bench.compare import OURS, STOCK
from bench.race import Race
from bench.report import Report
from bench.workloads import IN_PROCESS, WORKLOADS, Workload


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_with_workers(
    workload: Workload, race: Race, report: Report, pytestconfig: pytest.Config
) -> None:
    our_counts = [count for count in report.counts if count or not report.quick]
    makers = loaders.at_each_count("shmloader", OURS, our_counts)
    makers |= loaders.at_each_count("stock", STOCK, report.counts)
    if not report.quick:
        makers["stock with our malloc"] = loaders.stock_with_our_malloc
    if pytestconfig.getoption("peers"):
        makers |= loaders.PEERS
    before = loaders.at_each_count("before", OURS, our_counts)
    floor = None if report.quick else floor_of(workload)

    def prepared(named: dict[str, Any]) -> dict[str, measure.Prepare]:
        return {n: functools.partial(loaders.prepare, workload, make) for n, make in named.items()}

    report.with_workers[workload] = race(
        workload, prepared(makers), before=prepared(before), floor=floor
    )


@pytest.mark.parametrize("workload", IN_PROCESS, ids=lambda workload: workload.name)
def test_no_workers(workload: Workload, race: Race, report: Report) -> None:
    def epochs(cls: Any, count: int) -> Callable[[], Iterable[Any]]:
        """The shuffle at the start of each epoch is part of the time."""
        generator = torch.Generator().manual_seed(0)
        loader = cls(workload.dataset(), workload.batch_sizes[0], True, generator=generator)
        return lambda: itertools.islice(
            itertools.chain.from_iterable(itertools.repeat(loader)), count
        )

    ours, stock = (functools.partial(epochs, cls) for cls in (OURS, STOCK))
    report.in_process[workload] = race(
        workload,
        {"shmloader": ours, "stock": stock},
        before={"before": ours},
        floor=floor_of(workload),
    )


def floor_of(workload: Workload) -> Callable[[], float] | None:
    """Only batches of a mebibyte or more have one: for the others, Python takes the time."""
    dataset = workload.dataset()
    job = loaders.Job(dataset, workload.index_batches(dataset, 16), workload.collate_fn)
    batch_bytes = sum(measure.size_of(job.load(each)) for each in job.index_batches) // 16
    if batch_bytes < 1 << 20:
        return None
    return functools.partial(measure.copying_ms, batch_bytes, loaders.WORKERS)
