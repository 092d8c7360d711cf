"""An epoch plan that records what it has delivered, and can start from such a record."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shmloader._fetch import StreamStart, dataset_state, runs_no_user_code
from shmloader._loader import EpochPlan, epoch_counter
from shmloader._transport import Start

from . import resizing
from .content import Content, EpochRecord, Snapshots, Workers, first_undelivered
from .sampler_log import SamplerLog


class ResumablePlan(EpochPlan):
    def __init__(
        self,
        record: EpochRecord,
        snapshots: Snapshots,
        workers: Workers | None,
        loaded_state: Content | None,
        log: SamplerLog,
        snapshot_every: int,
        on_open: Callable[[Any, ResumablePlan], None],
    ) -> None:
        self.seed = workers["seed"] if workers and workers["seed"] else record["seed"]
        self.workers = workers
        self.bad_count = record["bad_samples"]
        self._num_workers = len(record["counts"])
        # Replaced whole and never changed, so that a signal handler can save it at any moment.
        self._place = record, snapshots + [None] * (self._num_workers - len(snapshots))
        self._snapshot_every = snapshot_every
        self._on_open, self._log = on_open, log
        self._to_load = set(range(self._num_workers)) if loaded_state is not None else set()
        # Until the loop takes something from this epoch, another iter() starts from the same state.
        self.unused_state = loaded_state
        self.finished = False
        self.stream_change: str | None = None  # An attribute that a stream changed as it started.
        self._failures: list[tuple[int, int]] = []

    def open(
        self, loader: DataLoader[Any], indices: Iterator[Any], base_seed: int, rank: int
    ) -> None:
        (record, snapshots), samplers = self._place, self._log.samplers
        processes = samplers.processes()
        if record["processes"] not in (None, processes):
            raise ValueError(
                f"The state was saved within an epoch that accelerate had dealt out to "
                f"{record['processes']} processes, and cannot go on exactly on {processes}. "
                "Finish that epoch on the old number. To go on from the next epoch, call "
                f"loader.set_epoch({record['epoch'] + 1})."
            )
        self._count_epoch(loader, record["epoch"], record["seed"], rank)
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._skipped = epoch_counter(loader).skipped_batches
        if record["processes"] is None:
            order = resizing.describe_order(loader, samplers, record["seed"] + 1)
            record = {**record, "order": order}
        self._place = {**record, "rank": rank, "processes": processes}, snapshots
        if self._is_iterable:
            self._open_stream(loader)
        else:
            self._open_map(loader)
        self._on_open(loader, self)

    def _open_map(self, loader: DataLoader[Any]) -> None:
        samplers = self._log.samplers
        record, has_state = self._place[0], dataset_state.is_stateful(loader.dataset)
        rest, skipped = resizing.rest_of_epoch(loader, samplers, record), self._skipped
        tasks = self._log.tasks(record, self._snapshot_every, rest)
        self.tasks = ((position + skipped, indices) for position, indices in tasks)
        self.first_worker = first_undelivered(record) % self._num_workers
        self._snapshot_every = int(has_state)
        if self.bad_count and resizing.plain_sampler(loader, samplers) is None:
            self.bad_that_may_recur = self.bad_count
        self._seeds_held = False
        if not runs_no_user_code(loader.dataset, loader.collate_fn):
            # By the sampler's rank, so that ranks that read the same samples augment them alike.
            self._seed_key = self._seed_key or (record["seed"], samplers.rank(), self.epoch)
            self._seeds_held = True

    def _open_stream(self, loader: DataLoader[Any]) -> None:
        (record, snapshots), samplers = self._place, self._log.samplers
        self._sent, self.first_worker = list(record["counts"]), record["next_worker"]
        self.tasks = enumerate(samplers.chain[0])
        self._placeholders = next(iter(samplers.chain[0]))
        if any(record["counts"]) and not any(snapshots):
            _warn_if_stateless(loader.dataset, sum(record["counts"]))

    def place(self) -> tuple[EpochRecord, Snapshots]:
        return self._place

    @property
    def snapshots(self) -> Snapshots:
        return self._place[1]

    def start(self, worker: int) -> Start:
        snapshot = self.snapshots[worker] if worker < self._num_workers else None
        # A worker that lives on has its state, unless it read ahead of a loop that ended early.
        is_ahead = self.workers and snapshot and not snapshot["ended"] and self._snapshot_every == 1
        if worker not in self._to_load and not (is_ahead and self._is_iterable):
            snapshot = None
        self._to_load.add(worker)
        start = (
            super().start(worker)._replace(snapshot_every=self._snapshot_every, snapshot=snapshot)
        )
        if self._is_iterable:
            return start._replace(stream=self._stream_start(worker, snapshot))
        return start._replace(seeds_held=self._seeds_held)

    def _stream_start(self, worker: int, snapshot: dict[str, Any] | None) -> StreamStart:
        record = self._place[0]
        count, params = record["counts"][worker], {}
        if self.options.batch_param_fn:
            first = snapshot["count"] if snapshot and not snapshot["generators"] else 0
            indices = range(
                first * self._num_workers + worker, count * self._num_workers, self._num_workers
            )
            params = {batch_index: self.param(batch_index) for batch_index in indices}
        return StreamStart(
            seeds=record["global_seeds"],
            lasts=self.workers is not None,
            generators=self.workers["generators"][worker] if self.workers else {},
            origin=record["origins"][worker],
            delivered=count,
            digest=record["digests"][worker],
            num_workers=self._num_workers,
            placeholders=self._placeholders,
            params=params,
        )

    def failed(self, batch_index: int, worker: int) -> None:
        """It counts once the loop has gone on, for it may be a signal handler's call to save."""
        self._failures.append((batch_index, worker))

    def delivered(
        self, batch_index: int, worker: int, snapshot: dict[str, Any] | None, bad_count: int
    ) -> None:
        while self._failures:
            self._count(*self._failures.pop(0), None)
        self.bad_count += bad_count
        self._count(batch_index, worker, snapshot)

    def _count(self, batch_index: int, worker: int, snapshot: dict[str, Any] | None) -> None:
        record: EpochRecord = {**self._place[0], "bad_samples": self.bad_count}
        snapshots, position = self._place[1], batch_index - self._skipped
        if self._is_iterable and worker >= 0:
            record["counts"] = _with(record["counts"], worker, record["counts"][worker] + 1)
            record["next_worker"] = (worker + 1) % self._num_workers
            snapshot = snapshot and self._note_report(record, worker, snapshot)
        elif not self._is_iterable and batch_index >= 0:
            missing = [*record["missing"], *range(record["next"], position)]
            record["missing"] = [each for each in missing if each != position]
            record["next"] = max(record["next"], position + 1)
        if snapshot is not None:
            snapshots = _with(snapshots, worker, snapshot)
        self._place, self.unused_state = (record, snapshots), None
        if not self._is_iterable and batch_index >= 0:
            self._log.delivered(record, position)

    def _note_report(
        self, record: EpochRecord, worker: int, report: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Enters a stream's report in `record`. Returns the worker's new snapshot, if any."""
        record["digests"] = _with(record["digests"], worker, report["digest"])
        if self.workers is not None:
            record["generators"] = _with(record["generators"], worker, report["generators"])
        if report["snapshot"] is None:
            return None
        # A stream that draws random numbers is resumed from the snapshot before.
        previous = self.snapshots[worker] if report["generators"] else None
        return {
            **report["snapshot"],
            "count": record["counts"][worker],
            "digest": report["digest"],
            "generators": report["generators"],
            "previous": previous and {**previous, "previous": None},
        }

    def worker_ended(self, worker: int, snapshot: dict[str, Any] | None) -> None:
        self._failures = [failure for failure in self._failures if failure[1] != worker]
        record, snapshots = self._place[0].copy(), self._place[1]
        report = snapshot or {"digest": {}, "generators": {}, "snapshot": None}
        self.stream_change = self.stream_change or report.get("change")
        last = report["snapshot"] or {"ended": True, "earlier_pass": False}
        last = self._note_report(record, worker, {**report, "snapshot": last})
        self._place = record, _with(snapshots, worker, last)

    def finish(self) -> None:
        self.finished, self.unused_state = True, None


def lasting_workers(workers: Workers, record: EpochRecord) -> Workers:
    """A plan's `workers` for the epoch after that of `record`."""
    pairs = zip(workers["generators"], record["generators"], strict=True)
    return {**workers, "generators": [before | now for before, now in pairs]}


def _with(items: list[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _warn_if_stateless(dataset: Any, batches: int) -> None:
    if dataset_state.omits_buffer(dataset):
        lack = "leaves its shuffle buffer out of its state_dict()"
    elif not dataset_state.is_stateful(dataset):
        lack = "has no state_dict()"
    else:
        return
    warnings.warn(
        f"{type(dataset).__name__} {lack}, so resuming reads and discards the {batches} batches "
        "that were delivered. It must yield the same samples as before.",
        stacklevel=2,
    )
