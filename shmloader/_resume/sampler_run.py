"""Reads one epoch from a loader's samplers, with seeds of its own, and keeps a checksum of it."""

from __future__ import annotations

import contextlib
import copy
import itertools
import struct
import types
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from shmloader._base import seeding
from shmloader._fetch import dataset_state, digests

from .content import Probe, Run, SamplerSnapshot
from .samplers import Samplers, Shuffler, are_equal

_CHUNK = 1 << 12  # Indices that a replay reads at once.
_NEVER_REWIND: tuple[type, ...] = (type(iter([])), types.GeneratorType)


class SamplerRun:
    """`iter` is called on the sampler once, at the first draw. It may be its own iterator."""

    def __init__(
        self,
        samplers: Samplers,
        run: Run,
        start: SamplerSnapshot | None = None,
        indices: list[int] | None = None,
    ) -> None:
        """It takes the seeds of `run`, and from `start` the iterator and the global generators.

        `indices` replaces the sampler's in an epoch that was resized.
        """
        self._samplers, self._version, self._indices = samplers, run["version"], indices
        self._saved_iterator = start and start["own_iterator"]
        self.drawn, self.crc, self.has_ended = 0, 0, False
        self.undelivered: dict[int, Any] = {}  # The indices of batches, by their number in the run.
        self.offset = 0  # The position in the epoch of its first batch.
        # For a sampler that goes on from a loaded state.
        self.goes_on_once = False  # Whether the place that it was given waits for this run.
        self.most_indices: int | None = None
        self.must_not_end = False
        self._shuffler = Shuffler(torch.get_default_device())
        self._shuffler.manual_seed(run["seed"] + 1)
        self.private: seeding.PrivateGenerators | None = None
        if samplers.may_draw and run["global_seeds"]:
            self.private = seeding.PrivateGenerators(run["global_seeds"])
            self.private.load(start["generators"] if start else {})
        self._iterator: Any = None
        self._items: Iterator[Any] | None = None

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Iterator[Any]]:
        samplers = self._samplers
        with samplers.shuffling_from(self._shuffler), self.private or contextlib.nullcontext():
            if self._items is None:
                self._iterator = iter(samplers.source if self._indices is None else self._indices)
                if self._saved_iterator:
                    dataset_state.load(self._iterator, self._saved_iterator["iterator"])
                # islice and `for` would call the iterator's `__iter__`, in which it may rewind.
                items = self._iterator
                if type(items) not in _NEVER_REWIND:
                    items = map(next, itertools.repeat(items))
                if self.most_indices is not None:
                    items = itertools.islice(items, self.most_indices)
                self._items = items
            yield self._items

    def open(self) -> None:
        with self._reading():
            pass

    def draw(self) -> list[Any]:
        """The next batch's indices in a list, which at the end is empty."""
        if self.has_ended:
            return []
        with self._reading() as items:
            drawn = self._draw(items)
        self.goes_on_once = False
        if drawn:
            self.undelivered[self.drawn - 1] = dataset_state.copy_of_indices(drawn[0])
        elif self.must_not_end:
            raise ValueError(
                "The sampler's state does not say how far it was, so this resumed epoch had too "
                "many batches. Add its position to its state_dict(), or give it a length."
            )
        return drawn

    def draw_with_probe(
        self, before: SamplerSnapshot, state_moves: bool | None
    ) -> tuple[Probe | None, bool | None]:
        """Also finds out `state_moves`, if that is not known yet."""
        number, crc = self.drawn, self.crc
        if not (drawn := self.draw()):
            return None, state_moves
        if state_moves is None:
            state_moves = not are_equal(before["states"], self._samplers.states())
        if not self.may_have_place:
            return None, state_moves
        probe: Probe = {
            "drawn": number,
            "crc": crc,
            "snapshot": before,
            "next_crc": self.extend(0, drawn[0]),
            "next_generators": self.generators_crc(),
        }
        return probe, state_moves

    def use_up_loaded_place(self) -> None:
        """For a run that is left before it has drawn. The next epoch must not get its place."""
        generators, epochs = self._samplers.generators(), self._samplers.epochs()
        with self._reading() as items:
            next(items, None)
        self._samplers.set_epochs(epochs, by_attribute=True)
        self._samplers.set_generators(generators)
        self.goes_on_once = False

    def _draw(self, items: Iterator[Any]) -> list[Any]:
        size = self._samplers.batch_size
        drawn = list(itertools.islice(items, size or 1))
        if size:
            self.has_ended = len(drawn) < size
            is_dropped = self.has_ended and self._samplers.chain[0].drop_last
            drawn = [drawn] if drawn and not is_dropped else []
        if drawn:
            self.drawn, self.crc = self.drawn + 1, self.extend(self.crc, drawn[0])
        else:
            self.has_ended = True
        return drawn

    def skip_to(self, drawn: float) -> None:
        """Draws and drops batches, at little more than the sampler's own cost."""
        if self.drawn >= drawn or self.has_ended:
            return
        with self._reading() as items:
            size = self._samplers.batch_size
            if size is None and type((self._draw(items) or [None])[0]) is int:
                size = 1
            while self.drawn < drawn and not self.has_ended:
                if size is None:
                    self._skip_batches(items, int(min(drawn - self.drawn, _CHUNK)))
                else:
                    self._skip_chunk(items, size, int(min(drawn - self.drawn, _CHUNK // size + 1)))

    def _skip_batches(self, items: Iterator[Any], count: int) -> None:
        goal = self.drawn + count
        for batch in itertools.islice(items, count):
            self.drawn, self.crc = self.drawn + 1, self.extend(self.crc, batch)
        self.has_ended = self.drawn < goal

    def _skip_chunk(self, items: Iterator[Any], size: int, count: int) -> None:
        chunk = list(itertools.islice(items, count * size))
        self.has_ended, is_batched = (
            len(chunk) < count * size,
            self._samplers.batch_size is not None,
        )
        if is_batched and self._samplers.chain[0].drop_last:
            del chunk[len(chunk) - len(chunk) % size :]
        batches = range(0, len(chunk), size)
        self.drawn += len(batches)
        try:
            self.crc = zlib.crc32(struct.Struct(f"{len(chunk)}q").pack(*chunk), self.crc)
        except (struct.error, TypeError):
            for at in batches:
                self.crc = self.extend(self.crc, chunk[at : at + size] if is_batched else chunk[at])

    def extend(self, crc: int, indices: Any) -> int:
        return digests.extend_by_indices(crc, indices, self._version)

    @property
    def uses_globals(self) -> bool:
        return self.private is not None and bool(self.private.used())

    @property
    def has_own_iterator(self) -> bool:
        """Whether the iterator has a state that is not the sampler's."""
        is_apart = self._iterator is not self._samplers.source
        return is_apart and dataset_state.is_stateful(self._iterator)

    @property
    def may_have_place(self) -> bool:
        """Whether a state could say how far it is. Around another sampler, it may be ahead."""
        return self.has_own_iterator or dataset_state.is_stateful(self._samplers.source)

    def snapshot(self, with_states: bool = True) -> SamplerSnapshot:
        snapshot = self._samplers.snapshot(with_states)
        if self.has_own_iterator:
            snapshot["own_iterator"] = {"iterator": copy.deepcopy(self._iterator.state_dict())}
        if self.private and self.may_have_place:
            snapshot["generators"] |= self.private.dump()
        return snapshot

    def generators_crc(self) -> int:
        generators = self._samplers.generators() | (self.private.dump() if self.private else {})
        return zlib.crc32("".join(sorted(generators.values())).encode())


def private_generators(seeds: list[int] | None) -> contextlib.AbstractContextManager[None]:
    return seeding.PrivateGenerators(seeds) if seeds else contextlib.nullcontext()
