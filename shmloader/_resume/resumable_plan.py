"""An epoch plan that records what it has delivered, and can start from such a record."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from shmloader._fetch import dataset_state
from shmloader._loader import EpochPlan, epoch_counter
from shmloader._transport import Start

from . import resizing
from .sampler_run import SamplerRun
from .sampler_state import Samplers

Record = dict[str, Any]
Snapshots = list[dict[str, Any] | None]  # Of each worker's copy of the dataset.


def new_record(seed: int, epoch: int, samplers: Samplers, lanes: int) -> Record:
    return {
        "seed": seed,
        "epoch": epoch,
        "sampler_epochs": samplers.epochs(),
        # Of a map dataset: all batches before `next` were delivered, but for those in `missing`.
        "next": 0,
        "missing": [],
        "mark": None,
        # Of an iterable dataset, by lane: batches delivered, and how many its snapshot covers.
        "counts": [0] * lanes,
        "covered": [0] * lanes,
        "next_worker": 0,
    }


def count_delivered(record: Record) -> int:
    return int(record["next"] - len(record["missing"]) + sum(record["counts"]))


class ResumablePlan(EpochPlan):
    def __init__(
        self,
        record: Record,
        snapshots: Snapshots,
        loaded_state: dict[str, Any] | None,
        snapshot_every: int,
        on_open: Callable[[Any, ResumablePlan], None],
    ) -> None:
        self.seed, self.bad_count = record["seed"], record.get("bad_samples", 0)
        self._lanes = len(record["counts"])
        # Replaced whole and never changed, so that a signal handler can save it at any moment.
        self._place = record, snapshots + [None] * (self._lanes - len(snapshots))
        self._snapshot_every = snapshot_every
        self._on_open = on_open
        self._to_load = set(range(self._lanes)) if loaded_state is not None else set()
        # Until the loop takes something from this epoch, another iter() starts from the same state.
        self.unused_state = loaded_state
        self.finished = False
        self.samplers: Samplers | None = None  # As they were found once they had started.
        self._failures: list[tuple[int, int]] = []

    def open(
        self, loader: DataLoader[Any], indices: Iterator[Any], base_seed: int, rank: int
    ) -> None:
        (record, snapshots), samplers = self._place, Samplers(loader)
        self._count_epoch(loader, record["epoch"], record["seed"], rank)
        self._is_iterable = isinstance(loader.dataset, IterableDataset)
        self._skipped = epoch_counter(loader).skipped_batches
        now = {"rank": rank, **_sharding(loader, samplers)}
        if record.get("processes", now["processes"]) != now["processes"]:
            raise ValueError(
                f"The state was saved within an epoch that accelerate had dealt out to "
                f"{record['processes']} processes, and cannot go on exactly on {now['processes']}. "
                "Finish that epoch on the old number, or use a state from between epochs."
            )
        # Lightning gives every rank the state of the first, whose indices were others.
        verify = "rank" in record and all(record.get(key, now[key]) == now[key] for key in now)
        if record["mark"] is None:
            now["order"] = resizing.describe_order(loader, samplers, record["seed"] + 1)
        self._place = {**record, **now}, snapshots
        # The lanes whose replay is to be compared with what was delivered.
        replayed = zip(record["counts"], record["covered"], strict=True)
        self._unverified = {
            n for n, (had, covered) in enumerate(replayed) if verify and had > covered
        }
        rest = None
        if "resized" in record:
            rest = (
                record["resized"]["first_batch"],
                resizing.rest_of_epoch(loader, samplers, record),
            )
        self.run = SamplerRun(
            samplers, record["seed"] + 1, self._snapshot_every, record["mark"], verify, rest
        )
        if self._is_iterable:
            self._sent, self.first_lane = list(record["counts"]), record["next_worker"]
            self.tasks = enumerate(samplers.chain[0])
            self._blank_task = next(iter(samplers.chain[0]))
            if record["counts"] != record["covered"] and not (
                any(snapshots) or dataset_state.is_stateful(loader.dataset)
            ):
                _warn_of_replay(loader.dataset, sum(record["counts"]))
        else:
            self._snapshot_every = int(dataset_state.is_stateful(loader.dataset))
            self.first_lane = _frontier(record) % self._lanes
            self.tasks = _undelivered(self.run, record, self._skipped)
        self._on_open(loader, self)

    def place(self) -> tuple[Record, Snapshots]:
        marks = dict(self.run.marks)  # First: a mark goes only after the place has passed it.
        record, snapshots = self._place
        nearest = marks[max(position for position in marks if position <= _frontier(record))]
        return {**record, "mark": None if self._is_iterable else nearest}, snapshots

    @property
    def snapshots(self) -> Snapshots:
        return self._place[1]

    def start(self, lane: int) -> Start:
        # A worker that lives on has its state already. One that is replaced does not.
        snapshot = self.snapshots[lane] if lane in self._to_load and lane < self._lanes else None
        self._to_load.add(lane)
        return (
            super()
            .start(lane)
            ._replace(
                snapshot_every=self._snapshot_every, snapshot=snapshot, digests=self._is_iterable
            )
        )

    def replays(self, lane: int) -> Iterator[tuple[int, Any, Any]]:
        if not self._is_iterable:
            return
        record, _ = self._place
        for count in range(record["covered"][lane], record["counts"][lane]):
            batch_index = count * self._lanes + lane
            yield batch_index, self._blank_task, self.param(batch_index)

    def failed(self, batch_index: int, lane: int) -> None:
        """It counts once the loop has gone on, for it may be a signal handler's call to save."""
        self._failures.append((batch_index, lane))

    def delivered(
        self, batch_index: int, lane: int, snapshot: dict[str, Any] | None, bad_count: int
    ) -> None:
        while self._failures:
            self._count(*self._failures.pop(0), None)
        self.bad_count += bad_count
        self._count(batch_index, lane, snapshot)

    def _count(self, batch_index: int, lane: int, snapshot: dict[str, Any] | None) -> None:
        record, snapshots = dict(self._place[0]), self._place[1]
        position = batch_index - self._skipped
        if self.bad_count:
            record["bad_samples"] = self.bad_count
        if snapshot and "digest" in snapshot:
            self._verify_replay(lane, snapshot["digest_before"])
            digests = record.get("digests", [None] * self._lanes)
            record["digests"], snapshot = _with(digests, lane, snapshot["digest"]), None
        if snapshot is not None:
            snapshots = _with(snapshots, lane, snapshot)
        if self._is_iterable and lane >= 0:
            count = record["counts"][lane] + 1
            record["counts"] = _with(record["counts"], lane, count)
            record["next_worker"] = (lane + 1) % self._lanes
            if snapshot is not None:
                record["covered"] = _with(record["covered"], lane, count)
        elif not self._is_iterable and batch_index >= 0:
            missing = [*record["missing"], *range(record["next"], position)]
            record["missing"] = [each for each in missing if each != position]
            record["next"] = max(record["next"], position + 1)
        self._place, self.unused_state = (record, snapshots), None
        if not self._is_iterable and batch_index >= 0:
            # Only the first batch that is missing, now or later, can need its mark.
            self.run.marks.pop(position, None)

    def _verify_replay(self, lane: int, replayed: dict[str, int]) -> None:
        record, _ = self._place
        if lane in self._unverified and "digests" in record:
            self._unverified.remove(lane)
            if (saved := record["digests"][lane]) is not None and saved != replayed:
                self._unverified.clear()
                _warn_of_other_samples(record["counts"][lane], lane, saved, replayed)

    def lane_ended(self, lane: int, snapshot: dict[str, Any] | None) -> None:
        if not snapshot or "digest" in snapshot:  # There is none if it ended within its replay.
            self._verify_replay(lane, snapshot["digest_before"] if snapshot else {})
            snapshot = None
        self._failures = [failure for failure in self._failures if failure[1] != lane]
        record, snapshots = self._place
        self._place = (
            {**record, "covered": _with(record["covered"], lane, record["counts"][lane])},
            _with(snapshots, lane, snapshot or {"ended": True, "earlier_pass": False}),
        )

    def finish(self) -> None:
        self.finished, self.unused_state = True, None


