"""What a loader owns in one process: rings, live workers and counters.

It is kept beside the loader rather than on it, so that a copied, unpickled or forked loader starts
with none, whatever its class.
"""

from __future__ import annotations

import os
import time
import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

from shmloader._stats import Meter
from shmloader._transport import RingStore

from .devices import MOST_STEPS_AHEAD
from .hangs import HangWatch
from .options import AutomaticCount, HasOptions
from .tuner import Tuner


@dataclass
class EpochCounter:
    given: int | None = None  # The epoch given to `set_epoch`.
    started: int = 0
    skipped_batches: int = 0  # What accelerate's `skip_first_batches` skips in each epoch.


class Resources:
    def __init__(self, loader: Any) -> None:
        self.name = f"{type(loader).__name__} of {type(loader.dataset).__name__}"
        self.pid = os.getpid()
        self.rings = RingStore()
        self.lifetimes: weakref.WeakSet[Any] = weakref.WeakSet()
        # The executors of `fetch_concurrency` in this process. Each lives until its last call ends.
        self.executors: weakref.WeakSet[Any] = weakref.WeakSet()
        self.meter = Meter()
        self.device_steps: deque[Any] = deque(maxlen=MOST_STEPS_AHEAD)
        self.hangs = HangWatch()
        self.tuner: Tuner | None = None
        self.has_warned_of_persistence = False
        # The epoch counter of a stock loader. Our loaders hold their own, and pickle it.
        self.epochs = EpochCounter()

    def tune(self, loader: Any) -> Tuner | None:
        """Prepares the tuner for an epoch, and returns it. Only `num_workers="auto"` has one."""
        if type(loader.num_workers) is not AutomaticCount or not issubclass(
            type(loader), HasOptions
        ):
            self.tuner = None
        else:
            self.tuner = self.tuner or Tuner(loader)
            self.tuner.epoch_begins(loader, self.meter)
        return self.tuner

    def close(self) -> None:
        lifetimes = list(self.lifetimes)
        for lifetime in lifetimes:
            lifetime.ask_to_stop()
        for lifetime in lifetimes:
            lifetime.close()
        self.rings.close()
        closed_at = time.monotonic()
        for executor in list(self.executors):
            executor.wait_for_calls(since=closed_at)


_by_loader: dict[int, Resources] = {}
# Called with each new set of resources.
observers: list[Any] = []


def _forget(key: int) -> None:
    """Frees a dead loader's rings, because an observer may keep its resources alive."""
    owned = _by_loader.pop(key)
    if owned.pid == os.getpid():
        owned.rings.retire()


def resources_of(loader: Any) -> Resources:
    key = id(loader)
    owned = _by_loader.get(key)
    if owned is None or owned.pid != os.getpid():
        if owned is None:
            weakref.finalize(loader, _forget, key).atexit = False
        owned = _by_loader[key] = Resources(loader)
        for observer in observers:
            observer(owned)
    return owned
