"""The iterator that loads in the caller's process, as for `num_workers=0`."""

from __future__ import annotations

import contextlib
import copy
import itertools
import multiprocessing
import operator
from time import perf_counter
from typing import Any

from torch.utils.data import DataLoader

from shmloader._base import AVAILABLE, machine, native, torch_private
from shmloader._fetch import BatchRunner, CallerHost, NestedHost
from shmloader._stats import CPU_READING_EVERY_S
from shmloader._transport import BATCH, END, ERROR, Answer, Clocks

from . import bad_samples
from .epoch_plan import EpochPlan, plan_epoch
from .iterator_base import LoaderIterator, raise_error, warn_of_stop_iteration
from .options import BadOption
from .read_ahead import ReadAhead
from .resources import resources_of
from .stages import ToDevice
from .stats import setup_of


class InProcessIterator(LoaderIterator):
    """With `num_workers > 0`, it runs inside another loader's worker, or "auto" has chosen it."""

    _host: CallerHost | None = None

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        if loader.timeout != 0 and not loader.num_workers:
            detail = "timeout needs num_workers > 0: without workers it must be 0"
            raise BadOption(f"{torch_private.stocks_refusal(loader)}. {detail}")
        super().__init__(loader, plan.seed)
        if resources_of(loader).tuner:  # The order must be as with workers.
            self._draw_again(loader, plan.seed)
        self._shard_in_place()
        self._plan, job = plan, self._job(loader.worker_init_fn)
        plan.open(loader, self._sampler_iter, int(self._base_seed), self._rank)
        if resources_of(loader).tuner:  # With workers, the sampler draws its seed by now.
            plan.tasks = itertools.chain([*itertools.islice(plan.tasks, 1)], plan.tasks)
        owned, setup = resources_of(loader), setup_of(loader, plan.options, workers=0)
        self._meter = owned.meter = owned.meter.following(plan.epoch, 1, setup)
        self._cpu_due_at = 0.0
        if loader.num_workers and multiprocessing.current_process().daemon:
            self._host = self._host or NestedHost(job, int(self._base_seed))
            self._pin_memory = False
        device = plan.options.device
        self._to_device = ToDevice(device, from_workers=False) if device else None
        if self._to_device and self._to_device.can_run_ahead:  # It pins for itself.
            self._pin_memory = False
        self._host = self._host or CallerHost()
        self._lender, self._runner = self._host.lender, BatchRunner(job, plan.start(0), self._host)
        self._meter.watch_caches(self._dataset)
        self._reader: ReadAhead | None = None
        if plan.options.fetch_concurrency:
            self._host.has_warned_of_threads = True  # The loader did, when it was built.
            # Inside another loader's worker, our worker info holds only while a batch is made.
            self._reader = ReadAhead(plan, self._runner, window=0 if loader.num_workers else 1)
            resources_of(loader).lifetimes.add(self._reader)
        for replay in plan.replays(0):
            with contextlib.suppress(Exception):  # The loop had this error before the resume.
                self._runner.run(*replay)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        InProcessIterator.__init__(self, loader, plan_epoch(loader))

    def _next_data(self) -> Any:
        asked_at, plan, reader = perf_counter(), self._plan, self._reader
        while True:
            if (pulled := reader.next_task() if reader else next(plan.tasks, None)) is None:
                self._finish()
                raise StopIteration
            batch_index, indices = pulled
            if self._is_iterable:
                batch_index = plan.next_in_lane(0)
            try:
                param = reader.param() if reader else plan.param(batch_index)
                before = machine.cpu_times() if asked_at >= self._cpu_due_at else None
                loading_at = perf_counter()
                kind, batch, snapshot, bad = self._runner.run(batch_index, indices, param)
                seconds = perf_counter() - loading_at
                if before:
                    self._note_cpu(before, seconds)
                if bad:
                    self._admit(Answer(kind, 0, bad=bad))
                if self._pin_memory or self._to_device:
                    batch = self._pin_and_move(batch)
            except BaseException as error:
                self._on_error(error, batch_index, indices)
                raise
            snapshot = snapshot and copy.deepcopy(snapshot)
            if kind == END:
                plan.lane_ended(0, snapshot)
                self._finish()
                raise StopIteration
            if kind == BATCH:
                self._record(asked_at, loading_at, seconds, batch_index, indices, batch)
            plan.delivered(batch_index, 0, snapshot, len(bad))
            if kind == BATCH:
                return batch

    def _pin_and_move(self, batch: Any) -> Any:
        started = perf_counter()
        if self._pin_memory:
            batch = torch_private.pin(batch)
        if self._to_device:
            batch = self._to_device.at_once(batch)
        self._meter.device_s += perf_counter() - started
        return batch

    def _admit(self, answer: Answer) -> None:
        bad_samples.admit(answer, self._plan, self._meter)
        if answer.kind == ERROR:
            raise_error(answer)

    def _on_error(self, error: BaseException, batch_index: int, indices: Any) -> None:
        if isinstance(error, StopIteration):
            warn_of_stop_iteration(self._runner.explain(error, indices))
            self._finish()
        elif isinstance(error, Exception):
            self._plan.failed(batch_index, 0)
            # Otherwise the error is as in stock, whose traceback shows the sample.
            with contextlib.suppress(Exception):
                note = self._runner.explain(error, indices, only_with_cure=not self._reader)
                if note and note not in (notes := getattr(error, "__notes__", [])):
                    vars(error)["__notes__"] = [*notes, note]
        elif self._reader:
            self._reader.interrupted()

    def _finish(self) -> None:
        self._plan.finish()
        self._meter.finish()
        self._meter.is_complete = True
        if self._reader:
            self._reader.stop()
        self._lender.rest()  # An idle loader keeps nothing.

    def _note_cpu(self, before: tuple[float, float], seconds: float) -> None:
        """Tells computing from waiting, for a sample of the batches."""
        meter, (cpu_s, queued_s) = self._meter, map(operator.sub, machine.cpu_times(), before)
        sample = seconds, min(cpu_s, seconds), max(seconds - cpu_s - queued_s, 0.0)
        meter.sampled = tuple(map(operator.add, meter.sampled, sample))
        self._cpu_due_at = perf_counter() + CPU_READING_EVERY_S - seconds

    def _record(
        self,
        asked_at: float,
        loading_at: float,
        seconds: float,
        batch_index: int,
        indices: Any,
        batch: Any,
    ) -> None:
        meter, collate_s = self._meter, self._runner.collate_s
        nbytes, fetch_s = native.count_bytes(batch) if AVAILABLE else 0, seconds - collate_s
        meter.count(asked_at, batch_index, 0, nbytes, seconds, (loading_at, fetch_s, collate_s))
        times = meter.times[0]  # Clocks() itself would cost a fortieth of a small batch.
        meter.times[0] = tuple.__new__(
            Clocks, (times[0] + fetch_s, times[1] + collate_s, *times[2:])
        )
        if seconds > meter.slow_s:
            meter.note_slow(seconds, batch_index, 0, None if self._is_iterable else lambda: indices)
