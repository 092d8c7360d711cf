"""Sees, without running a dataset's code, that it drew random numbers or was changed."""

from __future__ import annotations

import contextlib
import ctypes
import dis
import functools
import itertools
import multiprocessing
import random
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch

from shmloader._base import native, object_graph, rng

_MOST_ITEMS = 64  # Of one container.
_MOST_OBJECTS = 2000
_MOST_BYTES = 64  # Of an array, a tensor or a shared value.
_MT19937_BYTES = 624 * 4 + 4  # Its words, and its place among them.
# Code that names one of these may depend on what no running generator shows.
_CONTEXT = {"get_batch_info", "get_worker_info", "initial_seed"}
_ENTROPY = {"SystemRandom", "urandom", "secrets", "uuid4"}
_ENTROPY_UNLESS_SEEDED = {"default_rng", "RandomState", "Random"}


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


def _takes_entropy(code: types.CodeType) -> bool:
    if _ENTROPY.intersection(code.co_names):
        return True
    if _ENTROPY_UNLESS_SEEDED.intersection(code.co_names):
        steps = [step for step in dis.get_instructions(code) if step.opname != "PUSH_NULL"]
        for step, following in itertools.pairwise(steps):
            is_maker = isinstance(step.argval, str) and step.argval in _ENTROPY_UNLESS_SEEDED
            if is_maker and "CALL" in following.opname and following.arg == 0:  # No argument.
                return True
    return any(_takes_entropy(each) for each in code.co_consts if type(each) is types.CodeType)


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> tuple[str, ...]:
    """Not the names of attributes: `self.labels` is no reason to watch the loop's `labels`."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    inner = (each for each in code.co_consts if type(each) is types.CodeType)
    return tuple(dict.fromkeys(itertools.chain(names, *map(_globals_read, inner))))


class Generators:
    """The global generators, and those that an object holds or that its code names."""

    def __init__(self, owner: Any) -> None:
        self._all: list[Any] = [random, np.random, torch.default_generator]
        self.globals = frozenset(range(len(self._all)))
        self.may_use_context = self.may_use_entropy = False
        for _, part in object_graph.reachable(
            owner, "", through_code=True, most=_MOST_OBJECTS, most_items=_MOST_ITEMS
        ):
            if rng.is_generator(part) and not rng.is_global(part):
                self._all.append(part)
            elif type(part) is random.SystemRandom:
                self.may_use_entropy = True
            elif type(part) is types.FunctionType and part.__name__ != "__init__":
                self.may_use_context |= not _CONTEXT.isdisjoint(
                    object_graph.names_in(part.__code__)
                )
                self.may_use_entropy |= object_graph.is_own(part) and _takes_entropy(part.__code__)

    def marks(self) -> list[Any]:
        return list(map(_mark, self._all))

    def advance(self, positions: set[int]) -> None:
        for generator in (self._all[at] for at in positions):
            if isinstance(generator, torch.Generator):
                rng.draw_bytes(generator, 1)
            else:
                generator.random()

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


def _differ(one: Any, other: Any) -> bool:
    try:
        return one is not other and bool(one != other)
    except Exception:  # They are arrays, or hold some.
        return True


class Attributes:
    """What an object's code may read, as far as it can be compared at each read of a cache.

    That is its attributes, short lists and dicts, those of what it holds, a few numbers in an
    array, a tensor or shared memory, and what the program's own code takes from a class, a module
    or a closure.
    """

    def __init__(self, owner: Any, most: int, leaving_out: Collection[str] = ()) -> None:
        self._containers: list[Any] = []
        self._variables: list[Callable[[], Any]] = []
        self._named: dict[int, Any] = {}  # The objects in those variables.
        self._has_shared_memory = False
        if leaving_out:  # Replacing one of these is a change, but what happens inside it is not.
            self._containers.append(vars(owner))
            self._watch_variables_of(owner)
            owner = {name: each for name, each in vars(owner).items() if name not in leaving_out}
        for _, part in object_graph.reachable(owner, "", most=most, most_items=most // 4):
            self._watch(part)
            self._watch_variables_of(part)
        named = list(self._named.values())
        parts = object_graph.reachable(named, "", avoid=callable, most=most, most_items=most // 4)
        for _, part in itertools.islice(parts, 1, None):
            self._watch(part)
        self._named.clear()
        self._its_own: set[tuple[int, Any]] = set()
        # Which variables it writes itself. A counter in shared memory also moves in other workers.
        self.written: Any = None
        if self._has_shared_memory:
            self.written = multiprocessing.RawArray("b", len(self._variables))
        self._remember()

    def _watch(self, part: Any) -> None:
        cls = type(part)
        if cls in (list, dict):
            self._containers.append(part)
        elif issubclass(cls, (ctypes._SimpleCData, ctypes.Array, np.ndarray, torch.Tensor)):
            if _few_bytes_of(part) is not None:
                self._variables.append(functools.partial(_few_bytes_of, part))
                self._has_shared_memory |= object_graph.shared_memory_in(part) is not None
        elif not issubclass(cls, (type, types.ModuleType, types.FunctionType, dict)):
            with contextlib.suppress(AttributeError):
                if type(attributes := object.__getattribute__(part, "__dict__")) is dict:
                    self._containers.append(attributes)

    def _watch_variables_of(self, part: Any) -> None:
        if issubclass(type(part), (type, types.ModuleType, torch.Tensor, dict)):
            return
        classes = [cls for cls in type(part).__mro__ if object_graph.is_own(cls)]
        members = [
            member for cls in classes for name, member in vars(cls).items() if name != "__init__"
        ]
        places: list[tuple[Any, Any]] = [
            (vars(cls), [name for name in vars(cls) if name[:2] != "__"]) for cls in classes
        ]
        for function in (part, *members):
            if type(function) is types.FunctionType and object_graph.is_own(function):
                places.append((function.__globals__, _globals_read(function.__code__)))
                for cell in function.__closure__ or ():
                    self._watch_variable(functools.partial(_contents_of, cell))
        for place, names in places:
            for name in filter(place.__contains__, names):
                self._watch_variable(functools.partial(place.get, name))

    def _watch_variable(self, read: Callable[[], Any]) -> None:
        if type(value := read()) in object_graph.SCALARS:
            self._variables.append(read)
        elif not (callable(value) or issubclass(type(value), (types.ModuleType, property))):
            self._variables.append(read)
            self._named[id(value)] = value

    def _now(self, containers: list[Any]) -> list[Any]:
        return [*containers, {at: read() for at, read in enumerate(self._variables)}]

    def _remember(self) -> None:
        containers = [each for each in self._containers if len(each) <= _MOST_ITEMS]
        self._containers = containers
        self._seen = containers, [each.copy() for each in self._now(containers)]

    def _changes(self) -> set[tuple[int, Any]]:
        """Each is a container's id and a key. A list changes as a whole."""
        containers, seen = self._seen
        now, changes = self._now(containers), set[tuple[int, Any]]()
        if not _differ(now, seen):  # An item that is still the same object is not looked at.
            return changes
        for place, new, old in zip([*map(id, containers), 0], now, seen, strict=True):
            if type(new) is dict:
                keys = {*list(new), *old}
                changes |= {(place, key) for key in keys if _differ(new.get(key), old.get(key))}
            elif _differ(new, old):
                changes.add((place, None))
        return changes

    def accept(self, as_its_own: bool = False) -> bool:
        """Whether anything changed.

        What the object itself writes, such as a counter or a handle, is not reported by
        `have_changed` again.
        """
        if changes := self._changes():
            if as_its_own and len(self._its_own) < _MOST_OBJECTS:
                self._its_own |= changes
                for place, at in changes if self.written is not None else ():
                    if place == 0:
                        self.written[at] = True
            self._remember()
        return bool(changes)

    def have_changed(self) -> bool:
        changes = self._changes() - self._its_own
        return any(place or self.written is None or not self.written[at] for place, at in changes)

    def share_written(self, written: Any) -> None:
        """Takes `written` of the process that spawned this one."""
        if written is not None and len(written) == len(self._variables):
            self.written = written


def _few_bytes_of(holder: Any) -> bytes | None:
    """None if it has more, or they are not at hand."""
    if type(holder) is torch.Tensor:
        is_dense = holder.is_cpu and holder.layout is torch.strided and not holder.is_nested
        if is_dense and 0 < holder.nbytes <= _MOST_BYTES and holder.is_contiguous():
            return bytes(native.memory_at(holder.data_ptr(), holder.nbytes))
    elif type(holder) is np.ndarray:
        return holder.tobytes() if holder.nbytes <= _MOST_BYTES else None
    elif isinstance(holder, (ctypes._SimpleCData, ctypes.Array)):
        return bytes(holder) if ctypes.sizeof(holder) <= _MOST_BYTES else None
    return None


def _contents_of(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has been deleted.
        return None
