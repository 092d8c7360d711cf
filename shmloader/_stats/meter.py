"""The counters of one epoch. `loader.stats()` does the rest, when asked."""

from __future__ import annotations

import contextlib
import heapq
import operator
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, process_time
from typing import Any
from weakref import WeakMethod

from shmloader._base import fields, machine
from shmloader._datasets import stores_behind
from shmloader._transport import Clocks

from .facts import CacheStats, Setup
from .trace import KEPT_BATCHES
from .transforms import TransformTotals

_SLOWEST_KEPT = 5
# Reading the OS's clocks costs microseconds, so it is not done for each of many small batches.
_CPU_READING_EVERY_S = 0.02


@dataclass(frozen=True)
class BadSample:
    index: Any
    error: Exception
    """What the dataset raised, with its traceback in the text."""

    def __str__(self) -> str:
        lines = str(self.error.__cause__ or self.error).strip().splitlines() or [""]
        return f"index {fields.short(self.index)}: {lines[-1]}"


class Meter:
    def __init__(self, epoch: int = 0, num_workers: int = 0) -> None:
        self.epoch = epoch
        self.began_at = self.last_at = self.first_at = perf_counter()
        self.nbytes = 0
        self.wait_s = 0.0  # After the first batch.
        self.start_s = 0.0  # The part of the time to the first batch that `iter()` took.
        self.starved_s = 0.0  # The part of all waiting in which no worker had the batch yet.
        self.device_s = 0.0
        self.pin_s = 0.0  # On the thread that pins.
        self.before_first = 0.0, 0.0  # starved_s and device_s at the first batch.
        self.first: tuple[Any, ...] | None = None  # The first batch's `BatchTimes`.
        self.recent: deque[tuple[Any, ...]] = deque(maxlen=KEPT_BATCHES)  # Of earlier epochs too.
        # This process's CPU time and the clock: at the first batch, and at a recent one.
        self.cpu_first = self.cpu_last = 0.0, 0.0
        self._cpu_due_at = self._sample_due_at = 0.0
        # With no workers: the seconds, CPU and blocked time of making some of the batches.
        self.sampled: tuple[float, ...] = 0.0, 0.0, 0.0
        self.setup = Setup()
        self.is_complete = False
        self.complete_before = 0  # How many earlier epochs ran to their end.
        self.longest_before = 0  # The most batches that an earlier epoch delivered.
        self.batches_begun_early = 0
        self.no_head_start: str | None = None
        self.restarts = 0
        self.batches = [0] * num_workers
        self._times: list[Clocks] = [Clocks()] * num_workers
        self._making_s = self._collate_s = 0.0  # With no workers.
        self._clocks: dict[int, Clocks] = {}  # Each process's own totals, when last read.
        self.pids: list[int | None] = [None] * num_workers
        self.private_bytes: list[int | None] = [None] * num_workers
        self.measured_at = float("-inf")  # When private_bytes were read.
        # A heap of (seconds, batch index, worker, indices or None).
        self.slowest: list[tuple[float, int, int, Any]] = []
        self.slow_s = -1.0
        # Brings `times` up to date while workers run. Weak, or it would keep them and the dataset.
        self.refresh: WeakMethod[Callable[[], None]] | None = None
        self.bad_samples: list[BadSample] = []
        self.transforms = TransformTotals()
        self._stores: list[Any] = []
        self._cache_directory: str | None = None
        self._cache_at_start = self._cache_at_end = self._read_caches()

    def watch_caches(self, dataset: Any) -> None:
        self._stores = stores_behind(dataset)
        if self._stores and all(store.directory for store in self._stores):
            self._cache_directory = self._stores[0].directory
        self._cache_at_start = self._read_caches()

    def _read_caches(self) -> list[int]:
        rows = [(*store.counts(), store.is_full()) for store in self._stores]
        return [sum(column) for column in zip(*rows, strict=True)]

    def finish(self) -> None:
        """Another loader may go on to read the same caches."""
        self._cache_at_end, self._stores = self._read_caches() or self._cache_at_end, []

    def cache(self) -> CacheStats | None:
        if not self._cache_at_start:
            return None
        hits, misses, samples, size, full = self._read_caches() or self._cache_at_end
        hits, misses = hits - self._cache_at_start[0], misses - self._cache_at_start[1]
        return CacheStats(hits, misses, samples, size, full > 0, self._cache_directory)

    def following(self, epoch: int, num_workers: int, setup: Setup) -> Meter:
        """The next epoch's. It starts with this one's memory readings and recent batches."""
        meter = Meter(epoch, num_workers)
        meter.setup, meter.recent = setup, self.recent
        meter.complete_before = self.complete_before + self.is_complete
        meter.longest_before = max(self.longest_before, sum(self.batches))
        if setup.workers and num_workers == len(self.pids):
            meter.private_bytes, meter.measured_at = list(self.private_bytes), self.measured_at
        return meter

    def begin_making(self, now: float) -> tuple[float, float] | None:
        """With no workers, comes before each batch. For some, it reads the CPU's clocks."""
        return machine.cpu_times() if now >= self._sample_due_at else None

    def end_making(
        self,
        began_at: float,
        seconds: float,
        collate_s: float,
        cpu_before: tuple[float, float] | None,
    ) -> tuple[float, ...]:
        """Returns the answer's `timing`. `cpu_before` is the result of `begin_making`."""
        if cpu_before:
            cpu_s, queued_s = map(operator.sub, machine.cpu_times(), cpu_before)
            sample = seconds, min(cpu_s, seconds), max(seconds - cpu_s - queued_s, 0.0)
            self.sampled = tuple(map(operator.add, self.sampled, sample))
            self._sample_due_at = began_at + _CPU_READING_EVERY_S
        self._making_s += seconds
        self._collate_s += collate_s
        return began_at, seconds - collate_s, collate_s

    @property
    def times(self) -> list[Clocks]:
        """Each worker's, or those of making batches in this process."""
        if self._making_s:
            return [Clocks(self._making_s - self._collate_s, self._collate_s)]
        return self._times

    def count(
        self,
        asked_at: float,
        batch_index: int,
        worker: int,
        seconds: float,
        timing: Any,
        nbytes: int,
    ) -> None:
        """Counts a batch that the loop gets. The last three arguments are as in an `Answer`."""
        now = self.last_at = perf_counter()
        if self.first is None:
            self.first = self.epoch, batch_index, worker, self.began_at, now, seconds, timing
            self.first_at, self.before_first = now, (self.starved_s, self.device_s)
            self.cpu_first = process_time(), now
            self.recent.append(self.first)
        else:
            self.wait_s += now - asked_at
            self.recent.append((self.epoch, batch_index, worker, asked_at, now, seconds, timing))
        if now >= self._cpu_due_at:
            self.cpu_last, self._cpu_due_at = (process_time(), now), now + _CPU_READING_EVERY_S
        self.batches[worker] += 1
        self.nbytes += nbytes

    def note_slow(self, seconds: float, batch_index: int, worker: int, indices: Any) -> None:
        """For a batch that took longer than `slow_s`."""
        heapq.heappush(self.slowest, (seconds, batch_index, worker, indices))
        if len(self.slowest) > _SLOWEST_KEPT:
            self.slow_s = heapq.heappop(self.slowest)[0]

    def follow(self, worker: int, pid: int | None, clocks: Clocks) -> None:
        """From now on, this process's times count as the worker's."""
        if worker == len(self.pids):
            self.batches.append(0)
            self._times.append(Clocks())
            self.pids.append(None)
            self.private_bytes.append(None)
        self.pids[worker], self._clocks[worker] = pid, clocks

    def update(self, worker: int, pid: int | None, clocks: Clocks) -> None:
        if pid == self.pids[worker] and worker in self._clocks:
            columns = zip(self._times[worker], clocks, self._clocks[worker], strict=True)
            self._times[worker] = Clocks(*(total + now - then for total, now, then in columns))
            self._clocks[worker] = clocks

    def read_memory_of(self, worker: int) -> None:
        import psutil  # It takes as long to import as the rest of the package.

        with contextlib.suppress(psutil.Error, OSError):  # There may be no /proc.
            if uss := psutil.Process(self.pids[worker]).memory_full_info().uss:
                self.private_bytes[worker] = uss

    def read_memory(self) -> None:
        """It takes several milliseconds for each worker, so they are read side by side."""
        read = self.read_memory_of
        threads = [threading.Thread(target=read, args=(n,)) for n in range(1, len(self.pids))]
        with contextlib.suppress(RuntimeError):  # No thread can start: it is only a statistic.
            for thread in threads:
                thread.start()
        read(0)
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        self.measured_at = perf_counter()
