"""Each workload through each loader, in interleaved rounds."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import pytest
import torch

from bench import loaders
from bench.compare import OURS, STOCK
from bench.race import Race
from bench.report import Report
from bench.workloads import IN_PROCESS, WORKLOADS, Workload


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
