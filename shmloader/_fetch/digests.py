"""Cheap running checksums of batches and of indices, by which a replay that differs is noticed."""

from __future__ import annotations

import contextlib
import marshal
import os
import struct
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shmloader._base import fields, object_graph, rng

Digest = dict[str, int]  # A CRC-32 for each field.

_VALUES = (int, float, str, np.generic, np.ndarray, torch.Tensor)
_MOST_FIELDS = 16
_MOST_VALUES = 128  # How many values of one field in one batch are read.


def extend(earlier: Digest, batch: Any) -> Digest:
    result = dict(earlier)
    with contextlib.suppress(Exception):  # A batch that cannot be walked is a batch all the same.
        for path, leaf in fields.fields(batch, "batch", depth=4, objects=True):
            if path not in result and len(result) == _MOST_FIELDS:
                break
            result[path] = zlib.crc32(_sample_of(leaf), result.get(path, 0))
    return result


def extend_by_indices(crc: int, indices: Any, version: int = 4) -> int:
    """Adds one batch's indices to `crc`, in the way of that `version` of the state's format."""
    try:
        numbers = indices if type(indices) is list else [indices]
        return zlib.crc32(struct.pack(f"{len(numbers)}q", *numbers), crc)
    except (TypeError, struct.error):
        if version == 1:
            return crc
    if version >= 4:
        with contextlib.suppress(ValueError):  # It holds objects.
            return zlib.crc32(marshal.dumps(indices, 2), crc)
    for _, leaf in fields.fields(indices, "", depth=8, objects=True):
        if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)):
            leaf = leaf.tolist()
        elif isinstance(leaf, (slice, range, os.PathLike)):
            leaf = str(leaf)
        crc = zlib.crc32(_sample_of(leaf), crc)
    return crc


def of_attributes(root: Any) -> Digest:
    """Checksums the numbers, text and arrays in an object, and the first items of its lists."""
    return {
        path: zlib.crc32(_sample_of(part))
        for path, part in _attributes(root)
        if issubclass(type(part), _VALUES) and type(part) is not bool
    }


def _attributes(root: Any) -> Iterator[tuple[str, Any]]:
    return object_graph.reachable(
        root,
        "",
        through_code=True,
        avoid=lambda part: rng.is_generator(part) or type(part) is types.FunctionType,
        most=2000,
        scalars=True,
    )


def _sample_of(leaf: Any) -> bytes:
    """Returns some of a leaf's values, as bytes that are equal in any process.

    It reads no tensor through NumPy, which would fix the size of its storage.
    """
    with contextlib.suppress(Exception):
        if isinstance(leaf, (torch.Tensor, np.ndarray, np.generic)):
            flat = leaf.reshape(-1)
            # An odd step, so that it does not meet the same column of every row.
            leaf = flat[:: len(flat) // _MOST_VALUES | 1].tolist()
        if not isinstance(leaf, (set, frozenset)):  # Their order differs between processes.
            return marshal.dumps(leaf, 2)
    return b""
