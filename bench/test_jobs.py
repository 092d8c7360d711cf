"""Whole training jobs on the CPU, model and all, with only the import changed."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from bench.compare import OURS, STOCK, Compare, sides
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


def test_a_perceptron_on_digits(compare: Compare) -> None:
    dataset = digits(np.random.default_rng(0))

    def model() -> nn.Module:
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

    def seconds(cls: Any) -> float:
        return train(model, cls(dataset, 128, shuffle=True), epochs=2)

    what = "Job: a perceptron on digits, two epochs, no workers; stock"
    compare(what, "s", 1, *sides(seconds, OURS, STOCK))


def test_a_cnn_on_jpegs(compare: Compare) -> None:
    dataset = next(workload for workload in WORKLOADS if workload.name == "jpeg").dataset()

    def model() -> nn.Module:
        layers = nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 16, 4, 4), nn.ReLU()
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(784, 64))

    def seconds(cls: Any) -> float:
        return train(model, cls(dataset, 64, sampler=range(1024), num_workers=2), epochs=1)

    what = "Job: a small CNN on jpeg, 16 batches, two workers; stock"
    compare(what, "s", 1, *sides(seconds, OURS, STOCK))
