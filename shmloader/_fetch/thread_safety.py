"""Finds what would give wrong samples if several were loaded at once.

It goes by what a library declares, and by what the first samples are seen to do.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from shmloader._base import MAY_PATCH, Incomparable, digest, object_graph, rng

_WATCHED_SAMPLES = 8
_MOST_KEYS = 16  # The size of the largest dict that is watched for a sample's parameters.
_MOST_COMPARING_S = 0.01
_SEEDING = {"seed", "manual_seed", "setstate", "set_state"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_VALUES = (int, float, str, tuple, list, dict, slice, np.ndarray, np.generic, torch.Tensor)

# The watch of the sample that this thread or task is loading.
_watching: ContextVar[SampleWatch | None] = ContextVar("shmloader_watch", default=None)


class UnsafeOnThreads(ValueError):
    def __init__(self, hazard: str) -> None:
        super().__init__(
            "fetch_concurrency could give wrong samples here, such as an image and its mask with "
            f"different crops, because {hazard}. Leave only the reading in the dataset, and move "
            "the random part into CachedDataset(dataset, max_bytes=0, transform=...), which runs "
            "it on one thread. Or use more workers instead."
        )


def declared_hazard(parts: list[Any]) -> str | None:
    """Returns why a library calls one of `parts` unsafe on threads, or None."""
    marker = getattr(sys.modules.get("monai.transforms"), "ThreadUnsafe", None)
    if marker is None:
        return None
    for part in parts:
        for value in object_graph.find_all(part, lambda each: isinstance(each, marker)).values():
            if type(value).__name__ != "Compose":  # It has the mark for its steps' sake.
                return f"MONAI marks its {type(value).__name__} as unsafe on threads"
    return None


class SampleWatch:
    """Watches an epoch's first samples as they load side by side. It loads none of its own."""

    def __init__(self, parts: list[Any], is_async: bool, seeded_threads: int = 0) -> None:
        """With `seeded_threads`, each batch seeds the generators, which hides what threads draw."""
        found = {
            (f"part {number}" if len(parts) > 1 else "dataset") + path: value
            for number, part in enumerate(parts)
            for path, value in object_graph.reachable(part, "", through_code=True, most_items=256)
        }
        self._generators = [*rng.GLOBAL, *filter(rng.is_generator, found.values())]
        self._seeded_threads = seeded_threads
        self._owners: list[tuple[str, dict[Any, Any], dict[Any, Any]]] = []
        self._files: dict[str, tuple[Any, int]] = {}
        self.hazard: str | None = None
        if not is_async:  # Coroutines take turns only where they await.
            self._owners = list(_attribute_dicts(found))
            self._files = _unguarded_files(found)
            self.hazard = declared_hazard(parts)
        self._written: dict[str, list[Any]] = {}  # Each attribute's values, from its first on.
        self._lock = threading.Lock()
        self._has_drawn, self._judged, self.is_watching = False, 0, True
        self.ignore_draws_so_far()
        _numpy_seeding.start(self)

    def ignore_draws_so_far(self) -> None:
        """Notes the generators' states, so that the collating thread's draws do not count."""
        self._states = [rng.capture(generator) for generator in self._generators]

    @contextlib.contextmanager
    def sample(self) -> Iterator[None]:
        """Watches one call of the dataset. Enter it on that call's thread or in its task."""
        token = _watching.set(self)
        if sys.getprofile() is None:
            sys.setprofile(_note_call)
        try:
            yield
        finally:
            _watching.reset(token)
        with self._lock:  # Or the values of a counter could be noted out of order.
            for name, now, before in self._owners:
                for key, value in list(now.items()):
                    if value is not before.get(key) and isinstance(value, _VALUES):
                        self._written.setdefault(f"{name}.{key}", [before.get(key)]).append(value)
                        before[key] = value

    def note_seeding(self, generator: Any, function: str) -> None:
        if rng.is_global(generator) or any(generator is each for each in self._generators):
            self.hazard = f"the dataset calls {function} on a generator that all threads share"

    def judge(self) -> None:
        """Sets `hazard` if the samples so far showed one. Call it as each sample is taken."""
        self._has_drawn |= not all(map(rng.is_at, self._generators, self._states))
        if not MAY_PATCH and not rng.is_at(np.random, self._states[rng.GLOBAL.index(np.random)]):
            self.hazard = (
                "with SHMLOADER_PATCH=0 nothing can tell whether it seeds NumPy's generator"
            )
        for name, values in list(self._written.items()):
            # A count of the running samples is no crop.
            is_gauge = all(type(n) is int and 0 <= n <= self._seeded_threads for n in values[1:])
            may_draw = self._has_drawn or (self._seeded_threads and not is_gauge)
            if may_draw and not self.hazard and _are_parameters(values):
                self.hazard = f"its random samples overwrite {name}, which all threads share"
        for name, (file, offset) in self._files.items():
            if not file.closed and file.tell() != offset:
                self.hazard = f"all threads would seek and read in the one open file {name}"
        self._judged += 1
        if self._judged == _WATCHED_SAMPLES:
            self.close()

    def close(self) -> None:
        self.is_watching = False
        _numpy_seeding.stop(self)


