"""What a loader owns in one process: rings, live iterators and counters.

It is kept beside the loader rather than on it, so that a copied, unpickled or forked loader starts
with none, whatever its class.
"""

from __future__ import annotations

import os
import weakref
from typing import Any

from ._meter import Meter
from ._rings import RingStore


class Home:
    def __init__(self, name: str) -> None:
        self.name = name
        self.pid = os.getpid()
        self.rings = RingStore()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.meter = Meter()

    def close(self) -> None:
        iterators = list(self.iterators)
        for iterator in iterators:
            iterator._ask_to_stop()
        for iterator in iterators:
            iterator._close()
        self.rings.close()


_homes: dict[int, Home] = {}
# Called with each new home.
observers: list[Any] = []


def _forget(key: int) -> None:
    """An observer may keep the home, which must not keep the rings."""
    home = _homes.pop(key)
    if home.pid == os.getpid():
        home.rings.retire()


def home_of(loader: Any) -> Home:
    key = id(loader)
    home = _homes.get(key)
    if home is None or home.pid != os.getpid():
        if home is None:
            weakref.finalize(loader, _forget, key).atexit = False
        home = _homes[key] = Home(f"{type(loader).__name__} of {type(loader.dataset).__name__}")
        for observer in observers:
            observer(home)
    return home
