"""Which tasks the workers have, and the answers that have come for them."""

from __future__ import annotations

import math

from shmloader._transport import Answer, Task

from .pool_interface import Pool
from .receiver import AnswerSource, BackgroundReceiver
from .schedule import Schedule
from .stages import Pin, discard


class Ledger:
    """Lives as long as its pool. Task ids never repeat, so no answer reaches the wrong epoch."""

    def __init__(self, pool: Pool, pin: Pin | None) -> None:
        self._pool, self._pin = pool, pin
        self.schedule = Schedule(0, 0, in_order=True, balanced=False)
        self.ahead: Schedule | None = None  # Of the next epoch, while workers are on that.
        self._unwanted: dict[int, int] = {}  # The worker of each dropped task that has no answer.
        self.question: Task | None = None  # One that is no part of an epoch.
        # True while all this is being changed. An exception, such as KeyboardInterrupt, then
        # leaves it true, and the pool is of no more use.
        self.is_torn = False
        self.start_receiving()

    def start_receiving(self) -> None:
        source = self._pool.answers
        self.answers: AnswerSource = BackgroundReceiver(source, self._pin) if self._pin else source

    def stop_receiving(self) -> None:
        """Must come before a worker is replaced. The pool can still be read directly."""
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
        """Nobody wants its batches. A worker finishes the one that it has in hand."""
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
        """Whether the batch that it has in hand is none of this epoch's."""
        oldest = next(iter(self.schedule.unanswered[worker]), math.inf)
        if oldest == math.inf:
            return not self.is_idle(worker)
        return any(owner == worker and id_ < oldest for id_, owner in self._unwanted.items())
