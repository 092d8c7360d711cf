"""The counters of one pass. `loader.stats()` does the rest, when asked."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from time import perf_counter
from typing import Any
from weakref import WeakMethod

_SLOWEST_KEPT = 5

Times = tuple[float, float, float, float]  # Fetch, collate, hand-off, idle.


class Meter:
    def __init__(self, epoch: int = 0, lanes: int = 0) -> None:
        self.epoch = epoch
        self.began_at = self.last_at = self.first_at = perf_counter()
        self.nbytes = 0
        self.wait_s = 0.0  # After the first batch.
        self.restarts = 0
        self.batches = [0] * lanes
        self.times: list[Times] = [(0.0, 0.0, 0.0, 0.0)] * lanes
        self.pids: list[int | None] = [None] * lanes
        self.private_bytes: list[int | None] = [None] * lanes
        self.measured_at = float("-inf")  # When private_bytes were read.
        # A heap of (seconds, batch index, worker, indices): the task's bytes, [indices] or None.
        self.slowest: list[tuple[float, int, int, Any]] = []
        self.slow_s = -1.0
        # Brings `times` up to date while workers run. Weak, or it would keep them and the dataset.
        self.refresh: WeakMethod[Callable[[], None]] | None = None
        self._empty = True

    def following(self, epoch: int, lanes: int) -> Meter:
        """The next pass's. It starts with this one's memory readings."""
        meter = Meter(epoch, lanes)
        if lanes == len(self.pids):
            meter.private_bytes, meter.measured_at = list(self.private_bytes), self.measured_at
        return meter

    def count(self, asked_at: float, worker: int, nbytes: int) -> None:
        self.last_at = perf_counter()
        if self._empty:
            self._empty = False
            self.first_at = self.last_at
        else:
            self.wait_s += self.last_at - asked_at
        self.batches[worker] += 1
        self.nbytes += nbytes

    def note_slow(self, seconds: float, batch_index: int, worker: int, indices: Any) -> None:
        """For a batch that took longer than `slow_s`."""
        heapq.heappush(self.slowest, (seconds, batch_index, worker, indices))
        if len(self.slowest) > _SLOWEST_KEPT:
            self.slow_s = heapq.heappop(self.slowest)[0]

    def add_times(self, worker: int, times: Times, since: Times = (0.0, 0.0, 0.0, 0.0)) -> None:
        columns = zip(self.times[worker], times, since, strict=True)
        a, b, c, d = (total + now - then for total, now, then in columns)
        self.times[worker] = a, b, c, d
