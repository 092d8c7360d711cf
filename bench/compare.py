"""The loop that runs all rounds. conftest.py has the `compare` and `in_turns` fixtures."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

import shmloader

OURS, STOCK = shmloader.DataLoader, torch.utils.data.DataLoader
Compare = Callable[..., bool]
Sides = dict[Any, Callable[[], Any]]
InTurns = Callable[[Sides], dict[Any, list[Any]]]


def run_rounds(sides: Sides, rounds: int) -> dict[Any, list[Any]]:
    """Returns each side's result in each round.

    A run is affected by the one before it, so each round starts with a different side.
    """
    results: dict[Any, list[Any]] = {name: [] for name in sides}
    order = collections.deque(sides)
    for _ in range(rounds):
        for name in order:
            results[name].append(sides[name]())
        order.rotate(-1)
    return results


def sides(function: Callable[[Any], float], *arguments: Any) -> list[Callable[[], float]]:
    return [functools.partial(function, argument) for argument in arguments]
