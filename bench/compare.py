"""What the scenarios share. conftest.py has the `compare` and `in_turns` fixtures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

import shmloader

OURS, STOCK = shmloader.DataLoader, torch.utils.data.DataLoader
Compare = Callable[..., bool]
InTurns = Callable[[dict[str, Callable[[], float]]], dict[str, list[float]]]


def sides(function: Callable[[Any], float], *arguments: Any) -> list[Callable[[], float]]:
    return [functools.partial(function, argument) for argument in arguments]