def _attribute_dicts(found: dict[str, Any]) -> Iterator[tuple[str, dict[Any, Any], dict[Any, Any]]]:
    """Yields each attribute dict's name, the dict, and a copy that includes class attributes."""
    for path, value in found.items():
        if type(value) is dict and len(value) <= _MOST_KEYS:
            yield path, value, dict(value)
        elif type(value).__dictoffset__ and object_graph.is_users(type(value)):
            inherited = dict(ChainMap(*map(dict, map(vars, type(value).__mro__))))
            yield type(value).__name__, vars(value), inherited | vars(value)


def _unguarded_files(found: dict[str, Any]) -> dict[str, tuple[Any, int]]:
    """Returns open files and their offsets. A dataset that holds a lock is trusted to use it."""
    if any(type(value) in _LOCKS for value in found.values()):
        return {}
    files = {path: value for path, value in found.items() if type(value) is io.BufferedReader}
    return {path: (f, f.tell()) for path, f in files.items() if not f.closed and f.seekable()}


def _are_parameters(values: list[Any]) -> bool:
    """Whether an attribute's values vary by sample, unlike a counter or a lazily built table."""
    if all(type(value) in (int, float) for value in values) and values == sorted(values):
        return False
    try:
        pairs = itertools.pairwise(values[1:])
        return any(digest(a, _MOST_COMPARING_S) != digest(b, _MOST_COMPARING_S) for a, b in pairs)
    except Incomparable:
        return False


def _note_call(frame: Any, event: str, function: Any) -> None:
    """A profile function. It sees Python's and torch's seeding, however that was imported."""
    watch = _watching.get()
    if watch is None or not watch.is_watching:
        if event == "call" and not _numpy_seeding.watches:
            sys.setprofile(None)
    elif event == "c_call" and function.__name__ in _SEEDING:
        watch.note_seeding(getattr(function, "__self__", None), function.__name__)


class _NumpySeeding:
    """Wraps NumPy's seeding functions during a watch, because a profile function misses them."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self.watches: set[int] = set()
        self._undo = contextlib.ExitStack()

    def start(self, watch: SampleWatch) -> None:
        with self._lock:
            if MAY_PATCH and not self.watches:
                for name in ("seed", "set_state"):
                    self._undo.enter_context(_reporting(name))
            self.watches.add(id(watch))

    def stop(self, watch: SampleWatch) -> None:
        with self._lock:
            self.watches.discard(id(watch))
            if not self.watches:
                self._undo.close()


@contextlib.contextmanager
def _reporting(name: str) -> Iterator[None]:
    original: Callable[..., Any] = getattr(np.random, name)

    @functools.wraps(original)
    def report(*args: Any, **kwargs: Any) -> Any:
        if watch := _watching.get():
            watch.note_seeding(np.random, f"numpy.random.{name}")
        return original(*args, **kwargs)

    setattr(np.random, name, report)
    try:
        yield
    finally:
        if getattr(np.random, name) is report:
            setattr(np.random, name, original)


_numpy_seeding = _NumpySeeding()
