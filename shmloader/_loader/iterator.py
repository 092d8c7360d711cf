"""The base of all iterators, and the two that load in the training process.

`PlainIterator` is the shortest way for a batch, and the place to start reading. The iterator that
has workers is in pool_iterator.py.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable
from time import perf_counter
from typing import Any, NoReturn

from torch.utils.data import DataLoader

from shmloader._base import AVAILABLE, native, torch_private
from shmloader._fetch import BatchRunner, CallerHost, NestedHost, dataset_state
from shmloader._transport import BATCH, END, ERROR, Answer, Job, Task

from .delivery import Delivery, raise_error
from .devices import ToDevice
from .epoch_plan import EpochPlan, plan_epoch
from .options import BadOption
from .resources import resources_of
from .schedule import Feeder
from .stats import setup_of

# As with workers, two batches at least are on their way while the loop has one.
_LEAST_AHEAD = 3
_count_bytes: Callable[[Any], int] = native.count_bytes if AVAILABLE else lambda batch: 0


class LoaderIterator(torch_private.BaseIterator):
    """Opens and closes an epoch's plan and counters."""

    def _job(self, init_fn: Callable[[int], None] | None) -> Job:
        loading = self._is_iterable, self._auto_collation, self._collate_fn, self._drop_last
        return Job(self._dataset, *loading, init_fn, self._num_workers, self._shared_seed)

    def _open_epoch(self, loader: DataLoader[Any], plan: EpochPlan, workers: int) -> None:
        """Starts the plan and new counters. Call it after the epoch's seeds are drawn."""
        plan.open(loader, self._sampler_iter, int(self._base_seed), self._rank)
        owned, setup = resources_of(loader), setup_of(loader, plan.options, workers)
        self._plan = plan
        self._meter = owned.meter = owned.meter.following(plan.epoch, max(workers, 1), setup)
        self._meter.watch_caches(self._dataset)

    def _close_epoch(self) -> None:
        """Call it when the loop has had every batch of the epoch."""
        self._plan.finish()
        self._meter.finish()
        self._meter.is_complete = True


