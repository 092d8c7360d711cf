"""Loads one pass's batches from a dataset, in a worker or in the caller's process."""

from __future__ import annotations

import operator
from collections.abc import Callable
from time import perf_counter
from typing import Any

from . import _compat, _fields, _snapshots
from ._protocol import Job, Start

_SHAPE_ERRORS = ("equal size", "same shape", "not resizable", "inhomogeneous", "Sizes of tensors")


class _Collate:
    """Times the collate function, and keeps the samples that it fails on."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self.seconds = 0.0
        self.failed_on: list[Any] = []

    def __call__(self, samples: Any) -> Any:
        started = perf_counter()
        try:
            return self._function(samples)
        except Exception:
            self.failed_on = [samples]
            raise
        finally:
            self.seconds = perf_counter() - started


class Fetcher:
    def __init__(self, job: Job, start: Start, collate_fn: Callable[[Any], Any]) -> None:
        self._job = job
        self._snapshot_every = start.snapshot_every
        self._count = 0
        self._unread: Any = None
        self.collate = _Collate(collate_fn)
        self._fetcher = _snapshots.restore(job.dataset, start.snapshot, self._create)
        self._reads_one_by_one = (
            job.batched and not job.is_stream and not getattr(job.dataset, "__getitems__", None)
        )

    def _create(self) -> Any:
        job = self._job
        return _compat.create_fetcher(
            job.dataset, job.is_stream, job.batched, self.collate, job.drop_last
        )

    def fetch(self, indices: Any) -> Any:
        """Raises StopIteration at the end of a stream."""
        self._count += 1
        self.collate.seconds = 0.0
        self.collate.failed_on = []
        self._unread = None
        if self._reads_one_by_one and type(indices) is list:
            # What is left of this iterator after an error tells which sample raised it.
            indices = self._unread = iter(indices)
        return self._fetcher.fetch(indices)

    def snapshot(self, finished: bool = False) -> dict[str, Any] | None:
        """The dataset's own state, if it has one and one is due."""
        every = self._snapshot_every
        if not every or (self._count % every and not finished):
            return None
        return _snapshots.capture(self._job.dataset, self._fetcher, finished)

    def explain(self, error: Exception, indices: Any) -> str:
        """Says where in the dataset the last `fetch` failed."""
        job = self._job
        place = "" if job.is_stream else f"dataset indices {_fields.brief(indices)}"
        if self.collate.failed_on:
            samples = self.collate.failed_on.pop()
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
