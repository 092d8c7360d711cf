"""The one way from a task to a batch: seed, load the samples, collate, take a snapshot."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from shmloader._base import fields
from shmloader._transport import BATCH, END, Job, Start

from . import dataset_state, tables
from .collate import NativeCollate
from .hosts import Host
from .samples import IterableSamples, MapSamples

_SHAPE_ERRORS = ("equal size", "same shape", "not resizable", "inhomogeneous", "Sizes of tensors")


class BatchRunner:
    """Makes one lane's batches for one epoch. `host` is the process that it runs in."""

    def __init__(self, job: Job, start: Start, host: Host) -> None:
        self._job, self._start, self._host = job, start, host
        self._native = NativeCollate.replacing(job.collate_fn) if job.batched else None
        self._may_gather = not job.is_iterable and tables.describe(job.dataset) is not None
        self._count = 0
        self._failed_on: list[Any] = []
        self.collate_s = 0.0  # Of the last batch.
        # An iterable dataset may shuffle as it starts.
        seed_key = start.seed_key and job.is_iterable and (*start.seed_key, -1 - start.lane)
        before = host.enter((start.epoch, start.lane, None, None), seed_key or None)
        try:
            kind = IterableSamples if job.is_iterable else MapSamples
            self._samples = kind(job, start.snapshot, host.stop_flag)
        finally:
            host.leave(before)

    def run(self, batch_index: int, indices: Any, param: Any) -> tuple[int, Any, Any]:
        """Returns BATCH or END, the batch, and the dataset's state if a snapshot is due."""
        job, start, host = self._job, self._start, self._host
        self._count += 1
        self.collate_s, self._failed_on = 0.0, []
        info = start.epoch, batch_index, None if job.is_iterable else indices, param
        before = host.enter(info, start.seed_key and (*start.seed_key, batch_index))
        try:
            return (
                BATCH,
                self._make(indices),
                self._snapshot(False) if start.snapshot_every else None,
            )
        except StopIteration:
            if not job.is_iterable:
                raise
            return END, None, self._snapshot(True)
        finally:
            host.leave(before)

    def _make(self, indices: Any) -> Any:
        job, native, lender = self._job, self._native, self._host.lender
        if native and self._may_gather and native.applies():
            try:
                batch = lender.gather(job.dataset, indices, native.as_arrays, tables.describe)
            except TypeError:  # A dtype that NumPy lacks. The collate names the field.
                batch = None
            if batch is not None:
                return batch
        samples = self._samples.load(indices)
        started = perf_counter()
        try:
            return lender.call(
                native.function if native and native.applies() else job.collate_fn, samples
            )
        except Exception:
            self._failed_on = [samples]
            raise
        finally:
            self.collate_s = perf_counter() - started

    def _snapshot(self, at_end: bool) -> dict[str, Any] | None:
        every, samples = self._start.snapshot_every, self._samples
        if not every or (self._count % every and not at_end):
            return None
        return dataset_state.capture(self._job.dataset, samples.iterator, at_end or samples.ended)

    def explain(self, error: Exception, indices: Any) -> str:
        """Says where in the dataset the last `run` failed."""
        if not self._failed_on:
            return self._samples.place_of_error(indices)
        job, samples = self._job, self._failed_on.pop()
        lines = (
            [] if job.is_iterable else [f"While collating dataset indices {fields.brief(indices)}."]
        )
        if job.batched and any(text in str(error) for text in _SHAPE_ERRORS):
            lines.append(fields.unequal_shapes(samples, indices if lines else None) or "")
        return "\n".join(lines)
