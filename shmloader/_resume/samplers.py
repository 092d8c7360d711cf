"""Finds a loader's samplers, and saves and restores their epochs, generators and states."""

from __future__ import annotations

import contextlib
import copy
import re
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from shmloader._base import Incomparable, digest, object_graph, rng
from shmloader._fetch import dataset_state
from shmloader._loader import known_samplers, sampler_chain

from .content import Generators, SamplerSnapshot

_SHUFFLING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_MOST_ITEMS = 1024  # Of a container in a sampler with a state, which may hold a whole corpus.


class Shuffler(torch.Generator):
    """Stands in for a sampler's generator while the sampler runs. It is no part of a state."""


def _is_part_of_a_state(part: Any) -> bool:
    return issubclass(type(part), Sampler) or (
        rng.is_generator(part) and type(part) is not Shuffler
    )


def _is_torchs(sampler: Any) -> bool:
    """Or accelerate's, or a plain sequence of indices."""
    if type(sampler) in (list, tuple, range, np.ndarray, torch.Tensor):
        return True
    return type(sampler).__module__.startswith(("torch.utils.data.", "accelerate."))


def _first_int(parts: list[Any], name: str) -> int | None:
    found = (getattr(part, name, None) for part in parts)
    return next((value for value in found if type(value) is int), None)


def _unwrapped(path: str) -> str:
    """accelerate wraps a batch sampler in others, depending on the job."""
    return re.sub(r"^(\.batch_sampler)+(?=\.sampler\.)", "", path)


def _without_repeats(parts: list[Any]) -> list[Any]:
    return list({id(part): part for part in parts}.values())


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def are_equal(one: Any, other: Any) -> bool:
    """Takes the user's states. Ones that cannot be compared differ."""
    try:
        return digest(one) == digest(other)
    except Incomparable:
        return False


