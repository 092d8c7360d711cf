"""Iterates a StatefulDataLoader's samplers so that a pass can be continued from any batch."""

from __future__ import annotations

import array
import contextlib
import copy
import itertools
import warnings
import zlib
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from . import _passes, _snapshots
from ._state_format import dump_generator, load_generator

_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Samplers:
    """A loader's chain of samplers. Each list that it returns has one entry for each."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.chain = _passes.sampler_chain(loader)
        not_their_own = (None, torch.default_generator, loader.generator)
        # These shuffle from a generator that each pass seeds anew.
        self.shuffling = [
            sampler
            for sampler in self.chain
            if isinstance(sampler, _SHUFFLING) and sampler.generator in not_their_own
        ]

    def layout(self) -> list[bool]:
        return [_snapshots.is_stateful(sampler) for sampler in self.chain]

    def epochs(self) -> list[int | None]:
        epochs = (getattr(sampler, "epoch", None) for sampler in self.chain)
        return [int(epoch) if isinstance(epoch, Integral) else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, now, epoch in zip(self.chain, self.epochs(), epochs, strict=False):
            if None not in (now, epoch) and now != epoch:
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
                else:
                    sampler.epoch = epoch

    def _own_generator(self, sampler: Any) -> torch.Generator | None:
        generator = getattr(sampler, "generator", None)
        if not isinstance(generator, torch.Generator) or generator is torch.default_generator:
            return None
        return None if any(sampler is other for other in self.shuffling) else generator

    def generators(self) -> list[str | None]:
        return [dump_generator(self._own_generator(sampler)) for sampler in self.chain]

    def set_generators(self, states: list[str | None]) -> None:
        for sampler, state in zip(self.chain, states, strict=False):
            load_generator(self._own_generator(sampler), state)

    def states(self) -> list[dict[str, Any] | None]:
        return [
            {"sampler": copy.deepcopy(sampler.state_dict())} if is_stateful else None
            for sampler, is_stateful in zip(self.chain, self.layout(), strict=True)
        ]

    def set_states(self, states: list[dict[str, Any] | None], finished: bool = False) -> None:
        """Epochs and generators stay as they are now."""
        epochs, generators = self.epochs(), self.generators()
        for sampler, state in zip(self.chain, states, strict=False):
            if state is not None:
                (_snapshots.load_finished if finished else _snapshots.load)(
                    sampler, state["sampler"]
                )
        self.set_epochs(epochs)
        if finished:
            self.set_generators(generators)


class SamplerRun:
    """One pass over the samplers. A mark says how to get back to just before a given batch.

    It holds a snapshot of the samplers, from where to pull and discard, and a checksum of the
    indices, by which a sampler that does not repeat itself is noticed.
    """

    def __init__(
        self, samplers: Samplers, seed: int, every: int, mark: dict[str, Any] | None, verify: bool
    ) -> None:
        self._verify = verify
        self._samplers = samplers
        self._shuffler = torch.Generator(torch.get_default_device()).manual_seed(seed)
        self._every = every
        self._resume = mark
        if mark is None:
            start = {"position": 0, "crc": 0, "states": samplers.states()}
            mark = {"position": 0, "crc": 0, "from": {**start, "generators": samplers.generators()}}
        self.marks: dict[int, dict[str, Any]] = {mark["position"]: mark}
        self._first = mark
        self.exhausted = False

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        snapshot, goal = self._first["from"], self._first["position"]
        position, crc = snapshot["position"], snapshot["crc"]
        with self._shuffler_lent():
            tasks, source = self._open(snapshot if self._resume else None)
            pulled = list(itertools.islice(tasks, 1))
        takes_snapshots = self._every and source is not None
        while pulled:
            crc = _extend(crc, pulled[0])
            position += 1
            if self._verify and position == goal and crc != self._first["crc"]:
                _warn_of_other_order()
            if position > goal:
                self.marks[position] = {"position": position, "crc": crc, "from": snapshot}
                yield position - 1, pulled[0]
            # A snapshot counts only if a batch follows: at its end, a sampler may have rewound.
            due = takes_snapshots and position >= goal and position % self._every == 0
            later = self._snapshot(source, position, crc) if due else None
            pulled = list(itertools.islice(tasks, 1))
            if later and pulled:
                snapshot = later
                if position in self.marks:
                    self.marks[position] = {**self.marks[position], "from": snapshot}
        self.exhausted = True

    @contextlib.contextmanager
    def _shuffler_lent(self) -> Iterator[None]:
        """torch's samplers look at their generator only until they give the first index."""
        before = [(sampler, sampler.generator) for sampler in self._samplers.shuffling]
        try:
            for sampler, _ in before:
                sampler.generator = self._shuffler
            yield
        finally:
            for sampler, generator in before:
                sampler.generator = generator

    def _open(self, snapshot: dict[str, Any] | None) -> tuple[Iterator[Any], Any]:
        """The tasks; and the iterator under them, if a snapshot can tell how far it is."""
        samplers = self._samplers
        if snapshot is not None:
            samplers.set_generators(snapshot.get("generators", []))
            samplers.set_states(snapshot["states"], finished=snapshot["position"] == 0)
        outer = samplers.chain[0]
        inner = outer.sampler if type(outer) is BatchSampler else outer
        source = tasks = iter(inner)
        if snapshot is not None and "iterator" in snapshot:
            _snapshots.load(source, snapshot["iterator"])
        if inner is not outer:
            tasks = iter(BatchSampler(source, outer.batch_size, outer.drop_last))
        knows_its_place = _snapshots.is_stateful(inner) or _snapshots.is_stateful(source)
        return tasks, source if knows_its_place else None

    def _snapshot(self, source: Any, position: int, crc: int) -> dict[str, Any]:
        snapshot = {"position": position, "crc": crc, "states": self._samplers.states()}
        if _snapshots.is_stateful(source) and all(source is not s for s in self._samplers.chain):
            snapshot["iterator"] = copy.deepcopy(source.state_dict())
        return snapshot


def _extend(crc: int, indices: Any) -> int:
    try:
        return zlib.crc32(array.array("q", indices if type(indices) is list else [indices]), crc)
    except (TypeError, OverflowError):
        return crc


def _warn_of_other_order() -> None:
    warnings.warn(
        "The sampler gives another order than before the state was saved, so this epoch may "
        "repeat or miss samples. Give it state_dict() and load_state_dict(), or let it draw from "
        "a torch.Generator in its `generator` attribute.",
        stacklevel=2,
    )
