"""Looks after a pool's workers: replaces the dead, reports the stuck, and scales their number."""

from __future__ import annotations

import contextlib
import math
import warnings
import weakref
from time import perf_counter

from shmloader._base import fields, native
from shmloader._stats import Meter
from shmloader._transport import WorkerDiedError

from . import death_cures
from .epoch_plan import EpochPlan
from .head_start import HeadStart
from .pool_interface import Pool, Settings
from .receiver import POLL_S
from .schedule import Ledger
from .tuner import Tuner


class Supervisor:
    """Lives as long as its pool. The dispatcher waits for answers through `wait`."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        ledger: Ledger,
        head_start: HeadStart | None,
        tuner: Tuner | None,
    ) -> None:
        self._pool, self._settings, self._ledger = pool, settings, ledger
        self._head_start, self._tuner = head_start, tuner
        self._meter = Meter()
        self._generation = 0
        self.check_at = 0.0  # When `check` is due.

    def follow(self, plan: EpochPlan, meter: Meter, shared_seed: int | None) -> None:
        """Takes on a new epoch's plan and counters. Call it before the epoch's first task."""
        self._read_times()
        self._plan, self._meter, self._shared_seed = plan, meter, shared_seed
        self._crash_count = 0  # The deaths that have shown a bad sample.
        self._depth = 0.0
        meter.refresh = weakref.WeakMethod(self.measure)
        for worker in range(self._pool.size):
            meter.follow(worker, *self._pool.usage(worker))

    def brief(self, worker: int, rewinds: bool = False) -> None:
        """Tells a worker of the epoch."""
        start = self._plan.start(worker)._replace(shared_seed=self._shared_seed, rewinds=rewinds)
        self._pool.begin(worker, start)

    # Waiting

    def wait(self) -> int:
        """Returns what `answers.take` needs, or a negative number if a worker was replaced."""
        timeout_s, hangs = self._settings.timeout_s or math.inf, self._settings.hangs
        since, wait_s = perf_counter(), min(timeout_s, POLL_S)
        deadline, has_warned = since + timeout_s, False
        while (ready := self._ledger.answers.poll(wait_s)) < 0:
            hung_up, now = ready == native.HUNG_UP, perf_counter()
            if (hung_up or now >= self.check_at) and self.check(hung_up):
                break
            if now - since >= min(timeout_s, hangs.patience_s) and self._end_unwanted_work():
                break
            if now >= deadline:
                worker, report = self._describe_stuck()
                raise RuntimeError(
                    f"DataLoader timed out after {timeout_s} seconds, waiting for {worker}. "
                    + report
                )
            if now - since >= hangs.patience_s and deadline == math.inf and not has_warned:
                has_warned = True
                hangs.warn(now - since, *self._describe_stuck(), self._settings.is_forked)
            wait_s = min(deadline - now, POLL_S)
        waited_s = perf_counter() - since
        self._meter.starved_s += waited_s
        if has_warned:
            hangs.ended(waited_s)
        return ready

    def _awaited_worker(self) -> int:
        tasks = self._ledger.schedule.undelivered.values()
        return next(task.worker for task in tasks if task.answer is None)

    def _end_unwanted_work(self) -> bool:
        """Replaces the awaited worker, if it is stuck in a batch that was thrown away."""
        if not self._ledger.is_on_other_work(worker := self._awaited_worker()):
            return False
        self._pool.kill(worker)
        return self.check(hung_up=True)

    def _describe_stuck(self) -> tuple[str, str]:
        """Names the worker whose batch is next, and says what it is doing."""
        worker = self._awaited_worker()
        report = self._pool.describe_stuck(worker, self._describe_work(worker))
        return f"worker {worker} (pid {self._meter.pids[worker]})", report

    def _describe_work(self, worker: int) -> str:
        task = next(iter(self._ledger.schedule.unanswered[worker].values()), None)
        if task is None:
            return "It had no batch in hand."
        text = f"It had batch {task.batch_index} in hand"
        if not self._settings.is_iterable:
            with contextlib.suppress(Exception):
                text += f", of dataset indices {fields.brief(task.indices())}"
        return f"{text}."

    # Deaths

    def check(self, hung_up: bool) -> bool:
        """Raises if a worker has died, or replaces it and returns True."""
        self.check_at = perf_counter() + POLL_S / 2
        dead = None if self._pool.is_stopping else self._pool.find_dead(hung_up)
        if self._pool.is_stopping:
            raise RuntimeError("This DataLoader was closed while it waited for a batch.")
        if dead is not None:
            self._ledger.is_torn, self.check_at = True, 0.0
            self._recover(dead)
            self._ledger.is_torn = False
        return dead is not None

    def _recover(self, worker: int) -> None:
        # What the worker finished before it died is good, and must not be done twice.
        self._ledger.stop_receiving()
        self._ledger.take_arrived()
        if self._ledger.is_on_other_work(worker):  # It died on a batch that nobody awaits.
            return self._replace(worker)
        death = self._pool.describe_death(worker, self._describe_work(worker))
        meter, allowed = self._meter, self._plan.options.max_worker_restarts
        is_explained = self._look_for_crashing_sample(worker, death.report)
        if meter.restarts - self._crash_count >= allowed:
            skips, is_iterable = self._plan.options.max_bad_samples > 0, self._settings.is_iterable
            raise WorkerDiedError(death_cures.explained(death, allowed, skips, is_iterable))
        meter.restarts += 1
        self._replace(worker)
        if not is_explained:
            warnings.warn(
                f"{death.report}\nshmloader replaced it and loads its batches again "
                f"(restart {meter.restarts - self._crash_count} of {allowed}).",
                RuntimeWarning,
                stacklevel=2,
            )

    def _look_for_crashing_sample(self, worker: int, report: str) -> bool:
        """Whether this death revealed a crashing sample, which counts as bad, not as a restart.

        One death may be chance, so the worker's tasks are first retried one sample at a time.
        """
        allowed = self._plan.options.max_bad_samples
        tasks = self._ledger.schedule.unanswered[worker]
        position, oldest = -1, next(iter(tasks.values()), None)
        if oldest and oldest.crashes is not None and len(oldest.crashes) <= allowed:
            position = self._pool.sample_in_hand(worker)
            if position >= 0:
                oldest.crashes[position] = report.partition("\n")[0].strip()
                self._crash_count += 1
        if allowed:
            for task in tasks.values():
                task.crashes = task.crashes or {}
        return position >= 0

    def _replace(self, worker: int) -> None:
        ledger = self._ledger
        self._read_times()
        if self._head_start:
            self._head_start.spoil("a worker died")
        ledger.forget_unwanted(worker)
        self._pool.replace(worker, self._new_seed())
        ledger.start_receiving()
        self._welcome(worker)
        for task in ledger.schedule.unanswered[worker].values():
            self._pool.submit(task, ledger.schedule.balanced)

    def _welcome(self, worker: int) -> None:
        self._meter.follow(worker, *self._pool.usage(worker))
        self.brief(worker)

    def _new_seed(self) -> int:
        """Returns a fresh base seed, or a new worker would repeat earlier augmentations."""
        self._generation += 1
        return self._settings.base_seed + self._settings.most_workers * self._generation

    # Scaling, for num_workers="auto"

    def after_batch(self, may_resize: bool) -> None:
        tuner, pool = self._tuner, self._pool
        assert tuner is not None
        if tuner.choice.workers == pool.size == self._ledger.schedule.active:
            tuner.after_batch(pool, self._meter, self._settings.prefetch_factor)
        elif may_resize:
            self.resize()

    def resize(self) -> None:
        """Moves towards the tuner's worker count. A new worker gets tasks once it has started."""
        tuner, pool, schedule = self._tuner, self._pool, self._ledger.schedule
        assert tuner is not None
        self._depth = self._depth or schedule.capacity / pool.size
        if tuner.choice.workers > pool.size:
            self._add_workers(tuner)
        count, active = tuner.choice.workers, schedule.active
        while active < count and pool.has_started(active):
            active += 1
        schedule.use_only(min(active, count))
        schedule.capacity = round(self._depth * schedule.active)
        while pool.size > count and self._ledger.is_idle(pool.size - 1):
            self._read_times()
            pool.retire()
            self._ledger.stop_receiving()  # The receiver would take this exit for a death.
            self._ledger.start_receiving()
        tuner.start_measuring(pool.size)

    def _add_workers(self, tuner: Tuner) -> None:
        pool, first = self._pool, self._pool.size
        try:
            pool.add(tuner.choice.workers - first, self._new_seed())
        except Exception as error:
            if pool.is_stopping:
                raise
            tuner.could_not_start(pool.size, error)
        self._ledger.schedule.make_room(pool.size)
        for worker in range(first, pool.size):
            self._welcome(worker)

    # The workers' clocks and memory

    def _read_times(self) -> None:
        for worker in range(min(len(self._meter.pids), self._pool.size)):
            self._meter.update(worker, *self._pool.usage(worker))

    def measure(self) -> None:
        """Brings the meter up to date."""
        self._read_times()
        self._meter.read_memory()

    def close(self) -> None:
        self._meter.refresh = None
        self._meter.finish()
        self._read_times()