class Samplers:
    """A loader's chain of samplers, and those that they hold. Its lists have an entry for each."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loaders_generator, self._dataset = loader.generator, loader.dataset
        self._barren: set[tuple[str, int, int]] = set()
        self.chain = sampler_chain(loader)
        outer = self.chain[0]
        # The sampler that is read, and the size of the batches that are made of its indices.
        self.source: Any = outer.sampler if type(outer) is BatchSampler else outer
        self.batch_size: int | None = outer.batch_size if type(outer) is BatchSampler else None
        # The chain goes on through Lightning's wrapper, which keeps its sampler elsewhere.
        self._layers = _without_repeats([*self.chain, *known_samplers.layers(self.chain[-1])])
        self.search()

    def are_of(self, loader: DataLoader[Any]) -> bool:
        ours = [self._loaders_generator, *self.chain]
        return list(map(id, ours)) == list(map(id, [loader.generator, *sampler_chain(loader)]))

    def search(self) -> None:
        """Finds the samplers and generators that they hold now."""

        def is_apart(part: Any) -> bool:
            return part is self._dataset or isinstance(part, DataLoader)

        if dataset_state.is_stateful(self.source):
            near = object_graph.reachable(self.chain[0], "", avoid=is_apart, most_items=_MOST_ITEMS)
            held = {path: part for path, part in near if _is_part_of_a_state(part)}
        else:
            held = object_graph.find_all(self.chain[0], _is_part_of_a_state, is_apart, self._barren)
        inner = [part for part in held.values() if isinstance(part, Sampler)]
        self.all = _without_repeats([*self.chain, *inner, *self._layers])
        # A sampler with a state answers for those that it holds.
        self._with_state = self.chain if any(self.layout()) else self.all
        self.has_state = any(map(dataset_state.is_stateful, self._with_state))
        self.may_draw = not all(map(_is_torchs, self.all))  # From the global generators.
        not_their_own = (None, torch.default_generator, self._loaders_generator)
        # These shuffle from a generator that each epoch seeds anew.
        self.shuffling = [
            part
            for part in held.values()
            if isinstance(part, _SHUFFLING)
            and (part.generator in not_their_own or type(part.generator) is Shuffler)
        ]
        # The loader's own generator counts only if a user's sampler may draw from it.
        unused = None if self.may_draw else self._loaders_generator
        generators = {
            path: part
            for path, part in held.items()
            if rng.is_generator(part) and not (rng.is_global(part) or part is unused)
        }
        self.held = {_unwrapped(at): each for at, each in rng.without_addresses(generators).items()}

    @property
    def needs_journal(self) -> bool:
        """Whether one of the user's is read that has no state, and is inside none that has."""
        for sampler in self._layers:
            if dataset_state.is_stateful(sampler):
                return False
            if not (_is_torchs(sampler) or known_samplers.is_known(sampler)):
                return True
        return False

    @property
    def innermost(self) -> Any:
        return self._layers[-1]

    def with_own_set_epoch(self) -> dict[int, Any]:
        """The `set_epoch` of torch's samplers only sets the attribute, so those are left out.

        Positions count from the end of the chain, since a library may add wrappers at its start.
        """
        found = enumerate(self.all, -len(self.chain))
        return {
            at: each for at, each in found if hasattr(each, "set_epoch") and not _is_torchs(each)
        }

    def rank(self) -> int:
        return _first_int(self.chain, "rank") or _first_int(self.chain, "process_index") or 0

    def processes(self) -> int:
        """To how many accelerate deals out the batches."""
        parts = [*self.chain, self._dataset]
        accelerates = [part for part in parts if type(part).__module__.startswith("accelerate.")]
        return _first_int(accelerates, "num_processes") or 1

    def are_alike_in_all_ranks(self) -> bool:
        """Whether a state has nothing of theirs but epochs."""
        return not (self.has_state or self.shuffling or self.held)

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

    def layout(self) -> list[bool]:
        return [dataset_state.is_stateful(sampler) for sampler in self.chain]

    def epochs(self) -> list[int | None]:
        epochs = (getattr(sampler, "epoch", None) for sampler in self.all)
        return [int(epoch) if isinstance(epoch, Integral) else None for epoch in epochs]

    def set_epochs(self, epochs: list[int | None], by_attribute: bool = False) -> None:
        for sampler, epoch in zip(self.all, epochs, strict=False):
            # Only now, because the sampler that holds this one may have passed its epoch on.
            now = getattr(sampler, "epoch", None)
            if epoch is None or not isinstance(now, Integral) or now == epoch:
                continue
            if callable(getattr(sampler, "set_epoch", None)) and not by_attribute:
                sampler.set_epoch(epoch)
            else:
                with contextlib.suppress(AttributeError):  # It is read-only.
                    sampler.epoch = epoch

    def generators(self) -> Generators:
        return {path: rng.dump(part) for path, part in self.held.items()}

    def set_generators(self, states: Generators) -> None:
        for path, state in states.items():
            if _unwrapped(path) in self.held:
                rng.load(self.held[_unwrapped(path)], state)

    def without_owner(self, states: Generators) -> list[str]:
        return [at for at in states if _unwrapped(at) not in self.held and at not in rng.BY_NAME]

    def states(self) -> list[dict[str, Any] | None]:
        return [
            {"sampler": copy.deepcopy(sampler.state_dict())}
            if dataset_state.is_stateful(sampler)
            else None
            for sampler in (self._with_state if self.has_state else ())
        ]

    def snapshot(self, with_states: bool = True) -> SamplerSnapshot:
        epochs, generators = self.epochs(), self.generators()
        states = self.states() if with_states else []
        return {"epochs": epochs, "generators": generators, "states": states, "own_iterator": None}

    def restore(self, snapshot: SamplerSnapshot, are_finished: bool = False) -> None:
        """With `are_finished`, the states are from after an epoch, and the next starts anew."""
        self.set_epochs(snapshot["epochs"])
        for sampler, state in zip(self._with_state, snapshot["states"], strict=False):
            if state is not None and dataset_state.is_stateful(sampler):
                load = dataset_state.load_finished if are_finished else dataset_state.load
                load(sampler, state["sampler"])
        if snapshot["states"] or self.without_owner(snapshot["generators"]):
            self.search()
            self.set_epochs(snapshot["epochs"])
        self.set_generators(snapshot["generators"])
