"""One pass over a loader: its epoch, the batches in it and their parameters."""

from __future__ import annotations

from collections.abc import Iterator
from numbers import Integral
from typing import Any

from torch.utils.data import DataLoader

from . import _compat, _seeding
from ._options import Options
from ._protocol import Start


def sampler_chain(loader: DataLoader[Any]) -> list[Any]:
    """The loader's batch sampler or sampler, then those that it wraps."""
    chain = [_compat.index_sampler(loader)]
    for outer in chain:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(outer, name, None)
            if inner is not None and all(inner is not seen for seen in chain):
                chain.append(inner)
    return chain


def sampler_epoch(loader: DataLoader[Any]) -> int | None:
    epochs = (getattr(sampler, "epoch", None) for sampler in sampler_chain(loader))
    return next((int(epoch) for epoch in epochs if isinstance(epoch, Integral)), None)


def next_epoch(loader: DataLoader[Any]) -> int:
    given: int | None = getattr(loader, "_shmloader_epoch", None)
    if given is None:
        given = sampler_epoch(loader)
    return getattr(loader, "_shmloader_passes", 0) if given is None else given


class Pass:
    """StatefulDataLoader extends it with what a resume needs."""

    first_worker = 0

    def __init__(
        self, loader: DataLoader[Any], indices: Iterator[Any], seed: int, rank: int, epoch: int
    ) -> None:
        options = Options.of(loader)
        count = getattr(loader, "_shmloader_passes", 0)
        loader._shmloader_passes = count + 1
        self.epoch = epoch
        self.max_worker_restarts = options.max_worker_restarts
        self.is_seeded = options.batch_seed is not None
        self._param_fn = options.batch_param_fn
        self._seed_key: tuple[int, ...] | None = None
        self._param_key: tuple[int, ...] = (seed, count, epoch)
        if options.batch_seed is not None:
            self._seed_key = (int(options.batch_seed), rank, epoch)
            self._param_key = (int(options.batch_seed), epoch)
        self._lanes = max(loader.num_workers, 1)
        self._sent = [0] * self._lanes
        # Pairs of a batch index and what the sampler gave.
        self.tasks: Iterator[tuple[int, Any]] = enumerate(
            indices, getattr(loader, "_shmloader_skipped", 0)
        )

    def start(self, worker: int) -> Start:
        return Start(self.epoch, self._seed_key)

    def next_in_stream(self, worker: int) -> int:
        """A stream's batches are numbered by worker, so that timing has no part in it."""
        self._sent[worker] += 1
        return (self._sent[worker] - 1) * self._lanes + worker

    def param(self, batch_index: int) -> Any:
        if self._param_fn is None:
            return None
        try:
            return self._param_fn(_seeding.param_generator((*self._param_key, batch_index)))
        except StopIteration as error:  # It would end the epoch in silence.
            raise RuntimeError("batch_param_fn raised StopIteration") from error

    def replays(self, worker: int) -> Iterator[tuple[int, Any]]:
        """Tasks that `worker` must run again, and discard, to reach where it was."""
        return iter(())

    def delivered(self, batch_index: int, worker: int, snapshot: dict[str, Any] | None) -> None:
        """The loop got this batch, or its error."""

    def stream_ended(self, worker: int, snapshot: dict[str, Any] | None) -> None:
        """The loop has had all of this worker's batches."""

    def finish(self) -> None:
        """The loop got StopIteration."""


def seed_source(loader: DataLoader[Any]) -> DataLoader[Any]:
    """What stock's base class draws its seeds from: a StatefulDataLoader has a stand-in."""
    upcoming = getattr(loader, "_shmloader_upcoming", None)
    return loader if upcoming is None else upcoming.stand_in


def open_pass(loader: DataLoader[Any], indices: Iterator[Any], seed: int, rank: int) -> Pass:
    if upcoming := getattr(loader, "_shmloader_upcoming", None):
        opened: Pass = upcoming.open(rank)
        return opened
    return Pass(loader, indices, seed, rank, next_epoch(loader))
