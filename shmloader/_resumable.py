"""A pass that records what it has delivered, and can start from such a record."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from . import _snapshots
from ._passes import Pass
from ._protocol import Start
from ._sampler_run import SamplerRun
from ._samplers import Samplers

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
        # Of a stream, by worker: batches delivered, and how many of them its snapshot covers.
        "counts": [0] * lanes,
        "covered": [0] * lanes,
        "next_worker": 0,
    }


def count_delivered(record: Record) -> int:
    return int(record["next"] - len(record["missing"]) + sum(record["counts"]))


class ResumablePass(Pass):
    def __init__(
        self,
        loader: DataLoader[Any],
        rank: int,
        record: Record,
        snapshots: Snapshots,
        loaded_state: dict[str, Any] | None,
        snapshot_every: int,
    ) -> None:
        super().__init__(loader, iter(()), record["seed"], rank, record["epoch"])
        self._is_stream = isinstance(loader.dataset, IterableDataset)
        self._skipped: int = getattr(loader, "_shmloader_skipped", 0)
        self._to_load = [loaded_state is not None] * self._lanes
        # Until the loop takes something from this pass, another iter() starts from the same state.
        self.unused_state = loaded_state
        # Replaced whole and never changed, so that a signal handler can save it at any moment.
        self._place = {**record, "rank": rank}, snapshots + [None] * (self._lanes - len(snapshots))
        self.finished = False
        samplers = Samplers(loader)
        # Lightning gives every rank the state of the first, whose indices were others.
        verify = record.get("rank") == rank
        self.run = SamplerRun(samplers, record["seed"] + 1, snapshot_every, record["mark"], verify)
        if self._is_stream:
            self._snapshot_every = snapshot_every
            self._sent, self.first_worker = list(record["counts"]), record["next_worker"]
            self.tasks = enumerate(samplers.chain[0])
            self._blank_task = next(iter(samplers.chain[0]))
            if record["counts"] != record["covered"] and not (
                any(snapshots) or _snapshots.is_stateful(loader.dataset)
            ):
                _warn_of_replay(loader.dataset, sum(record["counts"]))
        else:
            self._snapshot_every = int(_snapshots.is_stateful(loader.dataset))
            self.first_worker = _frontier(record) % self._lanes
            self.tasks = _undelivered(self.run, record, self._skipped)

    def place(self) -> tuple[Record, Snapshots]:
        marks = dict(self.run.marks)  # First: a mark goes only after the place has passed it.
        record, snapshots = self._place
        nearest = marks[max(position for position in marks if position <= _frontier(record))]
        return {**record, "mark": None if self._is_stream else nearest}, snapshots

    @property
    def snapshots(self) -> Snapshots:
        return self._place[1]

    def start(self, worker: int) -> Start:
        # A worker that lives on has its state already. One that is replaced does not.
        snapshot = self.snapshots[worker] if self._to_load[worker] else None
        self._to_load[worker] = True
        return (
            super().start(worker)._replace(snapshot_every=self._snapshot_every, snapshot=snapshot)
        )

    def replays(self, worker: int) -> Iterator[tuple[int, Any]]:
        if not self._is_stream:
            return iter(())
        record, _ = self._place
        counts = range(record["covered"][worker], record["counts"][worker])
        return zip((n * self._lanes + worker for n in counts), itertools.repeat(self._blank_task))

    def delivered(self, batch_index: int, worker: int, snapshot: dict[str, Any] | None) -> None:
        record, snapshots = dict(self._place[0]), self._place[1]
        position = batch_index - self._skipped
        if snapshot is not None:
            snapshots = _with(snapshots, worker, snapshot)
        if self._is_stream and worker >= 0:
            count = record["counts"][worker] + 1
            record["counts"] = _with(record["counts"], worker, count)
            record["next_worker"] = (worker + 1) % self._lanes
            if snapshot is not None:
                record["covered"] = _with(record["covered"], worker, count)
        elif not self._is_stream and batch_index >= 0:
            missing = [*record["missing"], *range(record["next"], position)]
            record["missing"] = [each for each in missing if each != position]
            record["next"] = max(record["next"], position + 1)
        self._place, self.unused_state = (record, snapshots), None
        if not self._is_stream and batch_index >= 0:
            # Only the first batch that is missing, now or later, can need its mark.
            self.run.marks.pop(position, None)

    def stream_ended(self, worker: int, snapshot: dict[str, Any] | None) -> None:
        record, snapshots = self._place
        self._place = (
            {**record, "covered": _with(record["covered"], worker, record["counts"][worker])},
            _with(snapshots, worker, snapshot or {"ended": True, "earlier_pass": False}),
        )

    def finish(self) -> None:
        self.finished, self.unused_state = True, None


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
