"""What an iterator needs to know of one epoch: its tasks, its seeds and where it starts."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import astuple
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader

from shmloader._base import machine, seeding, torch_private
from shmloader._fetch import loads_in_bulk
from shmloader._transport import Start

from .options import AutomaticCount, HasOptions, Options
from .resources import EpochCounter, resources_of


def sampler_chain(loader: DataLoader[Any]) -> list[Any]:
    """Returns the loader's batch sampler or sampler, then the samplers that it wraps."""
    chain = [torch_private.index_sampler(loader)]
    for outer in chain:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(outer, name, None)
            if inner is not None and all(inner is not seen for seen in chain):
                chain.append(inner)
    return chain


def epoch_counter(loader: DataLoader[Any]) -> EpochCounter:
    return loader._epochs if isinstance(loader, Planning) else resources_of(loader).epochs


def next_epoch(loader: DataLoader[Any]) -> int:
    """Returns the epoch from `set_epoch`, else a sampler's, else the count of earlier epochs."""
    counter = epoch_counter(loader)
    if counter.given is not None:
        return counter.given
    epochs = (getattr(sampler, "epoch", None) for sampler in sampler_chain(loader))
    return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), counter.started)


class EpochPlan:
    """An epoch from its start, with stock's seeds. StatefulDataLoader's plan extends it.

    With `num_workers=0`, the training process counts as worker 0.
    """

    seed: int | None = None  # If set, it replaces the draws from the loader's generator.
    epoch: int
    first_worker = 0
    world_size = 1
    bad_count = 0  # The indices left out of the batches that were delivered or dropped.
    # The bad indices from before a resume that may come again. A state holds only their number.
    bad_that_may_recur = 0
    tasks: Iterator[tuple[int, Any]]  # Pairs of a batch index and what the sampler gave.

    def open(
        self, loader: DataLoader[Any], indices: Iterator[Any], base_seed: int, rank: int
    ) -> None:
        """Starts the epoch. Call it after the iterator has drawn its seed and begun the sampler."""
        self._count_epoch(loader, next_epoch(loader), base_seed, rank)
        # `enumerate` would call the iterator's `__iter__`, in which a sampler may start again.
        self.tasks = enumerate(
            map(next, itertools.repeat(indices)), epoch_counter(loader).skipped_batches
        )

    def _count_epoch(self, loader: DataLoader[Any], epoch: int, seed: int, rank: int) -> None:
        self.epoch, self.options, counter = epoch, Options.of(loader), epoch_counter(loader)
        self._seed_key: tuple[int, ...] | None = None
        self._param_key: tuple[int, ...] = (seed, counter.started, epoch)
        if (batch_seed := self.options.batch_seed) is not None:
            self._seed_key = (int(batch_seed), rank, epoch)
            self._param_key = (int(batch_seed), epoch)
        self.is_seeded = batch_seed is not None
        self._sent = [0] * max(loader.num_workers, 1)  # How many tasks each worker has had.
        self._is_batched = loader.batch_sampler is not None
        self._in_bulk = (
            self._is_batched
            and bool(self.options.fetch_concurrency)
            and loads_in_bulk(loader.dataset)
        )
        self.world_size = machine.world_size()
        counter.started += 1

    def share_of_window(self, indices: Any) -> float:
        """How much of one worker's reading ahead a task fills, with `fetch_concurrency`.

        The window is four times the concurrency, so that a slow sample idles no other thread.
        """
        if self._in_bulk:
            count = 2
        else:
            count = max(operator.length_hint(indices), 1) if self._is_batched else 1
        return count / (4 * (self.options.fetch_concurrency or 1))

    def start(self, worker: int) -> Start:
        """Returns what a worker is told as the epoch begins."""
        return Start(
            self.epoch,
            worker,
            self._seed_key,
            concurrency=int(self.options.fetch_concurrency or 0),
            skips_bad_samples=self.options.max_bad_samples > 0,
            warns_of_threads=self.is_seeded,
        )

    def next_batch_index(self, worker: int) -> int:
        """Numbers an iterable dataset's batches by worker, so that timing has no part in it."""
        self._sent[worker] += 1
        return (self._sent[worker] - 1) * len(self._sent) + worker

    def param(self, batch_index: int) -> Any:
        if (param_fn := self.options.batch_param_fn) is None:
            return None
        try:
            return param_fn(seeding.param_generator((*self._param_key, batch_index)))
        except StopIteration as error:  # It would end the epoch in silence.
            raise RuntimeError("batch_param_fn raised StopIteration") from error

    def delivered(
        self, batch_index: int, worker: int, snapshot: dict[str, Any] | None, bad_count: int
    ) -> None:
        """The loop got this batch, or all of its samples were bad."""
        self.bad_count += bad_count

    def failed(self, batch_index: int, worker: int) -> None:
        """The loop got an exception in this batch's place."""

    def worker_ended(self, worker: int, snapshot: dict[str, Any] | None) -> None:
        """The loop has had all of this worker's batches."""

    def finish(self) -> None:
        """The loop got StopIteration."""


class Planning(HasOptions):
    """The base class of our loaders that counts epochs and makes each epoch's plan."""

    @functools.cached_property
    def _epochs(self) -> EpochCounter:
        return EpochCounter()

    def _plan_epoch(self) -> EpochPlan:
        return EpochPlan()

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the loader starts with no workers."""
        state = {k: v for k, v in vars(self).items() if k != "_epochs"}
        state["_epoch_counts"] = astuple(self._epochs)
        if type(count := state.get("num_workers")) is AutomaticCount:
            state["_automatic_count_is_final"] = count.is_final
        return state | {"_iterator": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        own = vars(self)
        own.update(state)
        own["_epochs"] = EpochCounter(*own.pop("_epoch_counts"))
        if (is_final := own.pop("_automatic_count_is_final", None)) is not None:
            own["num_workers"] = AutomaticCount(own["num_workers"], is_final)


def plan_epoch(loader: DataLoader[Any]) -> EpochPlan:
    return loader._plan_epoch() if isinstance(loader, Planning) else EpochPlan()
