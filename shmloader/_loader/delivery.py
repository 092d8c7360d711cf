"""The last steps of every batch, with or without workers: the device, bad samples and counts."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import NoReturn

from shmloader._stats import Meter
from shmloader._transport import EMPTY, END, ERROR, Answer, Task

from .bad_samples import BadSampleBudget
from .devices import ToDevice
from .epoch_plan import EpochPlan


class Delivery:
    """Takes one epoch's answers in the order in which the loop gets them."""

    def __init__(
        self, plan: EpochPlan, meter: Meter, is_iterable: bool, to_device: ToDevice | None
    ) -> None:
        self._plan, self._meter = plan, meter
        self._is_iterable, self._to_device = is_iterable, to_device
        self._budget = BadSampleBudget(plan, meter)

    def admit(
        self,
        task: Task,
        answer: Answer,
        asked_at: float,
        upcoming: Callable[[], Iterable[Answer]] = tuple,
    ) -> bool:
        """Counts the next answer, and returns whether the loop gets it, as a batch or an error.

        `upcoming` gives the later answers, whose copies to the device may begin.
        """
        plan, meter = self._plan, self._meter
        if answer.kind == END:
            plan.worker_ended(task.worker, answer.snapshot)
            return False
        if self._to_device:
            started = perf_counter()
            self._to_device.deliver(answer, upcoming)
            meter.device_s += perf_counter() - started
        bad_count = self._budget.charge(answer) if answer.bad else 0
        if answer.kind == ERROR:
            plan.failed(task.batch_index, task.worker)
            return True
        if answer.kind != EMPTY:
            meter.count(
                asked_at,
                task.batch_index,
                task.worker,
                answer.seconds,
                answer.timing,
                answer.nbytes,
            )
            meter.pin_s += answer.pin_s
            if answer.transforms:
                meter.transforms.add(answer.transforms)
            if answer.seconds > meter.slow_s:
                self._note_slow(task, answer)
        # Last, because a state that is saved before this must still have the batch to come.
        plan.delivered(task.batch_index, task.worker, answer.snapshot, bad_count)
        return answer.kind != EMPTY

    def _note_slow(self, task: Task, answer: Answer) -> None:
        indices = None
        if not self._is_iterable:
            with contextlib.suppress(Exception):  # The indices may not unpickle here.
                indices = task.indices()
        self._meter.note_slow(answer.seconds, task.batch_index, task.worker, indices)


def raise_error(answer: Answer) -> NoReturn:
    if isinstance(answer.value, StopIteration):
        warnings.warn(
            "The dataset or collate_fn raised StopIteration, which ends a loop over the loader "
            "early. Raise another exception for a sample that cannot be loaded.\n"
            + "\n".join([str(answer.value), *getattr(answer.value, "__notes__", [])]).strip(),
            RuntimeWarning,
            stacklevel=4,
        )
    if isinstance(answer.value, MemoryError) and sys.version_info < (3, 11):
        # Python 3.10 crashes if it collects garbage while it frees a MemoryError. That can happen
        # when the traceback holds an iterator with workers to stop. In a reference cycle, the
        # error is freed by the collector itself.
        vars(answer.value)["_itself"] = answer.value
    context = answer.value.__context__
    try:
        raise answer.value
    finally:
        if context is not None:  # In a loop's `except` block, `raise` has replaced it.
            answer.value.__context__, context = context, None
        answer.value = None  # Or a cycle through these frames would keep the workers alive.