def _sharding(loader: DataLoader[Any], samplers: Samplers) -> Record:
    def first(name: str, parts: list[Any], default: int) -> int:
        found = (getattr(part, name, None) for part in parts)
        return next((value for value in found if type(value) is int), default)

    parts = [*samplers.chain, loader.dataset]
    accelerates = [part for part in parts if type(part).__module__.startswith("accelerate.")]
    return {
        "sampler_rank": first("rank", samplers.chain, 0),
        "processes": first("num_processes", accelerates, 1),
    }


def _frontier(record: Record) -> int:
    return int(min(record["missing"], default=record["next"]))


def _with(items: list[Any], position: int, item: Any) -> list[Any]:
    return [*items[:position], item, *items[position + 1 :]]


def _undelivered(run: SamplerRun, record: Record, skipped: int) -> Iterator[tuple[int, Any]]:
    for position, indices in run:
        if position >= record["next"] or position in record["missing"]:
            yield position + skipped, indices
        else:
            del run.marks[position]


def _warn_of_replay(dataset: Any, batches: int) -> None:
    warnings.warn(
        f"{type(dataset).__name__} has no state_dict(), so resuming reads and discards the "
        f"{batches} batches that were delivered. It must yield the same samples as before.",
        stacklevel=2,
    )


def _warn_of_other_samples(
    batches: int, lane: int, saved: dict[str, int], replayed: dict[str, int]
) -> None:
    differ = [path for path in saved | replayed if saved.get(path) != replayed.get(path)]
    warnings.warn(
        f"The dataset did not repeat itself: worker {lane}'s first {batches} batches differ from "
        f"those that were delivered before the state was saved, in {', '.join(differ[:4])}. Unless "
        "that is only random augmentation, this epoch repeats some samples and loses others. Give "
        "the dataset state_dict() and load_state_dict(), or seed its shuffle by the epoch.",
        RuntimeWarning,
        stacklevel=2,
    )
