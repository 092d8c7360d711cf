"""Looks through torch's own Subset and ConcatDataset, whose work is known."""

from __future__ import annotations

import bisect
import numbers
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset


def as_integer(index: Any) -> int | None:
    if type(index) is int:
        return index
    if isinstance(index, torch.Tensor) and index.ndim == 0 and index.dtype is not torch.uint8:
        index = index.item()
    if isinstance(index, bool) or not isinstance(index, numbers.Integral):
        return None
    return int(index)


def parts_of(dataset: Any) -> Iterator[Any]:
    """The datasets that do the loading. One may come several times."""
    if type(dataset) is Subset:
        yield from parts_of(dataset.dataset)
    elif type(dataset) is ConcatDataset:
        for each in dataset.datasets:
            yield from parts_of(each)
    else:
        yield dataset


def locate(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The part that `dataset[index]` reads, and its index there.

    It stops at a ConcatDataset that has no such sample, which can then raise its own error.
    """
    while True:
        if type(dataset) is Subset:
            dataset, index = dataset.dataset, dataset.indices[index]
        elif type(dataset) is ConcatDataset:
            if as_integer(index) is None or not -len(dataset) <= index < len(dataset):
                return dataset, index
            if index < 0:
                index = index + len(dataset)
            position = bisect.bisect_right(dataset.cumulative_sizes, index)
            if position:
                index = index - dataset.cumulative_sizes[position - 1]
            dataset = dataset.datasets[position]
        else:
            return dataset, index


def behind_subsets(dataset: Any) -> Any:
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return dataset


def reads_batches(dataset: Any) -> bool:
    """A Subset always has `__getitems__`, but may only read each sample in turn."""
    return callable(getattr(behind_subsets(dataset), "__getitems__", None))
