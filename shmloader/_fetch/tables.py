"""Recognises the datasets whose batches are just rows of tensors or arrays, for a gather."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, dataset

# As in csrc/python/gather.cpp.
_TABLE, _TABLES, _SUBSET, _CONCAT, _STACK = range(5)

# For each dataset class that we see through: its kind, and the attributes that its methods read.
_CLASSES: dict[type, tuple[int, tuple[str, ...]]] = {
    TensorDataset: (_TABLES, ("tensors",)),
    Subset: (_SUBSET, ("dataset", "indices")),
    ConcatDataset: (_CONCAT, ("datasets", "cumulative_sizes")),
    StackDataset: (_STACK, ("datasets",)),
}


def _is_torchs(method: Any) -> bool:
    return getattr(getattr(method, "__code__", None), "co_filename", "") == dataset.__file__


# The same entries with each class's `__getitems__`, keyed by torch's own `__getitem__`.
_BY_METHOD = {
    methods[0]: (*entry, methods[1])
    for cls, entry in _CLASSES.items()
    for methods in [(getattr(cls, "__getitem__"), getattr(cls, "__getitems__", None))]  # noqa: B009
    if all(map(_is_torchs, filter(None, methods)))
}
_UNSIGNED_SCALARS = (
    np.uint16,
    np.uint32,
    np.uint64,
)  # Not every torch makes a tensor of a list of these.


def describe(data: Any) -> tuple[int, Any, Any] | None:
    """Returns the kind of dataset, what it holds, and its indices or keys.

    Returns None for a dataset that may do more than read rows.
    """
    cls: Any = type(data)
    if cls is torch.Tensor:
        return _TABLE, (data,), None
    if cls is np.ndarray or cls is np.memmap:
        is_odd = data.ndim == 1 and data.dtype.type in _UNSIGNED_SCALARS
        return None if is_odd else (_TABLE, (np.asarray(data),), None)
    method = getattr(cls, "__getitem__", None)
    if type(method) is not type(describe) or (entry := _BY_METHOD.get(method)) is None:
        return None
    kind, names, bulk_method = entry
    own, bulk = vars(data), getattr(data, "__getitems__", None)
    first, last = own.get(names[0]), own.get(names[-1])
    # A property could give anything, so it is not even asked unless the instance has the name too.
    if first is None or last is None:
        return None
    if getattr(data, names[0]) is not first or getattr(data, names[-1]) is not last:
        return None
    if bulk != (bulk_method and bulk_method.__get__(data)):
        return None
    if kind == _SUBSET:
        indices = _as_indices(last)
        return None if indices is None else (kind, first, indices)
    if kind == _CONCAT:
        return (kind, first, last) if type(first) is type(last) is list else None
    if kind == _STACK and type(first) is dict:
        return kind, tuple(first.values()), tuple(first)
    if type(first) not in (tuple, list) or (kind == _TABLES and not _are_tensors(first)):
        return None
    return kind, tuple(first), None


def is_all_tables(data: Any) -> bool:
    if (found := describe(data)) is None:
        return False
    kind, parts, _ = found
    return kind == _TABLE or all(map(is_all_tables, [parts] if kind == _SUBSET else parts))


def _are_tensors(tables: Any) -> bool:
    return bool(tables) and type(tables[0]) is torch.Tensor  # The gather requires one type of all.


def _as_indices(indices: Any) -> Any:
    """Returns a Subset's indices for the gather, or None if they may not all be integers.

    The gather checks the items of a list or a tuple as it reads them.
    """
    if type(indices) in (list, tuple, range):
        return indices
    if type(indices) is torch.Tensor and indices.dtype in (torch.int64, torch.int32):
        is_dense = indices.is_cpu and indices.layout is torch.strided and not indices.is_neg()
        # Unlike .numpy(), this leaves the user's tensor resizable.
        indices = np.from_dlpack(indices) if is_dense and not indices.is_nested else None
    is_array = type(indices) is np.ndarray and indices.ndim == 1
    return indices if is_array and indices.dtype in (np.int64, np.int32) else None
