"""Sees, without running a dataset's code, that it drew random numbers or was changed."""

from __future__ import annotations

import contextlib
import ctypes
import random
import types
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch

from shmloader._base import object_graph, rng

_MOST_ITEMS = 64  # Of one container.
_MOST_OBJECTS = 2000
_MOST_WATCHED = 64
_MT19937_BYTES = 624 * 4 + 4  # Its words, and its place among them.
# Code that names one of these may depend on what no running generator shows.
_CONTEXT = {"get_batch_info", "get_worker_info", "initial_seed"}
_ENTROPY = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "uuid4"}


def _mark(generator: Any) -> Any:
    """It changes with each draw. Taking one at each miss must cost next to nothing."""
    if generator is np.random:
        generator = np.random.random.__self__  # type: ignore[attr-defined]
    if isinstance(generator, np.random.RandomState):
        bits = generator._bit_generator
        if type(bits) is np.random.MT19937:
            return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return rng.get_state(generator)


class Generators:
    """The global generators, and those that an object holds or that its code names."""

    def __init__(self, owner: Any) -> None:
        self._all = [random, np.random, torch.default_generator]
        self.globals = frozenset(range(len(self._all)))
        names: set[str] = set()
        for _, part in object_graph.reachable(
            owner, "", through_code=True, most=_MOST_OBJECTS, most_items=_MOST_ITEMS
        ):
            if rng.is_generator(part) and not rng.is_global(part):
                self._all.append(part)
            elif type(part) is random.SystemRandom:
                names.add("SystemRandom")
            elif type(part) is types.FunctionType and part.__name__ != "__init__":
                names.update(object_graph.names_in(part.__code__))
        self.may_use_context = bool(names & _CONTEXT)
        self.may_use_entropy = bool(names & _ENTROPY)

    def marks(self) -> list[Any]:
        return list(map(_mark, self._all))

    def moved_since(self, marks: list[Any]) -> set[int]:
        """The positions of those generators."""
        return {at for at, each in enumerate(self._all) if _mark(each) != marks[at]}

    @contextlib.contextmanager
    def put_back(self, is_alone: bool) -> Iterator[None]:
        """Undoes the block's draws, unless that could make another thread's draws repeat."""
        states = [(each, rng.get_state(each)) for each in self._all if is_alone]
        try:
            yield
        finally:
            for generator, state in states:
                rng.set_state(generator, state)


class Attributes:
    """Those of an object and of what it holds, as far as they can be compared at each read."""

    def __init__(self, owner: Any, leaving_out: Collection[str] = ()) -> None:
        self._live: list[Any] = []
        if leaving_out:  # Replacing one of these is a change, but what happens inside it is not.
            self._live.append(vars(owner))
            owner = {name: each for name, each in vars(owner).items() if name not in leaving_out}
        for _, part in object_graph.reachable(owner, "", most=_MOST_WATCHED):
            if type(part) in (list, dict):
                self._live.append(part)
            elif not issubclass(type(part), (type, types.ModuleType, torch.Tensor)):
                with contextlib.suppress(AttributeError):
                    self._live.append(object.__getattribute__(part, "__dict__"))
        self.accept()

    def accept(self) -> None:
        live = [
            each for each in self._live if type(each) in (list, dict) and len(each) <= _MOST_ITEMS
        ]
        self._pair = live, [each.copy() for each in live]
        self._live = live

    def have_changed(self) -> bool:
        live, seen = self._pair
        try:
            return live != seen  # An item that is still the same object is not looked at.
        except Exception:  # An array was replaced.
            return True
