"""Keeps the books of an epoch on a pool: sends its tasks, takes in answers, deals with deaths."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
import weakref
from time import perf_counter

from shmloader._base import fields, native
from shmloader._stats import Meter
from shmloader._transport import (
    CANCEL,
    EMPTY,
    END,
    ERROR,
    PAUSE,
    RESUME,
    Answer,
    Task,
    WorkerDiedError,
)

from . import bad_samples, death_cures
from .epoch_plan import EpochPlan
from .feeder import Feeder
from .head_start import Guesser, HeadStart
from .pool_interface import Pool, Settings
from .receiver import POLL_S, AnswerSource, BackgroundReceiver
from .scaler import Scaler
from .schedule import NO_WORKER, Schedule
from .stages import Decode, Stage, run_stages
from .tuner import Tuner

_COPIES_AHEAD = 2


class Dispatcher:
    """Lives as long as its pool. Task ids never repeat, so no answer reaches the wrong epoch."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        tuner: Tuner | None = None,
        guesser: Guesser | None = None,
    ) -> None:
        self._pool = pool
        self._settings = settings
        self._tuner = tuner
        self._stages: list[Stage] = [Decode(), *filter(None, [settings.pin])]
        self._answers = self._open_answers()
        self._ids = itertools.count()
        self._head_start = (
            HeadStart(pool, self._ids, guesser, settings.in_order) if guesser else None
        )
        self._scaler: Scaler | None = None
        self._generation = 0
        self._check_at = 0.0
        self._is_paused = False
        self._schedule = Schedule(0, 0, in_order=True, balanced=False)
        self._meter = Meter()
        # True while the books are being changed. An exception, such as KeyboardInterrupt, then
        # leaves it true, and the dispatcher is of no more use.
        self.is_torn = False

    def _open_answers(self) -> AnswerSource:
        pin, source = self._settings.pin, self._pool.answers
        return BackgroundReceiver(source, self._stages, pin.device_index) if pin else source

    def drain(self) -> None:
        """Lets the last epoch's tasks run, as stock does: they advance the workers' generators."""
        if any(self._schedule.unanswered) and self._plan.options.fetch_concurrency:
            self._pool.tell_all(CANCEL)  # Its threads draw in no fixed order anyway.
            if self._head_start:
                self._head_start.spoil()
        while any(self._schedule.unanswered):
            self._receive()
        self.is_torn = True  # Until the next epoch has begun.

    def begin(self, plan: EpochPlan, meter: Meter, shared_seed: int | None) -> Answer | None:
        """Comes after `drain`. If the sampler fails at once, returns its error."""
        pool, head_start = self._pool, self._head_start
        self._read_times()
        self._plan, self._meter, self._crash_count = plan, meter, 0
        meter.refresh = weakref.WeakMethod(self.measure)
        feeder = Feeder(pool, self._settings, self._ids, plan, shared_seed, bool(self._tuner))
        for worker in range(pool.size):
            meter.follow(worker, *pool.usage(worker))
            if not head_start:
                feeder.brief(worker)
        if head_start:
            meter.batches_begun_early = head_start.begin(feeder)
        else:
            feeder.fill()
        self._feeder, self._schedule = feeder, feeder.schedule
        if self._tuner:
            self._scaler = Scaler(self._tuner, pool, feeder, meter)
            self._scaler.resize(self)
        self.is_torn = False
        first = next(iter(self._schedule.undelivered.values()), None)
        return self.next_answer() if first and first.worker == NO_WORKER else None

    def next_answer(self) -> Answer | None:
        """The next batch or error for the loop. None at the end of the epoch."""
        asked_at, schedule = perf_counter(), self._schedule
        if asked_at >= self._check_at:
            self._watch(hung_up=False)
        if self._is_paused:
            self._is_paused = False
            self._pool.tell_all(RESUME)
        self.is_torn, answer = True, None
        while answer is None and schedule.undelivered:
            if schedule.balanced and not self._is_on_next_epoch():
                self._rebalance()
            if task := schedule.pop_ready():
                answer = self._settle(task, asked_at)
            else:
                self._receive()
        self.is_torn = False
        return answer

    def _is_on_next_epoch(self) -> bool:
        """Then the workers can be given no task of this one."""
        return self._head_start is not None and self._head_start.schedule is not None

    def _settle(self, task: Task, asked_at: float) -> Answer | None:
        # Only now, so that a batch's tensors meet the thread-local modes of no other `next()`.
        answer = run_stages(self._stages, task.answer)
        task.answer = None
        if answer.kind == END:
            self._schedule.retire(task.worker)
            self._plan.lane_ended(task.worker, answer.snapshot)
            self._feeder.pull()
            return None
        self._refill()
        if self._settings.to_device:
            self._send_to_device(answer)
        if answer.bad:
            bad_samples.admit(answer, self._plan, self._meter)
        if answer.kind == EMPTY:
            self._plan.delivered(task.batch_index, task.worker, answer.snapshot, len(answer.bad))
            return None
        if answer.kind == ERROR:
            self._plan.failed(task.batch_index, task.worker)
            return answer
        self._meter.count(
            asked_at, task.batch_index, task.worker, answer.nbytes, answer.seconds, answer.timing
        )
        self._meter.pin_s += answer.pin_s
        if answer.seconds > self._meter.slow_s:
            indices = None if self._settings.is_iterable else task.indices
            self._meter.note_slow(answer.seconds, task.batch_index, task.worker, indices)
        # Last, because a state that is saved before this must still have the batch to come.
        self._plan.delivered(task.batch_index, task.worker, answer.snapshot, len(answer.bad))
        return answer

    def _refill(self) -> None:
        """Comes as a batch leaves the schedule."""
        schedule, feeder = self._schedule, self._feeder
        if len(schedule.undelivered) < schedule.capacity:
            feeder.pull()
        if self._scaler:
            self._scaler.after_batch(self, self._measure_worker, not feeder.is_exhausted)
        if self._head_start and feeder.is_exhausted:
            self._head_start.advance(schedule)

    def _send_to_device(self, answer: Answer) -> None:
        stage, started = self._settings.to_device, perf_counter()
        assert stage is not None
        stage.start(answer)
        if stage.can_run_ahead:
            self._take_arrived()
            for later in self._schedule.upcoming(_COPIES_AHEAD):
                stage.start(run_stages(self._stages, later))
        stage.finish(answer)
        self._meter.device_s += perf_counter() - started

    def add_workers(self, count: int) -> None:
        first = self._pool.size
        try:
            self._pool.add(count, self._new_seed())
        finally:
            self._schedule.make_room(self._pool.size)
            for worker in range(first, self._pool.size):
                self._meter.follow(worker, *self._pool.usage(worker))
                self._feeder.brief(worker)

    def retire_worker(self) -> bool:
        last, head_start = self._pool.size - 1, self._head_start
        if self._schedule.unanswered[last] or (head_start and head_start.has_work_for(last)):
            return False
        self._read_times()
        self._pool.retire()
        self._stop_receiver()  # It would take that worker's exit for a death.
        self._answers = self._open_answers()
        return True

    def _new_seed(self) -> int:
        """Or a new worker would repeat the augmentations of an earlier one with its number."""
        self._generation += 1
        return self._settings.base_seed + self._settings.most_workers * self._generation

    def _rebalance(self) -> None:
        """Takes in what has arrived, and gives waiting tasks to idle workers."""
        self._take_arrived()
        for task, idle in self._schedule.movable():
            if self._pool.cancel(task):
                self._schedule.move(task, idle)
                self._pool.submit(task, True)

    def _file(self, answer: Answer) -> None:
        self._schedule.answer(answer)
        if self._head_start:
            self._head_start.answer(answer)

    def _take_arrived(self) -> None:
        while (ready := self._answers.poll(0)) >= 0:
            self._file(self._answers.take(ready))

    def _receive(self) -> None:
        """Takes one answer, unless a dead worker is replaced first."""
        self.is_torn = False
        try:
            ready = self._wait()
        except BaseException:  # Ctrl-C or a timeout.
            if self._plan.options.fetch_concurrency and not self.is_torn:
                self._is_paused = True
                self._pool.tell_all(PAUSE)
            raise
        self.is_torn = True
        if ready >= 0:
            self._file(self._answers.take(ready))

    def _wait(self) -> int:
        timeout_s, hangs = self._settings.timeout_s or math.inf, self._settings.hangs
        since, wait_s = perf_counter(), min(timeout_s, POLL_S)
        deadline, has_warned = since + timeout_s, False
        while (ready := self._answers.poll(wait_s)) < 0:
            hung_up, now = ready == native.HUNG_UP, perf_counter()
            if (hung_up or now >= self._check_at) and self._watch(hung_up):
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

    def _end_unwanted_work(self) -> bool:
        """Replaces the awaited worker, if it is stuck in a guess that was thrown away."""
        worker, head_start = self._awaited_worker(), self._head_start
        if head_start and head_start.excuses(worker, self._schedule):
            self._pool.kill(worker)
            return self._watch(hung_up=True)
        return False

    def _awaited_worker(self) -> int:
        return next(t.worker for t in self._schedule.undelivered.values() if t.answer is None)

    def _watch(self, hung_up: bool) -> bool:
        """Raises if a worker has died, or replaces it and returns True."""
        self._check_at = perf_counter() + POLL_S / 2
        dead = None if self._pool.is_stopping else self._pool.find_dead(hung_up)
        if self._pool.is_stopping:
            raise RuntimeError("This DataLoader was closed while it waited for a batch.")
        if dead is not None:
            self.is_torn, self._check_at = True, 0.0
            self._recover(dead)
            self.is_torn = False
        return dead is not None

    def _recover(self, worker: int) -> None:
        # What the worker finished before it died is good, and must not be done twice.
        self._stop_receiver()
        self._take_arrived()
        if self._head_start and self._head_start.excuses(worker, self._schedule):
            return self._replace(worker)
        death = self._pool.describe_death(worker, self._describe_work(worker))
        report = death.report
        meter, allowed = self._meter, self._plan.options.max_worker_restarts
        is_explained = self._look_for_crashing_sample(worker, report)
        if meter.restarts - self._crash_count >= allowed:
            skips, is_iterable = self._plan.options.max_bad_samples > 0, self._settings.is_iterable
            raise WorkerDiedError(death_cures.explained(death, allowed, skips, is_iterable))
        meter.restarts += 1
        self._replace(worker)
        if not is_explained:
            warnings.warn(
                f"{report}\nshmloader replaced it and loads its batches again "
                f"(restart {meter.restarts - self._crash_count} of {allowed}).",
                RuntimeWarning,
                stacklevel=2,
            )

    def _replace(self, worker: int) -> None:
        self._read_times()
        if self._head_start:
            self._head_start.forget(worker)
        self._pool.replace(worker, self._new_seed())
        self._answers = self._open_answers()
        self._meter.follow(worker, *self._pool.usage(worker))
        self._feeder.brief(worker)
        for task in self._schedule.unanswered[worker].values():
            self._pool.submit(task, self._schedule.balanced)

    def _look_for_crashing_sample(self, worker: int, report: str) -> bool:
        """Whether this death has found one. That counts as a bad sample, and not as a restart.

        One death may be chance, so its tasks are first tried again, one sample at a time.
        """
        allowed, tasks = self._plan.options.max_bad_samples, self._schedule.unanswered[worker]
        position, oldest = -1, next(iter(tasks.values()), None)
        if oldest and oldest.crashes is not None and self._crash_count <= allowed:
            position = self._pool.sample_in_hand(worker)
            if position >= 0:
                oldest.crashes[position] = report.partition("\n")[0].strip()
                self._crash_count += 1
        for task in tasks.values() if allowed else ():
            task.crashes = task.crashes or {}
        return position >= 0

    def _stop_receiver(self) -> None:
        receiver, self._answers = self._answers, self._pool.answers
        for answer in receiver.close() if isinstance(receiver, BackgroundReceiver) else ():
            self._file(answer)

    def _describe_work(self, worker: int) -> str:
        task = next(iter(self._schedule.unanswered[worker].values()), None)
        if task is None:
            return "It had no batch in hand."
        text = f"It had batch {task.batch_index} in hand"
        if not self._settings.is_iterable:
            with contextlib.suppress(Exception):
                text += f", of dataset indices {fields.brief(task.indices())}"
        return f"{text}."

    def _describe_stuck(self) -> tuple[str, str]:
        """Names the worker whose batch is next, and says what it is doing."""
        worker = self._awaited_worker()
        report = self._pool.describe_stuck(worker, self._describe_work(worker))
        return f"worker {worker} (pid {self._meter.pids[worker]})", report

    def _read_times(self) -> None:
        for worker in range(min(len(self._meter.pids), self._pool.size)):
            self._meter.update(worker, *self._pool.usage(worker))

    def measure(self) -> None:
        """Brings the meter up to date."""
        self._read_times()
        self._meter.read_memory()

    def _measure_worker(self) -> int:
        """The bytes that one more would take: its own memory, and batches."""
        meter, slots = self._meter, self._settings.prefetch_factor + 2
        meter.read_memory_of(0)
        return (meter.private_bytes[0] or 0) + slots * meter.nbytes // max(sum(meter.batches), 1)

    def close(self) -> None:
        """Comes after asking the pool to stop, which is what wakes the background receiver."""
        self._meter.refresh = None
        self._meter.finish()
        self._schedule = Schedule(0, 0, in_order=True, balanced=False)
        self._head_start = self._scaler = None
        self._stop_receiver()
        self._read_times()
