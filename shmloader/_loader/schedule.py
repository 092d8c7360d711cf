"""Which indices become which task, which worker gets it, and which answer the loop gets next.

`Feeder` makes the tasks, `Schedule` assigns and orders those of one epoch, and `Ledger` files each
answer with the schedule that waits for it.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from shmloader._transport import ERROR, Answer, Task

from .epoch_plan import EpochPlan
from .pool_interface import Pool
from .receiver import AnswerSource, BackgroundReceiver
from .stages import Pin, discard

NO_WORKER = -1
# A worker that is passed over for being slow is believed a little faster, until it is tried again.
_FORGIVENESS = 0.98


class Feeder:
    """Turns an epoch's plan into tasks, and says how far to read ahead of the loop.

    `encode` turns a batch's index, indices and param into the body of its task.
    """

    def __init__(
        self,
        plan: EpochPlan,
        is_iterable: bool,
        ids: Iterator[int],
        encode: Callable[[tuple[int, Any, Any]], Any] | None,
    ) -> None:
        self._plan, self._is_iterable, self._ids, self._encode = plan, is_iterable, ids, encode
        self._indices: Any = None  # The latest task's dataset indices.
        self.is_exhausted = False

    def pull(self, choose_worker: Callable[[], int] | None = None) -> Task | None:
        """Returns the next task, or None at the epoch's end.

        If the sampler or `batch_param_fn` fails, the task has that error as its answer.
        """
        plan, batch_index = self._plan, -1
        try:
            pulled = next(plan.tasks, None)
            if pulled is None or (worker := choose_worker() if choose_worker else 0) == NO_WORKER:
                self.is_exhausted = True
                return None
            batch_index, self._indices = pulled
            if self._is_iterable:
                batch_index = plan.next_batch_index(worker)
            work = batch_index, self._indices, plan.param(batch_index)
            body = self._encode(work) if self._encode else work
        except Exception as error:
            answer = Answer(ERROR, next(self._ids), value=error)
            return Task(answer.id, batch_index, NO_WORKER, answer=answer)
        return Task(next(self._ids), batch_index, worker, body)

    def first_tasks(
        self, least: int, workers: int, choose_worker: Callable[[], int] | None = None
    ) -> Iterator[Task]:
        """Yields `least` tasks, or with `fetch_concurrency` enough to keep all threads busy.

        From then on, the caller pulls one task for each batch that it delivers.
        """
        room = workers if self._plan.options.fetch_concurrency else 0.0
        while least > 0 or room > 0:
            if (task := self.pull(choose_worker)) is None:
                return
            least -= 1
            room -= math.inf if task.answer else self._plan.share_of_window(self._indices)
            yield task


class Schedule:
    """Assigns one epoch's tasks to workers, and orders the answers. A pure state machine.

    With `balanced`, any worker may run any task. Otherwise the workers take turns.
    """

    def __init__(
        self, num_workers: int, capacity: int, in_order: bool, balanced: bool, first_worker: int = 0
    ) -> None:
        self.balanced = balanced
        self.undelivered: dict[int, Task] = {}
        self.unanswered: list[dict[int, Task]] = [{} for _ in range(num_workers)]
        self.capacity = capacity
        self._in_order = in_order
        self._turns = deque(range(num_workers))  # The workers that have not ended; next one first.
        self._turns.rotate(-first_worker)
        self._held = [0] * num_workers  # Undelivered tasks, by worker.
        self._queue: deque[Task] = deque()  # In the order of delivery.
        # Each worker's seconds per task: the lower of its last two, to ignore one slow sample.
        self._pace = [0.0] * num_workers
        self._last_seconds = [0.0] * num_workers

    @property
    def active(self) -> int:
        """How many workers get new tasks."""
        return len(self._turns)

    def make_room(self, num_workers: int) -> None:
        """Adds places for new workers, which get no tasks until `use_only` includes them."""
        while len(self.unanswered) < num_workers:
            self.unanswered.append({})
            self._held.append(0)
            self._pace.append(0.0)
            self._last_seconds.append(0.0)

    def use_only(self, num_workers: int) -> None:
        """Gives new tasks only to the first `num_workers` workers."""
        new = [worker for worker in range(num_workers) if worker not in self._turns]
        self._turns = deque([*new, *(worker for worker in self._turns if worker < num_workers)])

    def choose_worker(self) -> int:
        """Returns the worker for the next task, or NO_WORKER if every worker has ended."""
        turns = self._turns
        if not turns:
            return NO_WORKER
        if self.balanced:
            turns.rotate(-turns.index(self._soonest_done()))
        elif not self._in_order:
            share = self.capacity // len(turns)
            turns.rotate(-next((i for i, w in enumerate(turns) if self._held[w] < share), 0))
        turns.rotate(-1)
        return turns[-1]

    def _soonest_done(self) -> int:
        """In order, a slow worker's task holds up all that follow, so it may be best left idle."""
        loads, pace = [len(tasks) for tasks in self.unanswered], self._pace
        least = max(min(filter(None, pace), default=0.0), 1e-3) if self._in_order else math.inf
        chosen = min(self._turns, key=lambda w: (loads[w] + 1) * max(pace[w] / least, 1))
        for worker, load in enumerate(loads):
            if worker != chosen and load < loads[chosen]:
                pace[worker] *= _FORGIVENESS
        return chosen

    def add(self, task: Task) -> None:
        """A task that failed before it was sent comes with NO_WORKER and its answer."""
        self.undelivered[task.id] = task
        if task.worker != NO_WORKER:
            self.unanswered[task.worker][task.id] = task
            self._held[task.worker] += 1
        if self._in_order:
            self._queue.append(task)

    def answer(self, answer: Answer) -> bool:
        """Stores an answer with its task. Returns False if that task is not in this schedule."""
        if task := self.undelivered.get(answer.id):
            del self.unanswered[task.worker][answer.id]
            task.answer = answer
            if self.balanced:
                self._pace[task.worker] = min(answer.seconds, self._last_seconds[task.worker])
                self._last_seconds[task.worker] = answer.seconds
            if not self._in_order:
                self._queue.append(task)
        return task is not None

    def pop_ready(self) -> Task | None:
        queue = self._queue
        if queue and queue[0].answer is not None:
            task = queue.popleft()
        elif not self._in_order and self.undelivered:
            # A task that was never sent waits for the good batches before it.
            task = next(iter(self.undelivered.values()))
            if task.worker != NO_WORKER:
                return None
        else:
            return None
        del self.undelivered[task.id]
        if task.worker != NO_WORKER:
            self._held[task.worker] -= 1
        return task

    def upcoming(self, count: int) -> list[Answer]:
        """The answers that have come, among the next `count` to be delivered."""
        return [task.answer for task in itertools.islice(self._queue, count) if task.answer]

    def retire(self, worker: int) -> None:
        """Drops the remaining tasks of a worker whose iterable dataset has ended."""
        self._turns.remove(worker)
        self.unanswered[worker].clear()
        self.undelivered = {i: t for i, t in self.undelivered.items() if t.worker != worker}
        self._queue = deque(task for task in self._queue if task.worker != worker)

    def movable(self) -> Iterator[tuple[Task, int]]:
        """Pairs each idle worker with the oldest task that waits behind another."""
        idlers = [worker for worker in sorted(self._turns) if not self.unanswered[worker]]
        for idle in sorted(idlers, key=self._pace.__getitem__):
            waiting = [list(tasks.values())[1] for tasks in self.unanswered if len(tasks) > 1]
            task = min(waiting, key=lambda task: task.id, default=None)
            if task is None or self._pace[idle] > 3 * max(self._pace[task.worker], 1e-3):
                return
            yield task, idle

    def move(self, task: Task, worker: int) -> None:
        del self.unanswered[task.worker][task.id]
        self._held[task.worker] -= 1
        task.worker = worker
        self.unanswered[worker][task.id] = task
        self._held[worker] += 1


