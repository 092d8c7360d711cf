"""Finds what would give wrong samples if several were loaded at once.

It goes by what a library declares, and by what the first samples are seen to do.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from shmloader._base import MAY_PATCH, in_a_child, object_graph, rng
from shmloader._datasets import begin_read, threaded_parts

_WATCHED_SAMPLES = 8
_ENOUGH_S = 0.3
_SEEDING = {
    random: ("seed", "setstate"),
    np.random: ("seed", "set_state"),
    torch: ("manual_seed", "set_rng_state"),
    torch.random: ("manual_seed", "set_rng_state"),
}
_VALUES = (int, float, str, tuple, list, dict, slice, np.ndarray, np.generic, torch.Tensor)

# The watch of the sample that this thread or task is loading.
watching: ContextVar[SampleWatch | None] = ContextVar("shmloader_watch", default=None)


class UnsafeOnThreads(ValueError):
    def __init__(self, hazard: str) -> None:
        super().__init__(
            "fetch_concurrency could give wrong samples here, such as an image and its mask with "
            f"different crops, because {hazard}. Leave only the reading in the dataset, and move "
            "the random part into CachedDataset(dataset, max_bytes=0, transform=...), which runs "
            "it on one thread. Or use more workers instead."
        )


def declared_hazard(parts: list[Any]) -> str | None:
    """Takes the objects whose code would run on threads."""
    marker = getattr(sys.modules.get("monai.transforms"), "ThreadUnsafe", None)
    if marker is None:
        return None
    for part in parts:
        for value in object_graph.find_all(part, lambda each: isinstance(each, marker)).values():
            if type(value).__name__ != "Compose":  # It has the mark for its steps' sake.
                return f"MONAI marks its {type(value).__name__} as unsafe on threads"
    return None


def try_on_threads(dataset: Any) -> bool:
    """Whether a few samples, which a forked child loads, show that it is unsafe."""

    def is_unsafe() -> bool:
        watch, began_at = SampleWatch(threaded_parts(dataset), is_async=False), time.monotonic()
        watching.set(watch)
        for index in range(min(len(dataset), _WATCHED_SAMPLES)):
            if watch.hazard or (index > 2 and time.monotonic() - began_at > _ENOUGH_S):
                break
            begin_read(dataset, index)
            watch.after_sample()
            watch.judge()
        return watch.hazard is not None

    return bool(in_a_child(is_unsafe))


class SampleWatch:
    """Watches an epoch's first samples as they load side by side. It loads none of its own."""

    def __init__(self, parts: list[Any], is_async: bool) -> None:
        found = [
            value
            for part in parts
            for _, value in object_graph.reachable(part, "", through_code=True, most_items=256)
        ]
        self._generators = [*rng.GLOBAL, *filter(rng.is_generator, found)]
        # Coroutines take turns only where they await.
        self._owners = [] if is_async else [(v, dict(vars(v))) for v in found if _has_attributes(v)]
        self._written: dict[tuple[int, str], list[Any]] = defaultdict(list)
        self._drawn: set[int] = set()
        self._judged = 0
        self.hazard = None if is_async else declared_hazard(parts)
        self.is_watching = True
        self.ignore_draws_so_far()
        _seeding.start(self)

    def ignore_draws_so_far(self) -> None:
        """For what the thread that collates has drawn."""
        self._states = [rng.get_state(generator) for generator in self._generators]

    def after_sample(self) -> None:
        """On the sample's thread."""
        for position, (owner, before) in enumerate(self._owners):
            for name, value in list(vars(owner).items()):
                if value is not before.get(name) and isinstance(value, _VALUES):
                    before[name] = value
                    self._written[position, name].append(value)

    def judge(self) -> None:
        """Comes as each sample is taken, and sets `hazard`."""
        for position, generator in enumerate(self._generators):
            if rng.get_state(generator) != self._states[position]:
                self._drawn.add(position)
        if not MAY_PATCH and self._drawn.intersection(range(len(rng.GLOBAL))):
            self.hazard = (
                "the dataset uses a global random generator, and with SHMLOADER_PATCH=0 nothing "
                "can tell whether it seeds that"
            )
        for (position, name), values in list(self._written.items()):
            if self._drawn and len(values) > 1 and not _counts_up(values):
                self.hazard = self.hazard or (
                    "the dataset draws random numbers, and its samples overwrite "
                    f"{type(self._owners[position][0]).__name__}.{name}, which all threads share"
                )
        self._judged += 1
        if self._judged == _WATCHED_SAMPLES:
            self.close()

    def close(self) -> None:
        self.is_watching = False
        _seeding.stop(self)


def _has_attributes(value: Any) -> bool:
    return type(value).__dictoffset__ != 0 and object_graph.is_users(type(value))


def _counts_up(values: list[Any]) -> bool:
    """A counter that loses a step now and then spoils no sample."""
    pairs = itertools.pairwise(values)
    return all(type(a) is type(b) and type(a) in (int, float) and a <= b for a, b in pairs)


class _SeedingWatch:
    """While there is a watch, the functions that seed a global generator report to it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._watches: set[int] = set()
        self._undo = contextlib.ExitStack()

    def start(self, watch: SampleWatch) -> None:
        with self._lock:
            if MAY_PATCH and not self._watches:
                for module, names in _SEEDING.items():
                    for name in names:
                        self._undo.enter_context(_reporting(module, name))
            self._watches.add(id(watch))

    def stop(self, watch: SampleWatch) -> None:
        with self._lock:
            self._watches.discard(id(watch))
            if not self._watches:
                self._undo.close()


@contextlib.contextmanager
def _reporting(module: Any, name: str) -> Iterator[None]:
    original: Callable[..., Any] = getattr(module, name)

    @functools.wraps(original)
    def report(*args: Any, **kwargs: Any) -> Any:
        if watch := watching.get():
            watch.hazard = (
                f"the dataset calls {module.__name__}.{name}, and all threads share that generator"
            )
        return original(*args, **kwargs)

    setattr(module, name, report)
    try:
        yield
    finally:
        if getattr(module, name) is report:
            setattr(module, name, original)


_seeding = _SeedingWatch()
