"""Reads the steps' attributes. What is unusual or wrong is left to torchvision, as `Unfused`."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torchvision.transforms import InterpolationMode

from .draft import Unfused

_FILTERS: dict[Any, str] = {
    InterpolationMode.NEAREST: "nearest",
    InterpolationMode.NEAREST_EXACT: "nearest",
    InterpolationMode.BILINEAR: "bilinear",
    InterpolationMode.BICUBIC: "bicubic",
}
_BORDERS = ("constant", "edge", "reflect", "symmetric")
_SEQUENCES = (list, tuple)
_NUMBERS = frozenset({int, float, np.float32, np.float64})


def whole_numbers(name: str, value: Any, counts: tuple[int, ...], least: int) -> tuple[int, ...]:
    numbers = tuple(value) if type(value) in _SEQUENCES else (value,)
    if len(numbers) not in counts:
        raise Unfused(f"its {name} has an unusual length")
    for number in numbers:
        if type(number) is not int or number < least:
            raise Unfused(f"its {name} is not made of ints from {least} up")
    return numbers


def size(step: Any) -> tuple[int, ...]:
    return whole_numbers("size", step.size, (2,), 1)


def sides(padding: Any) -> tuple[int, ...]:
    """Left, top, right and bottom."""
    numbers = whole_numbers("padding", padding, (1, 2, 4), 0)
    return numbers * (4 // len(numbers))


def filter_name(step: Any, takes_names: bool) -> str:
    mode = step.interpolation
    if takes_names and type(mode) is str:
        mode = next((known for known in _FILTERS if known.value == mode), None)
    name = name_of_filter(mode)
    if step.antialias is not True and step.antialias is not None:
        raise Unfused("antialias is off")
    return name


def name_of_filter(mode: Any) -> str:
    if type(mode) is not InterpolationMode or mode not in _FILTERS:
        raise Unfused("its interpolation is not nearest, bilinear or bicubic")
    return _FILTERS[mode]


def border(step: Any) -> str:
    mode: str = step.padding_mode
    if type(mode) is not str or mode not in _BORDERS:
        raise Unfused("its padding_mode is unknown")
    return mode


def fill(value: Any) -> tuple[int, ...]:
    """One level, or three."""
    levels = tuple(value) if type(value) in _SEQUENCES else (0 if value is None else value,)
    for level in levels:
        if type(level) not in (int, float) or not 0 <= level <= 255:
            raise Unfused("its fill is not from 0 to 255")
    if len(levels) not in (1, 3):
        raise Unfused("its fill has an unusual length")
    return tuple(map(int, levels))


def chance(step: Any) -> float:
    p: float = step.p
    if type(p) not in (int, float) or not 0 <= p <= 1:
        raise Unfused("its p is no number from 0 to 1")
    return p


def ratio(step: Any) -> tuple[float, float]:
    """The least and the greatest."""
    bounds = step.ratio
    if type(bounds) not in _SEQUENCES or len(bounds) != 2:
        raise Unfused("its ratio is no pair")
    if not all(type(bound) in _NUMBERS and 0 < bound < math.inf for bound in bounds):
        raise Unfused("its ratio is not made of positive numbers")
    return min(bounds), max(bounds)


def per_channel(name: str, value: Any) -> Hashable:
    """Equal for two values only if they normalise alike."""
    kind = type(value)
    if kind in _SEQUENCES:
        if _NUMBERS.issuperset(map(type, value)):
            return tuple(value)
    elif kind in _NUMBERS:
        return "number", value
    elif kind is np.ndarray:
        if value.ndim == 1 and value.dtype.kind == "f":
            return "array", value.dtype, value.tobytes()
    elif kind is torch.Tensor and value.ndim == 1 and value.is_cpu and not value.requires_grad:
        return "tensor", value.dtype, *value.tolist()
    raise Unfused(f"its {name} is not one number for each channel")