class Ledger:
    """Records which tasks a pool's workers have, and files the answers that come for them.

    It lives as long as the pool. Task ids never repeat, so no answer reaches the wrong epoch.
    """

    def __init__(self, pool: Pool, pin: Pin | None) -> None:
        self._pool, self._pin = pool, pin
        self.schedule = Schedule(0, 0, in_order=True, balanced=False)
        self.ahead: Schedule | None = None  # The next epoch's schedule, once workers begin it.
        self._unwanted: dict[int, int] = {}  # The worker of each dropped task that has no answer.
        self.question: Task | None = None  # The task of `Dispatcher.ask`, outside any epoch.
        # True while the ledger or a schedule is being changed. An exception such as
        # KeyboardInterrupt then leaves it true, and the pool is of no more use.
        self.is_torn = False
        self.start_receiving()

    def start_receiving(self) -> None:
        source = self._pool.answers
        self.answers: AnswerSource = BackgroundReceiver(source, self._pin) if self._pin else source

    def stop_receiving(self) -> None:
        """Stops the pinning thread, as replacing a worker requires. The pool is then read here."""
        receiver, self.answers = self.answers, self._pool.answers
        if isinstance(receiver, BackgroundReceiver):
            for answer in receiver.close():
                self.file(answer)

    def file(self, answer: Answer) -> None:
        if not (self.schedule.answer(answer) or (self.ahead and self.ahead.answer(answer))):
            self._unwanted.pop(answer.id, None)
            if self.question and self.question.id == answer.id:
                self.question.answer = answer
            else:
                discard(answer)

    def take_arrived(self) -> None:
        while (ready := self.answers.poll(0)) >= 0:
            self.file(self.answers.take(ready))

    def drop(self, schedule: Schedule, may_cancel: bool) -> None:
        """Discards a schedule's batches. A worker finishes the batch that it is loading."""
        for task in schedule.undelivered.values():
            if task.answer is not None:
                discard(task.answer)
            elif not (may_cancel and self._pool.cancel(task)):
                self._unwanted[task.id] = task.worker

    def close(self) -> None:
        self.schedule, self.ahead = Schedule(0, 0, in_order=True, balanced=False), None
        self.stop_receiving()

    def has_unwanted_work(self) -> bool:
        return bool(self._unwanted)

    def forget_unwanted(self, worker: int) -> None:
        self._unwanted = {id_: owner for id_, owner in self._unwanted.items() if owner != worker}

    def is_idle(self, worker: int) -> bool:
        ahead = self.ahead.unanswered[worker : worker + 1] if self.ahead else []
        is_busy = self.schedule.unanswered[worker] or any(ahead)
        return not is_busy and worker not in self._unwanted.values()

    def is_on_other_work(self, worker: int) -> bool:
        """Whether the worker is loading a batch that does not belong to this epoch."""
        oldest = next(iter(self.schedule.unanswered[worker]), math.inf)
        if oldest == math.inf:
            return not self.is_idle(worker)
        return any(owner == worker and id_ < oldest for id_, owner in self._unwanted.items())
