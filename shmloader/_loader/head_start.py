"""Keeps the books of work on the next epoch, which rests on a guess and may be thrown away."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from shmloader._transport import CANCEL, Answer, Start, Task

from .feeder import Feeder
from .pool_interface import Pool
from .schedule import Schedule


class Guess(NamedTuple):
    start: Start  # That of worker 0.
    tasks: list[tuple[int, bytes]]  # The index and the body of each of the first batches.


class Guesser(Protocol):
    def guess(self, count: int) -> Guess | None:
        """Comes once the epoch's samplers are exhausted."""

    def epoch_ended(self) -> None:
        """The loop has had the last batch."""

    def judge(self, is_right: bool) -> bool:
        """Whether the work can be used, given whether its tasks were the real ones."""


class HeadStart:
    """Lives as long as its pool. Guessed tasks take the places that the old epoch leaves free."""

    def __init__(self, pool: Pool, ids: Iterator[int], guesser: Guesser, in_order: bool) -> None:
        self._pool, self._ids, self._guesser, self._in_order = pool, ids, guesser, in_order
        self._has_guessed = self._is_spoilt = self._loads_ahead = False
        self._start = Start(0)
        self._unsent: deque[tuple[int, bytes]] = deque()
        self.schedule: Schedule | None = None  # While workers are on the next epoch.
        self._thrown_away: dict[int, int] = {}  # The worker of each such task that has no answer.

    def advance(self, old: Schedule) -> None:
        """Comes after each batch, once the old epoch has no more tasks to send."""
        if not self._has_guessed:
            self._has_guessed = True
            if guess := self._guesser.guess(old.capacity):
                self._open(guess, old)
        if (new := self.schedule) is not None and not self._is_spoilt:
            while self._unsent and len(old.undelivered) + len(new.undelivered) < old.capacity:
                batch_index, body = self._unsent.popleft()
                new.add(task := Task(next(self._ids), batch_index, new.choose_worker(), body))
                self._pool.submit(task, not self._loads_ahead)
        if not old.undelivered:
            self._guesser.epoch_ended()

    def _open(self, guess: Guess, old: Schedule) -> None:
        self._start, self._unsent = guess.start, deque(guess.tasks)
        self._loads_ahead = bool(guess.start.concurrency)
        self.schedule = Schedule(self._pool.size, old.capacity, self._in_order, old.balanced)
        for worker in range(self._pool.size):
            self._pool.begin(worker, guess.start._replace(lane=worker, is_guess=True), ())

    def answer(self, answer: Answer) -> None:
        self._thrown_away.pop(answer.id, None)
        if self.schedule is not None:
            self.schedule.answer(answer)

    def begin(self, feeder: Feeder) -> int:
        """Starts the real epoch. Returns how many of its batches were under way already."""
        starts = [feeder.start(worker) for worker in range(self._pool.size)]
        real = [task.body for task in feeder.draft()]
        under_way, is_usable = self.schedule, False
        if under_way is not None and not self._is_spoilt:
            guessed = [task.body for task in under_way.undelivered.values()]
            is_right = starts[0] == self._start and real[: len(guessed)] == guessed
            is_usable = self._guesser.judge(is_right)
        if not is_usable:
            self.spoil()
            if self._loads_ahead and self._thrown_away:
                self._pool.tell_all(CANCEL)
            for worker, start in enumerate(starts):
                feeder.brief(worker, start._replace(rewinds=under_way is not None))
        self.schedule, self._has_guessed, self._is_spoilt = None, False, False
        under_way = under_way if is_usable else None
        count = len(under_way.undelivered) if under_way else 0
        feeder.send_drafts(under_way)
        return count

    def spoil(self) -> None:
        """Throws the work away. A worker finishes the batch that it has in hand."""
        if self.schedule is None or self._is_spoilt:
            return
        self._is_spoilt = True
        for worker, tasks in enumerate(self.schedule.unanswered):
            for task in tasks.values():
                if self._loads_ahead or not self._pool.cancel(task):
                    self._thrown_away[task.id] = worker
        self.schedule = Schedule(0, 0, self._in_order, balanced=False)

    def has_work_for(self, worker: int) -> bool:
        guessed = self.schedule.unanswered[worker : worker + 1] if self.schedule else []
        return any(guessed) or worker in self._thrown_away.values()

    def excuses(self, dead: int, current: Schedule) -> bool:
        """Whether it died of work that the loop has not asked for. If it does ask, it will hear."""
        is_next = not current.unanswered[dead] and self.has_work_for(dead)
        oldest = next(iter(current.unanswered[dead]), math.inf)
        return is_next or any(w == dead and i < oldest for i, w in self._thrown_away.items())

    def forget(self, worker: int) -> None:
        """It has died."""
        self.spoil()
        self._thrown_away = {i: w for i, w in self._thrown_away.items() if w != worker}
