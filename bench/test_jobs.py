"""Whole training jobs on the CPU, model and all, with only the import changed."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from torch import nn

from bench.compare import OURS, STOCK, InTurns
from bench.loaders import setting_name
from bench.report import Report, Row
from bench.workloads import WORKLOADS, digits


def train(make_model: Callable[[], nn.Module], loader: Any, epochs: int) -> tuple[float, int]:
    """Returns the milliseconds of a step, and a checksum of the labels."""
    torch.manual_seed(0)
    model, seen = make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    began = time.perf_counter()
    for _ in range(epochs):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            seen.append(tuple(labels.tolist()))
    ms = (time.perf_counter() - began) * 1000 / len(seen)
    assert len(seen) == epochs * len(loader)
    return ms, hash(tuple(seen))


TimeJob = Callable[[str, list[int], Callable[..., tuple[float, int]]], None]


@pytest.fixture
def time_job(in_turns: InTurns, report: Report) -> TimeJob:
    """Times shmloader with each of `our_counts` of workers, and stock with every count."""

    def run(name: str, our_counts: list[int], job: Callable[..., tuple[float, int]]) -> None:
        loaders = ("shmloader", OURS, our_counts), ("stock", STOCK, report.counts)
        sides = {
            setting_name(loader, count): functools.partial(
                job, cls, num_workers=count, persistent_workers=count > 0
            )
            for loader, cls, counts in loaders
            for count in counts
        }
        results = in_turns(sides)
        for count in our_counts:
            ours, stock = (results[setting_name(each, count)] for each in ("shmloader", "stock"))
            assert len({checksum for _, checksum in ours + stock}) == 1
        report.jobs[name] = {side: Row([ms for ms, _ in runs]) for side, runs in results.items()}

    return run


def test_a_perceptron_on_digits(time_job: TimeJob) -> None:
    dataset = digits(np.random.default_rng(0))

    def model() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def job(cls: Any, **options: Any) -> tuple[float, int]:
        return train(model, cls(dataset, 128, shuffle=True, **options), epochs=2)

    time_job("Job: a perceptron on digits", [0], job)


def test_a_cnn_on_jpegs(time_job: TimeJob, report: Report) -> None:
    dataset = next(workload for workload in WORKLOADS if workload.name == "jpeg").dataset()

    def model() -> nn.Module:
        layers = nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 16, 4, 4), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(784, 64))

    def job(cls: Any, **options: Any) -> tuple[float, int]:
        return train(model, cls(dataset, 64, sampler=range(1024), **options), epochs=1)

    time_job("Job: a CNN on jpeg", [count for count in report.counts if count], job)
