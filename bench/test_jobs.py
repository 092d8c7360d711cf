"""Whole training jobs on the CPU, model and all, with only the import changed."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn

from bench import measure
from bench.compare import OURS, STOCK
from bench.report import Report
from bench.tables import figure
from bench.workloads import WORKLOADS, digits


def train(make_model: Callable[[], nn.Module], loader: Any, epochs: int) -> float:
    """The seconds that it takes."""
    torch.manual_seed(0)
    model, steps = make_model(), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    began = time.perf_counter()
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            steps += 1
    assert steps == epochs * len(loader)
    return time.perf_counter() - began


TimeJob = Callable[[str, int, Callable[..., float]], None]
_HEADER = (
    "Job",
    "Workers",
    "shmloader, s",
    "Stock, s",
    "Times stock",
    "Stock's best workers",
    "Times stock's best",
)


@pytest.fixture
def time_job(benchmark: Any, report: Report, pytestconfig: pytest.Config) -> TimeJob:
    """Times both loaders with `workers`, and stock with each count of persistent workers too."""

    def run(name: str, workers: int, seconds: Callable[..., float]) -> None:
        sides = [functools.partial(seconds, cls, num_workers=workers) for cls in (OURS, STOCK)]
        for count in report.counts:
            sides.append(
                functools.partial(seconds, STOCK, num_workers=count, persistent_workers=count > 0)
            )
        rounds: list[list[float]] = []
        benchmark.pedantic(
            lambda: rounds.append([measure.isolated(side) for side in sides]),
            rounds=pytestconfig.getoption("rounds"),
        )
        ours, stock, *swept = map(statistics.median, zip(*rounds, strict=True))
        best, count = min([(stock, workers), *zip(swept, report.counts, strict=True)])
        figures = map(figure, (ours, stock, stock / ours))
        report.row(_HEADER, name, str(workers), *figures, str(count), figure(best / ours))

    return run


def test_a_perceptron_on_digits(time_job: TimeJob) -> None:
    dataset = digits(np.random.default_rng(0))

    def model() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def seconds(cls: Any, **options: Any) -> float:
        return train(model, cls(dataset, 128, shuffle=True, **options), epochs=2)

    time_job("A perceptron on `digits`, two epochs", 0, seconds)


def test_a_cnn_on_jpegs(time_job: TimeJob) -> None:
    dataset = next(workload for workload in WORKLOADS if workload.name == "jpeg").dataset()

    def model() -> nn.Module:
        layers = nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 16, 4, 4), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(784, 64))

    def seconds(cls: Any, **options: Any) -> float:
        return train(model, cls(dataset, 64, sampler=range(1024), **options), epochs=1)

    time_job("A small CNN on `jpeg`, 16 batches", 2, seconds)
