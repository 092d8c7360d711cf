"""The one way from a task to a batch: seed, load the samples, collate, take a snapshot."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import TYPE_CHECKING, Any

from shmloader._base import fields, rng, seeding
from shmloader._datasets import begin_epoch
from shmloader._transport import BATCH, EMPTY, END, Job, Start

from . import cures, dataset_state, tables
from .collate import NativeCollate
from .hosts import CallerHost, Host, WorkerHost
from .samples import IterableSamples, MapSamples, NothingLeft
from .streams import Stream

if TYPE_CHECKING:
    from .managed_samples import ManagedSamples

Load = Callable[[Any], Any]
# BATCH, EMPTY or END; the batch; the dataset's state if a snapshot is due; the bad samples.
Outcome = tuple[int, Any, Any, Sequence[tuple[Any, Any]]]


def runs_no_user_code(dataset: Any, collate_fn: Any) -> bool:
    """Whether a batch is only rows of tables, so that nothing can tell which process made it."""
    return NativeCollate.replacing(collate_fn) is not None and tables.is_all_tables(dataset)


class BatchRunner:
    """Makes one worker's batches for one epoch. `host` is the process that it runs in."""

    def __init__(self, job: Job, start: Start, host: Host) -> None:
        self._job, self._start, self._host = job, start, host
        begin_epoch()
        self._native = NativeCollate.replacing(job.collate_fn) if job.batched else None
        self._may_gather = not job.is_iterable and tables.describe(job.dataset) is not None
        if self._may_gather and start.concurrency:  # Samples are started before a gather is tried.
            self._may_gather = tables.is_all_tables(job.dataset)
        self.managed: ManagedSamples | None = None
        self._failed_on: list[Any] = []
        self.collate_s = 0.0  # The time that the last batch took to collate.
        self._warns = start.warns_of_threads and isinstance(host, CallerHost)
        self._held: seeding.HeldGenerators | None = None
        self._held_paths: set[str] = set()
        self._may_make_generators = start.seeds_held  # True until the first batch is made.
        if start.seeds_held:
            self._find_held()
        self._stream: Stream | None = None
        if start.stream:
            self._stream = Stream(job, start, is_in_worker=isinstance(host, WorkerHost))
            self._stream.begin(self)
        else:
            self.open(start.snapshot)

    def _find_held(self) -> bool:
        """Finds the generators that the dataset and collate hold. Returns whether any is new."""
        job = self._job
        held = rng.held_by(dataset=job.dataset, collate=job.collate_fn)
        if dataset_state.is_stateful(job.dataset):  # The dataset saves its own generators.
            held = {path: each for path, each in held.items() if path.startswith("collate")}
        if held.keys() <= self._held_paths:
            return False
        self._held, self._held_paths = seeding.HeldGenerators(held), set(held)
        return True

    def open(
        self,
        snapshot: dict[str, Any] | None,
        around_iter: AbstractContextManager[Any] | None = None,
    ) -> None:
        """Starts to read the dataset. An IterableDataset's `iter` runs inside `around_iter`."""
        job, start, host = self._job, self._start, self._host
        seed_key = None
        if start.seed_key and job.is_iterable:  # The dataset may shuffle in `__iter__`.
            seed_key = (*start.seed_key, -1 - start.worker)
        vars(self).pop("_samples", None)  # An earlier iterator must end before a state is loaded.
        self._samples: MapSamples | IterableSamples
        before = host.enter((start.epoch, start.worker, None, None), seed_key)
        try:
            if job.is_iterable:
                self._samples = IterableSamples(job, snapshot, host.stop_flag, around_iter)
            elif start.concurrency or start.skips_bad_samples:
                from .managed_samples import ManagedSamples  # It imports asyncio, which is slow.

                self._samples = self.managed = ManagedSamples(job, start, host.stop_flag)
            else:
                self._samples = MapSamples(job, snapshot, host.stop_flag)
        finally:
            host.leave(before)

    def prefetch(self, batch_index: int, indices: Any, param: Any) -> None:
        """With concurrency, starts to load a batch. `run` must get the batches in this order."""
        if self.managed and not (self._native and self._may_gather):
            with contextlib.suppress(TypeError):  # Bad indices, which `run` will report.
                self.managed.prefetch((self._start.epoch, batch_index, indices, param))

    def run(self, batch_index: int, indices: Any, param: Any, load: Load | None = None) -> Outcome:
        """Makes one batch. `load`, if given, replaces the usual way of loading the samples."""
        if self._warns:
            self._host.warn_of_threads()  # type: ignore[union-attr]
        if self._stream:
            return *self._stream.next(self, batch_index, indices, param), ()
        produce = self._produce_seeded if self._held else self.produce
        kind, batch = produce(batch_index, indices, param, load)
        if self._may_make_generators:
            self._may_make_generators = False
            may_repeat = not (self.managed or self._start.snapshot_every or load)
            if may_repeat and self._find_held():  # The batch drew from an unseeded generator.
                del batch
                kind, batch = self._produce_seeded(batch_index, indices, param, load)
        snapshot = self.snapshot(at_end=False) if self._start.snapshot_every else None
        if self.managed is None:
            return kind, batch, snapshot, ()
        bad, self.managed.bad = self.managed.bad, []
        return kind, batch, snapshot, bad

    def _produce_seeded(
        self, batch_index: int, indices: Any, param: Any, load: Load | None
    ) -> tuple[int, Any]:
        assert self._held and self._start.seed_key
        with self._held.seeded((*self._start.seed_key, batch_index)):
            return self.produce(batch_index, indices, param, load)

    def produce(
        self, batch_index: int, indices: Any, param: Any, load: Load | None = None
    ) -> tuple[int, Any]:
        """Loads and collates a batch. Returns BATCH and the batch, or EMPTY or END and None."""
        job, start, host = self._job, self._start, self._host
        self.collate_s, self._failed_on = 0.0, []
        info = start.epoch, batch_index, None if job.is_iterable else indices, param
        before = host.enter(info, start.seed_key and (*start.seed_key, batch_index))
        try:
            return BATCH, self._make(indices, load)
        except NothingLeft:
            return EMPTY, None
        except StopIteration:
            if not job.is_iterable:
                raise
            return END, None
        finally:
            host.leave(before)

    def load(self, indices: Any) -> Any:
        return self._samples.load(indices)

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

    def snapshot(self, at_end: bool) -> dict[str, Any] | None:
        samples = self._samples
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
