"""Saves and restores the epochs, generators and states of a loader's samplers."""

from __future__ import annotations

import contextlib
import copy
import re
import weakref
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from shmloader._base import object_graph, rng
from shmloader._fetch import dataset_state, digests
from shmloader._loader import sampler_chain

_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Shuffler(torch.Generator):
    """Stands in for a sampler's generator while the sampler runs. It is no part of a state."""


def _is_part_of_a_state(part: Any) -> bool:
    return issubclass(type(part), Sampler) or (
        rng.is_generator(part) and type(part) is not Shuffler
    )


def _is_known(sampler: Any) -> bool:
    if type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor):
        return True
    return type(sampler).__module__.startswith(("torch.utils.data.", "accelerate."))


def _first_int(parts: list[Any], name: str) -> int | None:
    found = (getattr(part, name, None) for part in parts)
    return next((value for value in found if type(value) is int), None)


def _unwrapped(path: str) -> str:
    """accelerate wraps a batch sampler in others, depending on the job."""
    return re.sub(r"^(\.batch_sampler)+(?=\.sampler\.)", "", path)


class Samplers:
    """A loader's chain of samplers, and those that they hold. Its lists have an entry for each."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self._loaders_generator, self._dataset = loader.generator, loader.dataset
        self.chain = sampler_chain(loader)
        self._held = object_graph.find_all(
            self.chain[0],
            _is_part_of_a_state,
            avoid=lambda part: part is loader.dataset or isinstance(part, DataLoader),
            barren=vars(loader).setdefault("_barren", set()),
        )
        others = [
            part
            for part in self._held.values()
            if isinstance(part, Sampler) and all(part is not link for link in self.chain)
        ]
        self._all = self.chain + others
        # A sampler with a state answers for those that it holds.
        self._with_state = self.chain if any(self.layout()) else self._all
        not_their_own = (None, torch.default_generator, loader.generator)
        # These shuffle from a generator that each pass seeds anew.
        self.shuffling = [
            part
            for part in self._held.values()
            if isinstance(part, _SHUFFLING)
            and (part.generator in not_their_own or type(part.generator) is Shuffler)
        ]

    def found_again(self) -> Samplers:
        loader = self._loader()
        assert loader is not None
        return Samplers(loader)

    @property
    def may_draw(self) -> bool:
        """Whether any could use the global generators."""
        return not all(map(_is_known, self._all))

    def rank(self) -> int:
        return _first_int(self.chain, "rank") or _first_int(self.chain, "process_index") or 0

    def processes(self) -> int:
        """To how many accelerate deals out the batches."""
        parts = [*self.chain, self._dataset]
        accelerates = [part for part in parts if type(part).__module__.startswith("accelerate.")]
        return _first_int(accelerates, "num_processes") or 1

    def are_alike_in_all_ranks(self) -> bool:
        """Whether a state has nothing of theirs but epochs."""
        has_state = any(map(dataset_state.is_stateful, self._all))
        return not (has_state or self.shuffling or self._generators())

    @contextlib.contextmanager
    def shuffling_from(self, shuffler: Shuffler) -> Iterator[None]:
        before = [(sampler, sampler.generator) for sampler in self.shuffling]
        try:
            for sampler, _ in before:
                sampler.generator = shuffler
            yield
        finally:
            for sampler, generator in before:
                sampler.generator = generator

    @contextlib.contextmanager
    def put_back(self) -> Iterator[None]:
        """After the block, they have the attributes and the generators' states of before it."""
        before = [(vars(each), dict(vars(each))) for each in self._all if hasattr(each, "__dict__")]
        try:
            with rng.rewound(self._generators().values()):
                yield
        finally:
            for attributes, earlier in before:
                attributes.clear()
                attributes.update(earlier)

    def attributes(self) -> digests.Digest:
        """Checksums of what a user's samplers hold, and a state lacks."""
        if not self.may_draw or any(self.layout()):
            return {}

        def is_saved_apart(part: Any) -> bool:
            is_sampler = issubclass(type(part), Sampler)
            has_state = is_sampler and dataset_state.is_stateful(part)
            return has_state or part is self._dataset or issubclass(type(part), DataLoader)

        found = digests.of_whole_attributes(self.chain[0], is_saved_apart)
        return {path: crc for path, crc in found.items() if not path.endswith(".epoch")}

    def layout(self) -> list[bool]:
        return [dataset_state.is_stateful(sampler) for sampler in self.chain]

    def epochs(self) -> list[int | None]:
        epochs = (getattr(sampler, "epoch", None) for sampler in self._all)
        return [int(epoch) if isinstance(epoch, Integral) else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None]) -> None:
        for sampler, epoch in zip(self._all, epochs, strict=False):
            # Only now, because the sampler that holds this one may have passed its epoch on.
            now = getattr(sampler, "epoch", None)
            if epoch is not None and isinstance(now, Integral) and now != epoch:
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
                else:
                    sampler.epoch = epoch

    def set_hidden_epochs(self, epoch: int) -> None:
        """For samplers whose own state may have brought back an epoch under another name."""
        for sampler, number in zip(self.chain, self.epochs(), strict=False):
            set_epoch = getattr(sampler, "set_epoch", None)
            if number is None and dataset_state.is_stateful(sampler) and callable(set_epoch):
                set_epoch(epoch)

    def _generators(self) -> dict[str, Any]:
        """By their paths. The loader's own counts only if a user's sampler may draw from it."""
        unused = None if self.may_draw else self._loaders_generator
        found = {
            path: part
            for path, part in self._held.items()
            if rng.is_generator(part) and not (rng.is_global(part) or part is unused)
        }
        return {_unwrapped(path): part for path, part in rng.without_addresses(found).items()}

    def generators(self) -> dict[str, str]:
        return {path: rng.dump(part) for path, part in self._generators().items()}

    def set_generators(self, states: dict[str, str]) -> None:
        generators = self._generators()
        for path, state in states.items():
            if _unwrapped(path) in generators:
                rng.load(generators[_unwrapped(path)], state)

    def without_owner(self, states: dict[str, str]) -> dict[str, str]:
        generators = self._generators()
        return {path: state for path, state in states.items() if _unwrapped(path) not in generators}

    def states(self) -> list[dict[str, Any] | None]:
        return [
            {"sampler": copy.deepcopy(sampler.state_dict())}
            if dataset_state.is_stateful(sampler)
            else None
            for sampler in self._with_state
        ]

    def set_states(self, states: list[dict[str, Any] | None], finished: bool = False) -> None:
        """Epochs and generators stay as they are now."""
        epochs, generators = self.epochs(), self.generators()
        for sampler, state in zip(self._with_state, states, strict=False):
            if state is None or not dataset_state.is_stateful(sampler):
                continue
            if finished:
                dataset_state.load_finished(sampler, state["sampler"])
            else:
                dataset_state.load(sampler, state["sampler"])
        self.set_epochs(epochs)
        if finished:
            self.set_generators(generators)
