"""Sends the tasks of one epoch to a pool."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shmloader._transport import ERROR, Answer, Start, Task, codec

from .epoch_plan import EpochPlan
from .pool_interface import Pool, Settings
from .schedule import NO_WORKER, Schedule


class Feeder:
    """Worker `n` serves the plan's lane `n`."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        ids: Iterator[int],
        plan: EpochPlan,
        shared_seed: int | None,
        is_elastic: bool,
    ) -> None:
        self._pool, self._ids, self._plan, self._shared_seed = pool, ids, plan, shared_seed
        self._is_iterable = settings.is_iterable
        self._is_drafting = False
        # A worker that loads ahead has started on all of its tasks, so none could be moved.
        is_bound = settings.is_iterable or bool(plan.options.fetch_concurrency)
        balanced = (plan.is_seeded or is_elastic) and not is_bound
        capacity = settings.prefetch_factor * pool.size
        self.schedule = Schedule(pool.size, capacity, settings.in_order, balanced, plan.first_lane)
        self.is_exhausted = False

    def start(self, worker: int) -> Start:
        return self._plan.start(worker)._replace(shared_seed=self._shared_seed)

    def brief(self, worker: int, start: Start | None = None) -> None:
        replays = map(codec.dumps, self._plan.replays(worker))
        self._pool.begin(worker, start or self.start(worker), replays)

    def fill(self) -> None:
        """Sends the first tasks."""
        window = sum([self.pull() for _ in range(self.schedule.capacity)])
        while self._plan.options.fetch_concurrency and window < self._pool.size:
            self.schedule.capacity += 1
            window += self.pull()

    def draft(self) -> list[Task]:
        """As `fill`, but it sends nothing until `send_drafts`."""
        self._is_drafting = True
        self.fill()
        self._is_drafting = False
        return list(self.schedule.undelivered.values())

    def send_drafts(self, under_way: Schedule | None) -> None:
        """`under_way` has the first of them, which the workers have got already."""
        drafts = list(self.schedule.undelivered.values())
        if under_way is not None:
            del drafts[: len(under_way.undelivered)]
            under_way.capacity, self.schedule = self.schedule.capacity, under_way
        for task in drafts:
            if under_way is not None:
                task.worker = NO_WORKER if task.worker == NO_WORKER else under_way.choose_worker()
                under_way.add(task)
            if task.worker != NO_WORKER:
                self._pool.submit(task, self.schedule.balanced)

    def top_up(self) -> None:
        schedule = self.schedule
        for _ in range(schedule.capacity - len(schedule.undelivered)):
            self.pull()

    def pull(self) -> float:
        """Sends the sampler's next task. If that fails, the error takes the batch's place.

        Returns its share of a lane's window, which is infinite if reading ahead should end here.
        """
        plan, schedule, batch_index = self._plan, self.schedule, -1
        try:
            pulled = next(plan.tasks, None)
            if pulled is None or (worker := schedule.choose_worker()) == NO_WORKER:
                self.is_exhausted = True
                return math.inf
            batch_index, indices = pulled
            if self._is_iterable:
                batch_index = plan.next_in_lane(worker)
            body = codec.dumps((batch_index, indices, plan.param(batch_index)))
        except Exception as error:
            answer = Answer(ERROR, next(self._ids), value=error)
            schedule.add(Task(answer.id, batch_index, NO_WORKER, answer=answer))
            return math.inf
        schedule.add(task := Task(next(self._ids), batch_index, worker, body))
        if not self._is_drafting:
            self._pool.submit(task, schedule.balanced)
        return plan.share_of_window(indices) if plan.options.fetch_concurrency else 0
