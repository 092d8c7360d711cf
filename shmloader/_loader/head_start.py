"""Sends the first tasks of the next epoch early, and keeps the work if they were the real ones."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from shmloader._transport import CANCEL, Start, Task

from .next_epoch import NextEpoch
from .pool_interface import Pool
from .schedule import Ledger, Schedule


class HeadStart:
    """Lives as long as its pool. Its tasks take the places that the old epoch leaves free."""

    def __init__(
        self, pool: Pool, ledger: Ledger, ids: Iterator[int], forecast: NextEpoch, in_order: bool
    ) -> None:
        self._pool, self._ledger, self._ids = pool, ledger, ids
        self._forecast, self._in_order = forecast, in_order
        self._has_asked = False
        self._start: Start | None = None  # Worker 0's Start, once the workers have theirs.
        self._unsent: deque[tuple[int, bytes]] = deque()

    @property
    def has_begun(self) -> bool:
        """Whether the workers have begun the next epoch, and so can take no task of the old one."""
        return self._start is not None

    def advance(self) -> None:
        """Sends tasks of the next epoch. Call it after each batch, once the sampler has ended."""
        pool, old = self._pool, self._ledger.schedule
        if not self._has_asked:
            self._has_asked = True
            if foreseen := self._forecast.first_tasks(old.capacity):
                self._start, self._unsent = foreseen[0], deque(foreseen[1])
                self._ledger.ahead = Schedule(pool.size, old.capacity, self._in_order, old.balanced)
                for worker in range(pool.size):
                    pool.begin(worker, self._start._replace(worker=worker, is_guess=True))
        if (new := self._ledger.ahead) and self._start:
            while self._unsent and len(old.undelivered) + len(new.undelivered) < old.capacity:
                batch_index, body = self._unsent.popleft()
                new.add(task := Task(next(self._ids), batch_index, new.choose_worker(), body))
                pool.submit(task, cancellable=not self._start.concurrency)

    def claim(self, start: Start, tasks: list[Task]) -> Schedule | None:
        """Returns the schedule of the early tasks, if they match the epoch's real first `tasks`."""
        ahead, sent_start = self._ledger.ahead, self._start
        if ahead is not None:
            sent = [task.body for task in ahead.undelivered.values()]
            if start != sent_start or sent != [task.body for task in tasks[: len(sent)]]:
                self.spoil("its order or its number was not the one that was expected")
        if sent_start and sent_start.concurrency and self._ledger.has_unwanted_work():
            self._pool.tell_all(CANCEL)
        ahead, self._ledger.ahead = self._ledger.ahead, None
        return ahead

    def reset(self) -> None:
        """Call it when a new epoch has begun."""
        self._start, self._has_asked = None, False

    def spoil(self, reason: str) -> None:
        """Discards the tasks that were sent early, and records `reason` for `stats()`."""
        ahead, self._ledger.ahead = self._ledger.ahead, None
        if ahead is not None and self._start is not None:
            self._forecast.obstacle = reason
            self._ledger.drop(ahead, may_cancel=not self._start.concurrency)
