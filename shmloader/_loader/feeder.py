"""Turns an epoch's plan into tasks, and says how far to read ahead of the loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from shmloader._transport import ERROR, Answer, Task

from .epoch_plan import EpochPlan
from .schedule import NO_WORKER


class Feeder:
    """`encode` turns a batch's index, indices and param into the body of its task."""

    def __init__(
        self,
        plan: EpochPlan,
        is_iterable: bool,
        ids: Iterator[int],
        encode: Callable[[tuple[int, Any, Any]], Any] | None,
    ) -> None:
        self._plan, self._is_iterable, self._ids, self._encode = plan, is_iterable, ids, encode
        self._indices: Any = None  # Of the latest task.
        self.is_exhausted = False

    def pull(self, choose_worker: Callable[[], int] | None = None) -> Task | None:
        """If the sampler or `batch_param_fn` fails, the task has that error as its answer."""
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
        """With `fetch_concurrency`, as many as keep every worker's threads busy.

        From then on, the caller pulls one for each batch that it delivers.
        """
        room = workers if self._plan.options.fetch_concurrency else 0.0
        while least > 0 or room > 0:
            if (task := self.pull(choose_worker)) is None:
                return
            least -= 1
            room -= math.inf if task.answer else self._plan.share_of_window(self._indices)
            yield task
