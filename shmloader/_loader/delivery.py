"""The last steps of every batch, with or without workers: the device, bad samples and counts."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import NoReturn

from shmloader._stats import BadSample, Meter
from shmloader._transport import EMPTY, END, ERROR, Answer, Task

from .devices import ToDevice
from .epoch_plan import EpochPlan


class Delivery:
    """One epoch's."""

    def __init__(
        self, plan: EpochPlan, meter: Meter, is_iterable: bool, to_device: ToDevice | None
    ) -> None:
        self._plan, self._meter = plan, meter
        self._is_iterable, self._to_device = is_iterable, to_device

    def admit(
        self,
        task: Task,
        answer: Answer,
        asked_at: float,
        upcoming: Callable[[], Iterable[Answer]] = tuple,
    ) -> bool:
        """Whether the loop gets this answer, as a batch or as an error. It comes in its turn.

        `upcoming` gives the answers after it, whose copies to the device may begin.
        """
        plan, meter = self._plan, self._meter
        if answer.kind == END:
            plan.lane_ended(task.worker, answer.snapshot)
            return False
        if self._to_device:
            started = perf_counter()
            self._to_device.deliver(answer, upcoming)
            meter.device_s += perf_counter() - started
        if answer.bad:
            self._count_bad_samples(answer)
        if answer.kind == ERROR:
            plan.failed(task.batch_index, task.worker)
            return True
        if answer.kind != EMPTY:
            meter.count(asked_at, task.batch_index, task.worker, answer)
            if answer.seconds > meter.slow_s:
                self._note_slow(task, answer)
        # Last, because a state that is saved before this must still have the batch to come.
        plan.delivered(task.batch_index, task.worker, answer.snapshot, len(answer.bad))
        return answer.kind != EMPTY

    def _note_slow(self, task: Task, answer: Answer) -> None:
        indices = None
        if not self._is_iterable:
            with contextlib.suppress(Exception):  # They need not unpickle in this process.
                indices = task.indices()
        self._meter.note_slow(answer.seconds, task.batch_index, task.worker, indices)

    def _count_bad_samples(self, answer: Answer) -> None:
        """The answer becomes an error if the loop cannot go on without them."""
        plan, meter = self._plan, self._meter
        found = [BadSample(index, failure.rebuild()) for index, failure in answer.bad]
        is_first, allowed = not meter.bad_samples, plan.options.max_bad_samples
        meter.bad_samples += found
        if plan.bad_count + len(found) > allowed:
            problem = f"More than max_bad_samples={allowed} samples were bad in this epoch"
            if earlier := plan.bad_count + len(found) - len(meter.bad_samples):
                problem += f", {earlier} of them before it was resumed"
            _fail(answer, problem, meter.bad_samples)
        elif answer.kind == EMPTY and plan.world_size > 1:
            problem = (
                "Every sample of a batch was bad. Dropping it would leave this rank a batch short, "
                "and the other ranks would hang waiting for it. Repair or remove these, or use "
                "larger batches"
            )
            _fail(answer, problem, found)
        elif is_first:
            warnings.warn(
                f"A bad sample was left out of its batch: {found[0]}\nUp to {allowed} may be in "
                "this epoch, with no further warning. loader.stats().bad_samples lists them.",
                RuntimeWarning,
                stacklevel=2,
            )


def _fail(answer: Answer, problem: str, samples: list[BadSample]) -> None:
    answer.kind = ERROR
    answer.value = RuntimeError("\n  ".join([f"{problem}:", *map(str, samples)]))
    answer.value.__cause__ = samples[-1].error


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
        # There, Python crashes if it collects garbage while it frees one, as stopping the workers
        # of the traceback's iterator may make it. In a cycle, the collector itself frees it.
        vars(answer.value)["_itself"] = answer.value
    try:
        raise answer.value
    finally:
        answer.value = None  # Or a cycle through these frames would keep the workers alive.
