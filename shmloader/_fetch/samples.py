"""Loads the samples of one batch, from a map dataset or an iterable one."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.data import Subset

from shmloader._base import fields
from shmloader._transport import Job

from . import dataset_state


class Stopped(BaseException):
    """The worker was asked to stop, and has left its batch unfinished."""


class NothingLeft(BaseException):
    """Every sample of the batch was left out."""


def loads_in_bulk(dataset: Any) -> bool:
    """Whether `__getitems__` may do more than read each sample in turn, which is Subset's way."""
    method = getattr(dataset, "__getitems__", None)
    if type(dataset) is Subset and "__getitems__" not in vars(dataset):
        return loads_in_bulk(dataset.dataset)
    return bool(method)


def read_subset(dataset: Any, index: Any) -> Any:
    """Reads one sample. Subset's own `__getitem__` would take a list index for a batch."""
    while type(dataset) is Subset:
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset[index]


class MapSamples:
    """Reads a map-style dataset. It begins no sample once `stop_flag[0]` is set."""

    iterator = None

    def __init__(self, job: Job, snapshot: dict[str, Any] | None, stop_flag: Sequence[int]) -> None:
        self._job = job
        self._stop_flag = stop_flag
        self._unread: Iterator[Any] | None = None
        self.ended = dataset_state.restore_dataset(job.dataset, snapshot)

    def load(self, indices: Any) -> Any:
        dataset, stop, self._unread = self._job.dataset, self._stop_flag, None
        if not self._job.batched:
            return dataset[indices]
        if loads_in_bulk(dataset):
            return dataset.__getitems__(indices)
        if type(indices) is list:
            # What is left of this iterator after an error tells which sample raised it.
            indices = self._unread = iter(indices)
        if type(dataset) is Subset:
            samples = [read_subset(dataset, index) for index in indices if not stop[0]]
        else:
            samples = [dataset[index] for index in indices if not stop[0]]
        if stop[0]:
            raise Stopped
        return samples

    def place_of_error(self, indices: Any) -> str:
        if self._unread is not None and indices:
            indices = indices[len(indices) - operator.length_hint(self._unread) - 1]
        elif self._job.batched:
            return f"While loading dataset indices {fields.brief(indices)}."
        return f"While loading dataset index {fields.brief(indices)}."


class IterableSamples:
    """Reads an iterable dataset. `load` raises StopIteration at its end."""

    def __init__(
        self,
        job: Job,
        snapshot: dict[str, Any] | None,
        stop_flag: Sequence[int],
        around_iter: AbstractContextManager[Any] | None,
    ) -> None:
        self._job = job
        self._stop_flag = stop_flag
        self.ended = dataset_state.restore_dataset(job.dataset, snapshot)
        with around_iter or nullcontext():
            self.iterator: Any = None if self.ended else iter(job.dataset)
        dataset_state.restore_iterator(self.iterator, snapshot)

    def load(self, placeholders: Any) -> Any:
        if self.ended:
            raise StopIteration
        if not self._job.batched:
            return next(self.iterator)
        samples, iterator, stop = [], self.iterator, self._stop_flag
        try:
            for _ in placeholders:
                if stop[0]:
                    raise Stopped
                samples.append(next(iterator))
        except StopIteration:
            self.ended = True
        if not samples or (self.ended and self._job.drop_last):
            raise StopIteration
        return samples

    def place_of_error(self, placeholders: Any) -> str:
        return ""