class PlainIterator(LoaderIterator):
    """For a loader with no workers and no option: draws indices, fetches the batch, counts it."""

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        super().__init__(loader)
        self._shard_in_place()
        self._begin(loader, plan)

    def _begin(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        self._open_epoch(loader, plan, workers=0)
        job = self._job(None)
        self._host = CallerHost(job, id(resources_of(loader)))
        self._runner = BatchRunner(job, plan.start(0), self._host)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._draw_again(loader, None)
        self._begin(loader, plan_epoch(loader))

    def _next_data(self) -> Any:
        asked_at, meter, runner = perf_counter(), self._meter, self._runner
        if (task := next(self._plan.tasks, None)) is None:
            self._stop()
        batch_index, indices = task
        if self._is_iterable:
            batch_index = self._plan.next_batch_index(0)

        began_at = perf_counter()
        cpu_before = meter.begin_making(began_at)
        try:
            kind, batch = runner.produce(batch_index, indices, None)
        except Exception as error:
            _explain(error, runner, indices, has_threads=False)
            raise_error(Answer(ERROR, batch_index, value=error))
        seconds = perf_counter() - began_at
        timing = meter.end_making(began_at, seconds, runner.collate_s, cpu_before)
        if kind == END:
            self._stop()

        meter.count(asked_at, batch_index, 0, seconds, timing, _count_bytes(batch))
        if seconds > meter.slow_s:
            meter.note_slow(seconds, batch_index, 0, None if self._is_iterable else indices)
        return batch

    def _stop(self) -> NoReturn:
        self._close_epoch()
        self._host.lender.rest()  # An idle loader keeps no memory.
        raise StopIteration


class InProcessIterator(LoaderIterator):
    """Loads in the training process, with pinning, options or a saved place.

    It also serves a loader with `num_workers > 0` that runs inside another loader's worker, or
    for which "auto" has chosen no workers.
    """

    _host: CallerHost | None = None

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        super().__init__(loader, plan.seed)
        if loader.timeout != 0 and not loader.num_workers:
            detail = "timeout needs num_workers > 0: without workers it must be 0"
            raise BadOption(f"{torch_private.stocks_refusal(loader)}. {detail}")
        owned = resources_of(loader)
        if owned.tuner:  # The order must be as with workers.
            self._draw_again(loader, plan.seed)
        self._shard_in_place()
        self._open_epoch(loader, plan, workers=0)
        if owned.tuner:  # With workers, the sampler draws its seed by now.
            plan.tasks = itertools.chain([*itertools.islice(plan.tasks, 1)], plan.tasks)
        job, device = self._job(loader.worker_init_fn), plan.options.device
        if loader.num_workers and multiprocessing.current_process().daemon:
            self._host = self._host or NestedHost(job, int(self._base_seed))
            self._pin_memory = False
        self._host = self._host or CallerHost(job, id(owned))
        self._lender, self._runner = self._host.lender, BatchRunner(job, plan.start(0), self._host)
        steps = owned.device_steps
        to_device = ToDevice(device, loader, steps, from_workers=False) if device else None
        self._to_device = to_device
        if to_device and to_device.has_streams:  # ToDevice pins the batch itself.
            self._pin_memory = False
        self._delivery = Delivery(plan, self._meter, self._is_iterable, to_device)
        self._threads: _Threads | None = None
        self._ahead: deque[Task] | None = None
        if plan.options.fetch_concurrency:
            self._host.has_warned_of_threads = True  # The loader warned when it was built.
            owned.lifetimes.add(threads := _Threads(self._runner))
            self._threads = threads
            if managed := self._runner.managed:
                owned.executors.add(managed.executor)
            # Inside another loader's worker, our worker info holds only while a batch is made.
            self._ahead = None if loader.num_workers else deque()
        encode = None if self._ahead is None else _as_it_is_now
        self._feeder = Feeder(plan, self._is_iterable, itertools.count(), encode)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        InProcessIterator.__init__(self, loader, plan_epoch(loader))

    def _next_data(self) -> Any:
        if self._to_device:
            self._to_device.wait_for_loop()
        asked_at, ahead = perf_counter(), self._ahead
        if self._threads:
            self._threads.require_running()
        while task := self._feeder.pull() if ahead is None else self._read_ahead(ahead):
            answer = task.answer or self._make(task)
            if ahead:  # Only now, so that the loop gets this batch if it goes on after Ctrl-C.
                ahead.popleft()
            if self._delivery.admit(task, answer, asked_at):
                return answer.value if answer.kind == BATCH else raise_error(answer)
            if answer.kind == END:
                break
        self._close_epoch()
        if self._threads:
            self._threads.finish()
        self._lender.rest()  # An idle loader keeps no memory.
        raise StopIteration

    def _read_ahead(self, ahead: deque[Task]) -> Task | None:
        """Returns the next task, after giving the threads its samples and later tasks' samples."""
        feeder = self._feeder
        for task in [feeder.pull()] if ahead else feeder.first_tasks(_LEAST_AHEAD, workers=1):
            if task is not None:
                ahead.append(task)
                if task.answer is None:
                    self._runner.prefetch(*task.body)
        return ahead[0] if ahead else None

    def _make(self, task: Task) -> Answer:
        meter, runner, began_at = self._meter, self._runner, perf_counter()
        cpu_before = meter.begin_making(began_at)
        try:
            kind, batch, snapshot, bad = runner.run(*task.body)
            seconds = perf_counter() - began_at
            timing = meter.end_making(began_at, seconds, runner.collate_s, cpu_before)
            if self._pin_memory:
                batch = torch_private.pin(batch)
                meter.device_s += perf_counter() - began_at - seconds
        except Exception as error:
            _explain(error, runner, task.indices(), has_threads=self._threads is not None)
            return Answer(ERROR, task.id, value=error)
        except BaseException:
            if runner.managed:  # No more samples start unless the loop goes on.
                runner.managed.cancel()
            raise
        nbytes = _count_bytes(batch)
        snapshot = snapshot and copy.deepcopy(snapshot)
        return Answer(kind, task.id, None, seconds, nbytes, timing, 0, batch, snapshot, bad)


def _explain(error: Exception, runner: BatchRunner, indices: Any, has_threads: bool) -> None:
    """Adds a note with the cure, and with the dataset index if the traceback cannot show it."""
    shows_sample = not (has_threads or isinstance(error, StopIteration))
    with contextlib.suppress(Exception):
        note = runner.explain(error, indices, only_with_cure=shows_sample)
        if note and note not in (notes := getattr(error, "__notes__", [])):
            vars(error)["__notes__"] = [*notes, note]


def _as_it_is_now(work: tuple[int, Any, Any]) -> tuple[int, Any, Any]:
    batch_index, indices, param = work
    return batch_index, dataset_state.copy_of_indices(indices), param


class _Threads:
    """Ends the threads of `fetch_concurrency` with the epoch, the iterator or the loader."""

    def __init__(self, runner: BatchRunner) -> None:
        self._runner, self._pid = runner, os.getpid()
        self._is_finished = self._is_closed = False

    def require_running(self) -> None:
        if self._pid != os.getpid():
            raise RuntimeError(
                "This iterator's threads belong to the process that made it. Iterate the loader "
                "again."
            )
        if self._is_closed:
            raise RuntimeError("This DataLoader was closed. Iterate the loader again.")

    def finish(self) -> None:
        self._is_finished = True
        if self._runner.managed and self._pid == os.getpid():
            self._runner.managed.close(wait=False)

    def close(self) -> None:
        self._is_closed = self._is_closed or not self._is_finished
        self.finish()

    ask_to_stop = close  # `loader.close()` calls both, as on a Lifetime.

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then, this module's globals may be gone.
            self.finish()
