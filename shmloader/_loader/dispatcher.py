"""Keeps the books of an epoch on a pool: sends its tasks, takes in answers, deals with deaths."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Protocol

from shmloader._base import fields, native
from shmloader._transport import (
    CANCEL,
    EMPTY,
    END,
    ERROR,
    PAUSE,
    RESUME,
    Answer,
    Start,
    Task,
    WorkerDiedError,
    codec,
)

from . import bad_samples
from .epoch_plan import EpochPlan
from .meter import Meter
from .receiver import POLL_S, AnswerSource, BackgroundReceiver
from .schedule import NO_WORKER, Schedule
from .stages import Decode, Pin, Stage, run_stages


class Pool(Protocol):
    """Workers, numbered from 0. Each answers its tasks in the order in which it got them."""

    is_stopping: bool

    @property
    def answers(self) -> AnswerSource: ...
    def begin(self, worker_id: int, start: Start, replays: Iterable[bytes]) -> None:
        """Starts an epoch. The worker first runs the bodies in `replays`, and answers none."""

    def submit(self, task: Task, cancellable: bool) -> None: ...
    def cancel(self, task: Task) -> bool:
        """Takes a task back, if it is the next that its worker would start."""

    def tell_all(self, kind: int) -> None:
        """Sends CANCEL, PAUSE or RESUME."""

    def sample_in_hand(self, worker_id: int) -> int:
        """While it is on a task that has `crashes`, the position of its sample. Otherwise -1."""

    def find_dead(self, hung_up: bool) -> int | None: ...
    def replace(self, worker_id: int, base_seed: int) -> None:
        """Retires a dead worker, whose answers have been taken, and adds one in its place."""

    def describe_death(self, worker_id: int, in_hand: str) -> str: ...
    def describe_stuck(self, worker_id: int, in_hand: str) -> str: ...
    def usage(self, worker_id: int) -> tuple[int | None, tuple[float, ...]]:
        """Its pid, and its seconds so far in fetch, collate, hand-off and idle."""


@dataclass(frozen=True)
class Settings:
    num_workers: int
    prefetch_factor: int = 2
    in_order: bool = True
    timeout_s: float = 0
    base_seed: int = 0
    is_iterable: bool = False
    pin: Pin | None = None


class Dispatcher:
    """Lives as long as its pool. Worker `n` serves the plan's lane `n`.

    Task ids never repeat, so no answer reaches a later epoch.
    """

    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool = pool
        self._settings = settings
        self._workers = range(settings.num_workers)
        self._stages: list[Stage] = [Decode(), *filter(None, [settings.pin])]
        self._answers = self._open_answers()
        self._ids = itertools.count()
        self._replacements = 0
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
        while any(self._schedule.unanswered):
            self._receive()
        self.is_torn = True  # Until the next epoch has begun.

    def begin(self, plan: EpochPlan, meter: Meter, shared_seed: int | None) -> Answer | None:
        """Comes after `drain`. If the sampler fails at once, returns its error."""
        settings = self._settings
        self._read_times()
        self._plan, self._meter, self._shared_seed = plan, meter, shared_seed
        meter.refresh = weakref.WeakMethod(self.measure)
        capacity = settings.prefetch_factor * settings.num_workers
        # A worker that loads ahead has started on all of its tasks, so none could be moved.
        balanced = plan.is_seeded and not (settings.is_iterable or plan.options.fetch_concurrency)
        self._schedule = Schedule(
            settings.num_workers, capacity, settings.in_order, balanced, plan.first_lane
        )
        for worker in self._workers:
            self._brief(worker)
        self._crash_count = 0
        window = sum([self._pull() for _ in range(capacity)])
        while plan.options.fetch_concurrency and window < settings.num_workers:
            self._schedule.capacity += 1
            window += self._pull()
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
            if schedule.balanced:
                self._rebalance()
            if task := schedule.pop_ready():
                answer = self._settle(task, asked_at)
            else:
                self._receive()
        self.is_torn = False
        return answer

    def _settle(self, task: Task, asked_at: float) -> Answer | None:
        # Only now, so that a batch's tensors meet the thread-local modes of no other `next()`.
        answer = run_stages(self._stages, task.answer)
        task.answer = None
        if answer.kind == END:
            self._schedule.retire(task.worker)
            self._plan.lane_ended(task.worker, answer.snapshot)
            self._pull()
            return None
        self._pull()
        if answer.bad:
            bad_samples.admit(answer, self._plan, self._meter)
        if answer.kind == EMPTY:
            self._plan.delivered(task.batch_index, task.worker, answer.snapshot, len(answer.bad))
            return None
        if answer.kind == ERROR:
            self._plan.failed(task.batch_index, task.worker)
            return answer
        self._meter.count(asked_at, task.worker, answer.nbytes)
        if answer.seconds > self._meter.slow_s:
            indices = None if self._settings.is_iterable else task.indices
            self._meter.note_slow(answer.seconds, task.batch_index, task.worker, indices)
        # Last, because a state that is saved before this must still have the batch to come.
        self._plan.delivered(task.batch_index, task.worker, answer.snapshot, len(answer.bad))
        return answer

    def _brief(self, worker: int) -> None:
        self._meter.follow(worker, *self._pool.usage(worker))
        start = self._plan.start(worker)._replace(shared_seed=self._shared_seed)
        self._pool.begin(worker, start, map(codec.dumps, self._plan.replays(worker)))

    def _pull(self) -> float:
        """Sends the sampler's next task. If that fails, the error takes the batch's place.

        Returns its share of a lane's window, which is infinite if reading ahead should end here.
        """
        plan, schedule, batch_index = self._plan, self._schedule, -1
        try:
            pulled = next(plan.tasks, None)
            if pulled is None or (worker := schedule.choose_worker()) == NO_WORKER:
                return math.inf
            batch_index, indices = pulled
            if self._settings.is_iterable:
                batch_index = plan.next_in_lane(worker)
            body = codec.dumps((batch_index, indices, plan.param(batch_index)))
        except Exception as error:
            answer = Answer(ERROR, next(self._ids), value=error)
            schedule.add(Task(answer.id, batch_index, NO_WORKER, answer=answer))
            return math.inf
        schedule.add(task := Task(next(self._ids), batch_index, worker, body))
        self._pool.submit(task, schedule.balanced)
        return plan.share_of_window(indices) if plan.options.fetch_concurrency else 0

    def _rebalance(self) -> None:
        """Takes in what has arrived, and gives waiting tasks to idle workers."""
        self._take_arrived()
        for task, idle in self._schedule.movable():
            if self._pool.cancel(task):
                self._schedule.move(task, idle)
                self._pool.submit(task, True)

    def _take_arrived(self) -> None:
        while (ready := self._answers.poll(0)) >= 0:
            self._schedule.answer(self._answers.take(ready))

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
            self._schedule.answer(self._answers.take(ready))

    def _wait(self) -> int:
        timeout_s = self._settings.timeout_s or math.inf
        deadline, wait_s = perf_counter() + timeout_s, min(timeout_s, POLL_S)
        while (ready := self._answers.poll(wait_s)) < 0:
            hung_up, now = ready == native.HUNG_UP, perf_counter()
            if (hung_up or now >= self._check_at) and self._watch(hung_up):
                break
            if now >= deadline:
                raise RuntimeError(self._describe_timeout())
            wait_s = min(deadline - now, POLL_S)
        return ready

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
        report = self._pool.describe_death(worker, self._describe_work(worker))
        meter, allowed = self._meter, self._plan.options.max_worker_restarts
        is_explained = self._look_for_crashing_sample(worker, report)
        if meter.restarts - self._crash_count >= allowed:
            spent = f"\nAll {allowed} restarts that max_worker_restarts allows were used."
            raise WorkerDiedError(report + spent if allowed else report)
        self._read_times()
        meter.restarts += 1
        self._replacements += 1
        # A new seed, or it would repeat the augmentations of the worker that it replaces.
        self._pool.replace(
            worker, self._settings.base_seed + len(self._workers) * self._replacements
        )
        self._answers = self._open_answers()
        self._brief(worker)
        for task in self._schedule.unanswered[worker].values():
            self._pool.submit(task, self._schedule.balanced)
        if not is_explained:
            warnings.warn(
                f"{report}\nshmloader replaced it and loads its batches again "
                f"(restart {meter.restarts - self._crash_count} of {allowed}).",
                RuntimeWarning,
                stacklevel=2,
            )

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
            self._schedule.answer(answer)

    def _describe_work(self, worker: int) -> str:
        task = next(iter(self._schedule.unanswered[worker].values()), None)
        if task is None:
            return "It had no batch in hand."
        text = f"It had batch {task.batch_index} in hand"
        if not self._settings.is_iterable:
            with contextlib.suppress(Exception):
                text += f", of dataset indices {fields.brief(task.indices())}"
        return f"{text}."

    def _describe_timeout(self) -> str:
        worker = next(t.worker for t in self._schedule.undelivered.values() if t.answer is None)
        return (
            f"DataLoader timed out after {self._settings.timeout_s} seconds, waiting for worker "
            f"{worker} (pid {self._meter.pids[worker]}). "
            + self._pool.describe_stuck(worker, self._describe_work(worker))
        )

    def _read_times(self) -> None:
        for worker in range(len(self._meter.pids)):
            self._meter.update(worker, *self._pool.usage(worker))

    def measure(self) -> None:
        """Brings the meter up to date."""
        self._read_times()
        self._meter.read_memory()

    def close(self) -> None:
        """Comes after asking the pool to stop, which is what wakes the background receiver."""
        self._meter.refresh = None
        self._meter.finish()
        self._schedule = Schedule(0, 0, in_order=True, balanced=False)
        self._stop_receiver()
        self._read_times()
