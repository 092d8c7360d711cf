"""Cheap running checksums of batches and of indices, by which a replay that differs is noticed."""

from __future__ import annotations

import array
import contextlib
import marshal
import os
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch

from shmloader._base import digest, fields, object_graph, rng

Digest = dict[str, int]  # A CRC-32 for each field.

UNKNOWN = -1

_VALUES = (int, float, str, np.generic, np.ndarray, torch.Tensor)
_MOST_INDICES = 1 << 25  # A longer array is likely data, and takes too long to read each epoch.
_MOST_FIELDS = 16
_MOST_VALUES = 128  # Of one field in one batch.


def extend(earlier: Digest, batch: Any) -> Digest:
    result = dict(earlier)
    with contextlib.suppress(Exception):  # A batch that cannot be walked is a batch all the same.
        for path, leaf in fields.fields(batch, "batch", depth=4, objects=True):
            if path not in result and len(result) == _MOST_FIELDS:
                break
            result[path] = zlib.crc32(_sample_of(leaf), result.get(path, 0))
    return result


def extend_by_indices(crc: int, indices: Any, only_ints: bool = False) -> int:
    """Takes what a sampler gives for one batch."""
    try:
        return zlib.crc32(array.array("q", indices if type(indices) is list else [indices]), crc)
    except (TypeError, OverflowError):
        if only_ints:
            return crc
    for _, leaf in fields.fields(indices, "", depth=8, objects=True):
        if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)):
            leaf = leaf.tolist()
        elif isinstance(leaf, (slice, range, os.PathLike)):
            leaf = str(leaf)
        crc = zlib.crc32(_sample_of(leaf), crc)
    return crc


def of_attributes(root: Any) -> Digest:
    """Of the numbers, text and arrays that an object holds, and the first items of its lists."""
    return {
        path: zlib.crc32(_sample_of(part))
        for path, part in _attributes(root, lambda _: False)
        if issubclass(type(part), _VALUES) and type(part) is not bool
    }


def of_whole_attributes(root: Any, avoid: Callable[[Any], bool]) -> Digest:
    """Also of flags, of lengths, and of every number in a flat list or array.

    An iterator gets `UNKNOWN`, because its place cannot be read.
    """
    found = {}
    for path, part in _attributes(root, avoid):
        cls = type(part)
        if issubclass(cls, (np.ndarray, torch.Tensor)) and part.ndim == 1:
            found[path] = zlib.crc32(_all_of(part))
        elif issubclass(cls, _VALUES):
            found[path] = zlib.crc32(_sample_of(part))
        elif cls in (list, tuple, deque, set) or issubclass(cls, dict):
            items = list(dict.values(part) if issubclass(cls, dict) else part)
            are_numbers = all(issubclass(kind, Number) for kind in set(map(type, items)))
            is_read = are_numbers and cls is not set  # Its order may differ.
            found[path] = zlib.crc32(_sample_of([len(items), items if is_read else None]))
        elif issubclass(cls, Iterator):
            found[path] = UNKNOWN
    return found


def _all_of(values: Any) -> bytes:
    with contextlib.suppress(Exception):
        if len(values) <= _MOST_INDICES:
            return digest(values)
    return _sample_of(values)


def _attributes(root: Any, avoid: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    return object_graph.reachable(
        root,
        "",
        through_code=True,
        avoid=lambda part: (
            avoid(part) or rng.is_generator(part) or type(part) is types.FunctionType
        ),
        most=2000,
        scalars=True,
    )


def _sample_of(leaf: Any) -> bytes:
    """Equal in any process. It reads no tensor through NumPy, which would fix its size."""
    with contextlib.suppress(Exception):
        if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)):
            flat = leaf.reshape(-1)
            # An odd step, so that it does not meet the same column of every row.
            leaf = flat[:: len(flat) // _MOST_VALUES | 1].tolist()
        if not isinstance(leaf, (set, frozenset)):  # Their order differs between processes.
            return marshal.dumps(leaf, 2)
    return b""
