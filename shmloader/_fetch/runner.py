"""The one way from a task to a batch: seed, load the samples, collate, take a snapshot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from time import perf_counter
from typing import TYPE_CHECKING, Any

from shmloader._base import fields
from shmloader._transport import BATCH, EMPTY, END, Job, Start

from . import cures, dataset_state, digests, tables
from .collate import NativeCollate
from .hosts import Host
from .samples import IterableSamples, MapSamples, NothingLeft

if TYPE_CHECKING:
    from .managed_samples import ManagedSamples

Load = Callable[[Any], Any]
# BATCH, EMPTY or END; the batch; the dataset's state if a snapshot is due; the bad samples.
Outcome = tuple[int, Any, Any, Sequence[tuple[Any, Any]]]


def runs_no_user_code(dataset: Any, collate_fn: Any) -> bool:
    """Then nothing can tell whether a batch was made in a worker."""
    return NativeCollate.replacing(collate_fn) is not None and tables.is_all_tables(dataset)


class BatchRunner:
    """Makes one lane's batches for one epoch. `host` is the process that it runs in."""

    def __init__(self, job: Job, start: Start, host: Host) -> None:
        self._job, self._start, self._host = job, start, host
        self._native = NativeCollate.replacing(job.collate_fn) if job.batched else None
        self._may_gather = not job.is_iterable and tables.describe(job.dataset) is not None
        self.managed: ManagedSamples | None = None
        self._count = 0
        self._failed_on: list[Any] = []
        self.collate_s = 0.0  # Of the last batch.
        # An iterable dataset may shuffle as it starts.
        seed_key = start.seed_key and job.is_iterable and (*start.seed_key, -1 - start.lane)
        before = host.enter((start.epoch, start.lane, None, None), seed_key or None)
        try:
            self._samples = self._open_samples()
        finally:
            host.leave(before)
        has_state = any(map(dataset_state.is_stateful, (job.dataset, self._samples.iterator)))
        self._digest: digests.Digest | None = {} if start.digests and not has_state else None

    def _open_samples(self) -> MapSamples | IterableSamples:
        job, start, stop_flag = self._job, self._start, self._host.stop_flag
        if not (start.concurrency or start.skips_bad_samples):
            return (IterableSamples if job.is_iterable else MapSamples)(
                job, start.snapshot, stop_flag
            )
        from .managed_samples import ManagedSamples  # It imports asyncio, which is slow.

        self.managed = ManagedSamples(job, start, stop_flag)
        return self.managed

    def prefetch(self, batch_index: int, indices: Any, param: Any) -> None:
        """With concurrency, starts to load a batch. `run` must get the batches in this order."""
        if self.managed and not (self._native and self._may_gather):
            with contextlib.suppress(TypeError):  # Bad indices, which `run` will report.
                self.managed.prefetch((self._start.epoch, batch_index, indices, param))

    def run(self, batch_index: int, indices: Any, param: Any, load: Load | None = None) -> Outcome:
        """`load` replaces the usual way of loading the samples."""
        job, start, host = self._job, self._start, self._host
        self._count += 1
        self.collate_s, self._failed_on = 0.0, []
        info = start.epoch, batch_index, None if job.is_iterable else indices, param
        before = host.enter(info, start.seed_key and (*start.seed_key, batch_index))
        try:
            kind, batch = BATCH, self._make(indices, load)
        except NothingLeft:
            kind, batch = EMPTY, None
        except StopIteration:
            if not job.is_iterable:
                raise
            kind, batch = END, None
        finally:
            host.leave(before)
        snapshot = self._snapshot(at_end=kind == END) if start.snapshot_every else None
        if self._digest is not None:  # Such a stream has no snapshot but this.
            snapshot = {
                "digest_before": self._digest,
                "digest": digests.extend(self._digest, batch),
            }
            self._digest = self._digest if kind == END else snapshot["digest"]
        if self.managed is None:
            return kind, batch, snapshot, ()
        bad, self.managed.bad = self.managed.bad, []
        return kind, batch, snapshot, bad

    def _make(self, indices: Any, load: Load | None) -> Any:
        job, native, lender = self._job, self._native, self._host.lender
        if native and self._may_gather and native.applies():
            try:
                batch = lender.gather(job.dataset, indices, native.as_arrays, tables.describe)
            except TypeError:  # A dtype that NumPy lacks. The collate names the field.
                batch = None
            if batch is not None:
                return batch
        samples = load(indices) if load else self._samples.load(indices)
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

    def explain(self, error: Exception, indices: Any, only_with_cure: bool = False) -> str:
        """Says where in the dataset the last `run` failed, and the cure if it knows one."""
        job, place, cure = self._job, "", ""
        with contextlib.suppress(Exception):  # Odd samples must not hide the error.
            if not self._failed_on:
                place = self._samples.place_of_error(indices)
                cure = cures.for_loading(error, job, self._start.skips_bad_samples)
            else:
                samples, indices = self._failed_on.pop(), None if job.is_iterable else indices
                if not job.is_iterable:
                    place = f"While collating dataset indices {fields.brief(indices)}."
                cure = cures.for_collating(error, job, samples, indices)
        return f"{place}\n{cure}".strip() if cure or not only_with_cure else ""
