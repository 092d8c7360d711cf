"""Loads one pass's batches from a dataset, in a worker or in the caller's process."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter
from typing import Any

from torch.utils.data import Subset

from . import _fields, _snapshots
from ._protocol import Job, Start

_SHAPE_ERRORS = ("equal size", "same shape", "not resizable", "inhomogeneous", "Sizes of tensors")


class Stopped(BaseException):
    """The worker was asked to stop, and has left its batch unfinished."""


def _loads_in_bulk(dataset: Any) -> bool:
    """Whether `__getitems__` may do more than read each sample in turn, which is Subset's way."""
    method = getattr(dataset, "__getitems__", None)
    if type(dataset) is Subset and "__getitems__" not in vars(dataset):
        return _loads_in_bulk(dataset.dataset)
    return bool(method)


def _read_subset(dataset: Any, index: Any) -> Any:
    """Subset's own `__getitem__` would take an index that is a list for a batch."""
    while type(dataset) is Subset:
        dataset, index = dataset.dataset, dataset.indices[index]
    return dataset[index]


class Fetcher:
    def __init__(
        self,
        job: Job,
        start: Start,
        collate_fn: Callable[[Any], Any],
        stop_flag: Sequence[int] = b"\0",
    ) -> None:
        """No sample is begun once the first item of `stop_flag` is set."""
        self._job = job
        self._collate_fn = collate_fn
        self._stop_flag = stop_flag
        self._snapshot_every = start.snapshot_every
        self._count = 0
        self._unread: Iterator[Any] | None = None
        self._failed_on: list[Any] = []
        self.collate_s = 0.0
        self._ended = _snapshots.restore_dataset(job.dataset, start.snapshot)
        self._stream: Any = iter(job.dataset) if job.is_stream and not self._ended else None
        _snapshots.restore_iterator(self._stream, start.snapshot)

    def fetch(self, indices: Any) -> Any:
        """Raises StopIteration at the end of a stream."""
        self._count += 1
        self.collate_s, self._failed_on, self._unread = 0.0, [], None
        samples = self._read_stream(indices) if self._job.is_stream else self._read_map(indices)
        started = perf_counter()
        try:
            return self._collate_fn(samples)
        except Exception:
            self._failed_on = [samples]
            raise
        finally:
            self.collate_s = perf_counter() - started

    def _read_map(self, indices: Any) -> Any:
        dataset, stop = self._job.dataset, self._stop_flag
        if not self._job.batched:
            return dataset[indices]
        if _loads_in_bulk(dataset):
            return dataset.__getitems__(indices)
        if type(indices) is list:
            # What is left of this iterator after an error tells which sample raised it.
            indices = self._unread = iter(indices)
        if type(dataset) is Subset:
            samples = [_read_subset(dataset, index) for index in indices if not stop[0]]
        else:
            samples = [dataset[index] for index in indices if not stop[0]]
        if stop[0]:
            raise Stopped
        return samples

    def _read_stream(self, placeholders: Any) -> Any:
        if self._ended:
            raise StopIteration
        if not self._job.batched:
            return next(self._stream)
        samples, stream, stop = [], self._stream, self._stop_flag
        try:
            for _ in itertools.repeat(None, len(placeholders)):
                if stop[0]:
                    raise Stopped
                samples.append(next(stream))
        except StopIteration:
            self._ended = True
        if not samples or (self._ended and self._job.drop_last):
            raise StopIteration
        return samples

    def snapshot(self, finished: bool = False) -> dict[str, Any] | None:
        """The dataset's own state, if it has one and one is due."""
        every = self._snapshot_every
        if not every or (self._count % every and not finished):
            return None
        return _snapshots.capture(self._job.dataset, self._stream, finished or self._ended)

    def explain(self, error: Exception, indices: Any) -> str:
        """Says where in the dataset the last `fetch` failed."""
        job = self._job
        place = "" if job.is_stream else f"dataset indices {_fields.brief(indices)}"
        if self._failed_on:
            samples = self._failed_on.pop()
            lines = [f"While collating {place}."] if place else []
            if job.batched and any(text in str(error) for text in _SHAPE_ERRORS):
                lines.append(_fields.unequal_shapes(samples, indices if place else None) or "")
            return "\n".join(lines)
        if self._unread is not None and indices:
            index = indices[len(indices) - operator.length_hint(self._unread) - 1]
            place = f"dataset index {_fields.brief(index)}"
        elif place and not job.batched:
            place = f"dataset index {_fields.brief(indices)}"
        return f"While loading {place}." if place else ""
