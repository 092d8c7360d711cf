"""Sends an epoch's tasks to a pool, and gives the answers to the loop in their order."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from time import perf_counter
from typing import Any

from shmloader._base import native
from shmloader._stats import Meter
from shmloader._transport import CANCEL, END, PAUSE, RESUME, Answer, Task, codec

from .delivery import Delivery
from .epoch_plan import EpochPlan
from .head_start import HeadStart
from .next_epoch import NextEpoch
from .pool_interface import Pool, Settings
from .receiver import POLL_S
from .schedule import NO_WORKER, Feeder, Ledger, Schedule
from .stages import run_stages
from .supervisor import Supervisor
from .tuner import Tuner

_COPIES_AHEAD = 2
_ASKING_S = 10.0


class Dispatcher:
    """Lives as long as its pool. For each epoch call `drain`, `begin`, then `next_answer`."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        tuner: Tuner | None = None,
        forecast: NextEpoch | None = None,
    ) -> None:
        self._pool, self._settings, self._tuner = pool, settings, tuner
        self._ids = itertools.count()
        self.ledger = Ledger(pool, settings.pin)
        self._head_start: HeadStart | None = None
        if forecast:
            self._head_start = HeadStart(pool, self.ledger, self._ids, forecast, settings.in_order)
        self.supervisor = Supervisor(pool, settings, self.ledger, self._head_start, tuner)
        self._has_threads = self._is_paused = False

    def drain(self) -> None:
        """Lets the last epoch's tasks run, as stock does: they advance the workers' generators."""
        schedule = self.ledger.schedule
        if any(schedule.unanswered) and self._has_threads:
            self._pool.tell_all(CANCEL)  # A worker's threads draw in no fixed order anyway.
            if self._head_start:
                self._head_start.spoil("the epoch before was left early")
        while any(schedule.unanswered):
            self._receive()
        self.ledger.is_torn = True  # Until the next epoch has begun.
        self.ledger.drop(schedule, may_cancel=False)

    def begin(self, plan: EpochPlan, meter: Meter, shared_seed: int | None) -> Answer | None:
        """Sends an epoch's first tasks. If the sampler fails at once, returns its error."""
        settings, ledger, size = self._settings, self.ledger, self._pool.size
        self._has_threads = bool(plan.options.fetch_concurrency)
        # A worker with threads has started on all of its tasks, so none could be moved.
        is_bound = settings.is_iterable or self._has_threads
        balanced = (plan.is_seeded or self._tuner is not None) and not is_bound
        least = settings.prefetch_factor * size
        schedule = Schedule(size, least, settings.in_order, balanced, plan.first_worker)
        ledger.schedule = schedule
        self._feeder = Feeder(plan, settings.is_iterable, self._ids, codec.dumps)
        self._delivery = Delivery(plan, meter, settings.is_iterable, settings.to_device)
        self.supervisor.follow(plan, meter, shared_seed)
        if self._head_start and self._head_start.has_begun:
            meter.batches_begun_early = self._take_over(self._head_start, plan)
        else:
            for worker in range(size):
                self.supervisor.brief(worker)
            for task in self._feeder.first_tasks(least, size, schedule.choose_worker):
                self._send(task)
        schedule = ledger.schedule
        schedule.capacity = max(least, len(schedule.undelivered))
        if self._head_start:
            self._head_start.reset()
        if self._tuner:
            self.supervisor.resize()
            self._refill()
        ledger.is_torn = False
        first = next(iter(schedule.undelivered.values()), None)
        return self.next_answer() if first and first.worker == NO_WORKER else None

    def _take_over(self, head_start: HeadStart, plan: EpochPlan) -> int:
        """Begins an epoch that the workers have expected. Returns how many batches they had."""
        ledger, size = self.ledger, self._pool.size
        tasks = list(self._feeder.first_tasks(ledger.schedule.capacity, size))
        if under_way := head_start.claim(plan.start(0), tasks):
            ledger.schedule = under_way
        else:
            for worker in range(size):
                self.supervisor.brief(worker, rewinds=True)
        count = len(ledger.schedule.undelivered)
        for task in tasks[count:]:
            if task.worker != NO_WORKER:
                task.worker = ledger.schedule.choose_worker()
            self._send(task)
        return count

    def next_answer(self) -> Answer | None:
        """Returns the next batch or error for the loop, or None at the end of the epoch."""
        if self._settings.to_device:
            self._settings.to_device.wait_for_loop()
        asked_at, ledger, schedule = perf_counter(), self.ledger, self.ledger.schedule
        if asked_at >= self.supervisor.check_at:
            self.supervisor.check(hung_up=False)
        if self._is_paused:
            self._is_paused = False
            self._pool.tell_all(RESUME)
        ledger.is_torn, answer = True, None
        while answer is None and schedule.undelivered:
            if schedule.balanced and not (self._head_start and self._head_start.has_begun):
                self._rebalance()
            if task := schedule.pop_ready():
                answer = self._settle(task, asked_at)
            else:
                self._receive()
        ledger.is_torn = False
        return answer

    def _settle(self, task: Task, asked_at: float) -> Answer | None:
        # Only now, so that a batch's tensors meet the thread-local modes of no other `next()`.
        answer = run_stages(task.answer, self._settings.pin)
        task.answer = None
        if answer.kind == END:
            self.ledger.schedule.retire(task.worker)
            self._pull()
        else:
            if self._tuner:
                self.supervisor.after_batch(may_resize=not self._feeder.is_exhausted)
            self._refill()
            if self._head_start and self._feeder.is_exhausted:
                self._head_start.advance()
        return answer if self._delivery.admit(task, answer, asked_at, self._upcoming) else None

    def _refill(self) -> None:
        """Sends one task for each delivered batch, as stock does, or more if the tuner allows."""
        schedule = self.ledger.schedule
        room = schedule.capacity - len(schedule.undelivered)
        for _ in range(room if self._tuner and not self._feeder.is_exhausted else min(room, 1)):
            self._pull()

    def _pull(self) -> None:
        if task := self._feeder.pull(self.ledger.schedule.choose_worker):
            self._send(task)

    def _send(self, task: Task) -> None:
        schedule = self.ledger.schedule
        schedule.add(task)
        if task.worker != NO_WORKER:
            self._pool.submit(task, schedule.balanced)

    def _upcoming(self) -> list[Answer]:
        self.ledger.take_arrived()
        answers = self.ledger.schedule.upcoming(_COPIES_AHEAD)
        return [run_stages(answer, self._settings.pin) for answer in answers]

    def _rebalance(self) -> None:
        """Takes in what has arrived, and gives waiting tasks to idle workers."""
        schedule = self.ledger.schedule
        self.ledger.take_arrived()
        for task, idle in schedule.movable():
            if self._pool.cancel(task):
                schedule.move(task, idle)
                self._pool.submit(task, True)

    def _receive(self) -> None:
        """Takes one answer, unless a dead worker is replaced first."""
        ledger = self.ledger
        ledger.is_torn = False
        try:
            ready = self.supervisor.wait()
        except BaseException:  # Ctrl-C or a timeout.
            if self._has_threads and not ledger.is_torn:
                self._is_paused = True
                self._pool.tell_all(PAUSE)
            raise
        ledger.is_torn = True
        if ready >= 0:
            ledger.file(ledger.answers.take(ready))

    def ask(self, function: Callable[[Any], Any]) -> Any:
        """Calls `function` on worker 0's dataset. Returns its result, or None after a long wait."""
        ledger, deadline = self.ledger, perf_counter() + _ASKING_S
        ledger.question = task = Task(next(self._ids), -1, 0, codec.dumps(function))
        ledger.is_torn = True
        self._pool.inspect(task)
        while task.answer is None:
            if (ready := ledger.answers.poll(POLL_S)) >= 0:
                ledger.file(ledger.answers.take(ready))
            elif ready == native.HUNG_UP or perf_counter() > deadline:
                break
        ledger.is_torn, ledger.question = False, None
        return task.answer and run_stages(task.answer, None).value

    def close(self) -> None:
        """Ask the pool to stop first, because that wakes the background receiver."""
        self.ledger.close()
        self.supervisor.close()
