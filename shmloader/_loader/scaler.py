"""Measures a running pool for the tuner, and gives it as many workers as the tuner wants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from time import perf_counter, process_time
from typing import Protocol

from shmloader._stats import Meter

from .feeder import Feeder
from .pool_interface import Pool
from .tuner import Counters, Tuner

_LEAST_STRETCH_S = 0.02


class Crew(Protocol):
    """The dispatcher's part in a change."""

    def add_workers(self, count: int) -> None: ...
    def retire_worker(self) -> bool:
        """The last one, unless it still has work."""


class Scaler:
    """One epoch's. A new worker gets tasks once it has started, so nothing waits for that."""

    def __init__(self, tuner: Tuner, pool: Pool, feeder: Feeder, meter: Meter) -> None:
        self._tuner, self._pool, self._feeder, self._meter = tuner, pool, feeder, meter
        self._depth = feeder.schedule.capacity / pool.size
        self._restart()

    def _restart(self) -> None:
        """The first batch of each worker says nothing of the pace."""
        self._mark: Counters | None = None
        self._rounds, self._countdown = 1, self._pool.size

    def after_batch(self, crew: Crew, measure_worker: Callable[[], int], may_change: bool) -> None:
        count = self._tuner.choice.workers
        if not count == self._pool.size == self._feeder.schedule.active:
            if may_change:
                self.resize(crew)
            return
        self._countdown -= 1
        if self._countdown <= 0:
            before, now = self._mark, self._read()
            if before is not None:
                stretch = Counters(*map(operator.sub, now, before))
                self._rounds *= 2 if stretch.seconds < _LEAST_STRETCH_S else 1
                self._tuner.add(stretch, measure_worker)
            # Whole rounds, because batches come in bursts of one from each worker.
            self._mark, self._countdown = now, self._rounds * count

    def _read(self) -> Counters:
        meter, clocks = self._meter, [self._pool.usage(n)[1] for n in range(self._pool.size)]
        totals = map(sum, zip(*((c.cpu_s, c.blocked_s, c.answers) for c in clocks), strict=True))
        return Counters(
            perf_counter(), meter.starved_s, process_time(), sum(meter.batches), *totals
        )

    def resize(self, crew: Crew) -> None:
        """Takes the steps that are possible now."""
        tuner, pool, schedule = self._tuner, self._pool, self._feeder.schedule
        if tuner.choice.workers > pool.size:
            try:
                crew.add_workers(tuner.choice.workers - pool.size)
            except Exception as error:
                if pool.is_stopping:
                    raise
                tuner.could_not_start(pool.size, error)
        count, active = tuner.choice.workers, schedule.active
        while active < count and pool.has_started(active):
            active += 1
        schedule.use_only(min(active, count))
        schedule.capacity = round(self._depth * schedule.active)
        while pool.size > count and crew.retire_worker():
            pass
        if not self._feeder.is_exhausted:
            self._feeder.top_up()
        self._restart()
