"""Compares a sample with one that another process may have stored."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shmloader._base import torch_private

from . import entries, images

_MOST_DEPTH = 12
# A sum has other last bits on another number of threads, and workers have only one.
_ROUNDING_STEPS = 128


def are_equal(fresh: Any, stored: Any) -> bool:
    """It may decode images that are in the samples."""
    found = entries.fingerprint(fresh)
    if found is not None and found == entries.fingerprint(stored):
        return True
    return bool(torch_private.outside_modes(_are_alike, fresh, stored, _MOST_DEPTH))


def _are_alike(one: Any, other: Any, depth: int) -> bool:
    if type(one).__qualname__ != type(other).__qualname__:
        return False
    if isinstance(one, np.ma.MaskedArray) and not np.array_equal(one.mask, other.mask):
        return False
    if isinstance(one, (np.ndarray, np.generic, float)):
        return _arrays_are_alike(np.asarray(one), np.asarray(other), depth)
    if not depth:
        return True
    if isinstance(one, torch.Tensor) and one.layout is torch.strided and not one.is_quantized:
        parts = _parts_of_tensor(one), _parts_of_tensor(other)
    elif images.is_image(one):
        parts = _parts_of_image(one), _parts_of_image(other)
    elif isinstance(one, (list, tuple)):
        parts = list(one), list(other)
    elif isinstance(one, (set, frozenset)):
        return entries.portable_fingerprint(one) == entries.portable_fingerprint(other)
    elif isinstance(one, OrderedDict):
        parts = list(one.items()), list(other.items())
    elif isinstance(one, Mapping):  # One that was filled from a set has no fixed order.
        parts = sorted(one.items(), key=_by_key), sorted(other.items(), key=_by_key)
    elif getattr(one, "__dict__", None) and not isinstance(one, (enum.Enum, type)):
        parts = [vars(one)], [vars(other)]
    else:
        return entries.fingerprint(one) == entries.fingerprint(other)
    pairs = zip(*parts, strict=False)
    return len(parts[0]) == len(parts[1]) and all(_are_alike(*pair, depth - 1) for pair in pairs)


def _by_key(item: tuple[Any, Any]) -> str:
    return repr(item[0])


def _parts_of_tensor(tensor: torch.Tensor) -> list[Any]:
    """Attributes that are lists or dicts are left out: MONAI keeps addresses in those."""
    values = torch_private.without_subclass(tensor).detach().cpu().resolve_conj().resolve_neg()
    if values.is_floating_point() and values.element_size() < 4:  # NumPy lacks most of these.
        values = values.float()
    plain = {k: v for k, v in vars(tensor).items() if not isinstance(v, (list, dict))}
    return [str(tensor.dtype), values.clone().numpy(), plain]


def _parts_of_image(image: Any) -> list[Any]:
    return [image.tobytes(), image.mode, image.size, image.getpalette(None), image.info]


def _arrays_are_alike(one: Any, other: Any, depth: int) -> bool:
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if one.dtype.hasobject:
        return _are_alike(one.tolist(), other.tolist(), max(depth - 1, 0))
    if one.dtype.kind not in "fc" or one.itemsize < 4:
        return bool(one.tobytes() == other.tobytes())
    largest = np.abs(other[np.isfinite(other)]).max(initial=0)
    slack = _ROUNDING_STEPS * np.finfo(one.dtype).eps * largest
    return bool(np.allclose(one, other, rtol=0, atol=slack, equal_nan=True))
