"""Which worker gets which task, and which result is next. A pure state machine."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator

from shmloader._transport import Answer, Task

NO_WORKER = -1
# A worker that is passed over for being slow is believed a little faster, until it is tried again.
_FORGIVENESS = 0.98


class Schedule:
    """One epoch. With `balanced`, any worker may run any task; otherwise they take turns."""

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
        # Seconds for a task: the less of the last two, so that one slow sample counts for nothing.
        self._pace = [0.0] * num_workers
        self._last_seconds = [0.0] * num_workers

    @property
    def active(self) -> int:
        """How many workers get new tasks."""
        return len(self._turns)

    def make_room(self, num_workers: int) -> None:
        """For workers that are added. They get no tasks until `use_only` includes them."""
        while len(self.unanswered) < num_workers:
            self.unanswered.append({})
            self._held.append(0)
            self._pace.append(0.0)
            self._last_seconds.append(0.0)

    def use_only(self, num_workers: int) -> None:
        """New tasks go to the first so many workers."""
        new = [worker for worker in range(num_workers) if worker not in self._turns]
        self._turns = deque([*new, *(worker for worker in self._turns if worker < num_workers)])

    def choose_worker(self) -> int:
        """NO_WORKER if every worker has ended."""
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
        """False unless the task is one of this schedule's."""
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
