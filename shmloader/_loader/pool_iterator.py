"""The iterator for `num_workers > 0`: what torch and other libraries see of a dispatcher."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import multiprocessing
import os
import sys
import threading
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from shmloader._base import Fingerprint, torch_private
from shmloader._pool import ProcessPool
from shmloader._transport import BATCH, WorkerDiedError

from .dispatcher import Dispatcher
from .epoch_plan import EpochPlan, plan_epoch
from .in_process_iterator import InProcessIterator
from .iterator_base import LoaderIterator, raise_error
from .lifetime import CLOSED, INTERRUPTED, Lifetime
from .next_epoch import NextEpoch
from .options import Options, asked_to_persist
from .pool_interface import Settings
from .resources import resources_of
from .stages import Pin, ToDevice
from .stats import setup_of

_MEASURE_EVERY_S = 1.0


class PoolIterator(LoaderIterator):
    """It draws seeds and pulls from the sampler exactly when stock's does."""

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        self._asked_at = perf_counter()
        self._guesser: NextEpoch | None = None
        self._life = Lifetime(resources_of(loader).rings)
        resources_of(loader).lifetimes.add(self._life)
        self._life.exclusively(self._start_workers, loader, plan)

    def _start_workers(
        self, loader: DataLoader[Any], plan: EpochPlan, has_drawn: bool = False
    ) -> None:
        life, options, tuner = self._life, Options.of(loader), resources_of(loader).tuner
        life.ending, life.asked = INTERRUPTED, None
        if not has_drawn:
            super().__init__(loader, plan.seed)
        self._started_with = _fixed_for_a_pool(loader)
        if asked_to_persist(loader):
            with contextlib.suppress(Exception):  # Only `check` reads it.
                self.dataset_at_start = Fingerprint({"dataset": loader.dataset})
        tuner = tuner if tuner and tuner.is_elastic else None
        count = self._num_workers = int(self._num_workers)
        job = self._job(self._after_sharding(loader.worker_init_fn))
        job = dataclasses.replace(job, num_workers=tuner.ceiling if tuner else count)
        context = loader.multiprocessing_context or torch.multiprocessing
        to_device = ToDevice(options.device, from_workers=True) if options.device else None
        settings = Settings(
            job.num_workers,
            depth := loader.prefetch_factor or 2,
            loader.in_order,
            self._timeout,
            int(self._base_seed),
            self._is_iterable,
            (to_device and to_device.pinning()) or self._stocks_pinning(),
            to_device,
            context.get_start_method() == "fork",
            resources_of(loader).hangs,
        )
        ring_bytes, batch_size = int(options.initial_ring_bytes or 0), loader.batch_size or 1024
        life.pool = ProcessPool(job, context, life.rings, ring_bytes, depth, batch_size)
        try:
            life.pool.add(count, settings.base_seed)
            if not options.prefetch_next_epoch:
                self._guesser = None
            else:
                self._guesser = self._guesser or NextEpoch(loader)
                self._guesser.workers_started(loader)
            life.dispatcher = Dispatcher(life.pool, settings, tuner, self._guesser)
            if life.asked:
                raise CLOSED()
            self._begin_epoch(loader, plan, life.dispatcher, is_first=True)
        except BaseException:
            life.end(INTERRUPTED)
            raise

    def _stocks_pinning(self) -> Pin | None:
        if not self._pin_memory:
            return None
        pin = torch_private.pin
        return Pin(pin, torch.accelerator.current_device_index())

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._life.pid == os.getpid():
            self._life.exclusively(self._next_epoch, loader)
        elif multiprocessing.current_process().daemon:  # It may not have children.
            loader._iterator = InProcessIterator(loader, plan_epoch(loader))
        else:
            PoolIterator.__init__(self, loader, plan_epoch(loader))

    def _next_epoch(self, loader: DataLoader[Any]) -> None:
        life, guesser, self._asked_at = self._life, self._guesser, perf_counter()
        resources_of(loader).tune(loader)
        is_stale = self._started_with != _fixed_for_a_pool(loader)
        if guesser:
            guesser.epoch_begins(loader)
        plan, has_drawn = plan_epoch(loader), False
        if guesser and not asked_to_persist(loader):  # All must be as with new workers.
            LoaderIterator.__init__(self, loader, plan.seed)
            has_drawn = True
            is_stale |= guesser.needs_new_workers(loader)
        if life.dispatcher is None or life.dispatcher.is_torn or life.asked or is_stale:
            life.end(INTERRUPTED)
            return self._start_workers(loader, plan, has_drawn)
        self._begin_epoch(loader, plan, life.dispatcher, is_first=False)

    def _begin_epoch(
        self, loader: DataLoader[Any], plan: EpochPlan, dispatcher: Dispatcher, is_first: bool
    ) -> None:
        try:
            dispatcher.drain()
        except BaseException:
            self._life.end(INTERRUPTED)
            raise
        self._draw_again(loader, plan.seed)
        plan.open(loader, self._sampler_iter, int(self._base_seed), self._rank)
        owned, self._plan = resources_of(loader), plan
        setup = setup_of(loader, plan.options, int(loader.num_workers))
        self._meter = owned.meter = owned.meter.following(plan.epoch, len(self._workers), setup)
        self._meter.began_at = self._asked_at
        if self._guesser:
            self._guesser.base_seed, self._guesser.rank = int(self._base_seed), self._rank
        self._meter.watch_caches(self._dataset)
        owned.rings.begin_epoch()
        failed = dispatcher.begin(plan, self._meter, None if is_first else self._shared_seed)
        if self._guesser:
            self._guesser.epoch_has_begun(loader)
        self._life.ending, self._meter.start_s = None, perf_counter() - self._asked_at
        if failed is not None:
            raise_error(failed)  # Stock raises a sampler's first error from iter().

    def _next_data(self) -> Any:
        if self._life.pid != os.getpid():
            raise RuntimeError(
                "This iterator belongs to the process that made it. Iterate the loader again in "
                "this one."
            )
        return self._life.exclusively(self._deliver)

    def _deliver(self) -> Any:
        life = self._life
        if life.dispatcher is not None and life.dispatcher.is_torn:
            life.end(INTERRUPTED)
        if life.ending is not None:
            raise life.ending()
        assert life.dispatcher is not None
        try:
            answer = life.dispatcher.next_answer()
        except WorkerDiedError as error:
            life.end(functools.partial(WorkerDiedError, str(error)), promptly=True)
            raise
        except Exception:
            if life.pool and life.pool.exiting and threading.current_thread().daemon:
                raise SystemExit from None  # Ends the thread without a word.
            raise
        if answer is None:
            self._finish(life.dispatcher)
            raise StopIteration
        return answer.value if answer.kind == BATCH else raise_error(answer)

    def _finish(self, dispatcher: Dispatcher) -> None:
        self._plan.finish()
        self._meter.finish()
        self._meter.is_complete = True
        if self._persistent_workers:
            return self._life.rings.rest(len(self._workers))
        # The last chance to read their memory, but too slow for each of many short epochs.
        if perf_counter() > self._meter.measured_at + _MEASURE_EVERY_S:
            dispatcher.measure()
        self._life.end(StopIteration)

    # Other libraries use these three, as they would on stock's iterator.

    @property
    def _workers(self) -> list[BaseProcess]:
        workers = self._life.pool.workers if self._life.pool else []
        return [worker.process for worker in workers if worker.process]

    def _shutdown_workers(self) -> None:
        if not self._is_finalizing():
            self._life.ask_to_stop(StopIteration)
            self._life.close()

    def __del__(self) -> None:
        life = vars(self).get("_life")
        if life and life.pool and not life.pool.stopped and not self._is_finalizing():
            life.end(StopIteration)

    # By then the workers have been ended, and this module's globals may be gone.
    _is_finalizing = staticmethod(sys.is_finalizing)


def _fixed_for_a_pool(loader: DataLoader[Any]) -> tuple[Any, ...]:
    """The options whose change needs new workers."""
    options, tuner = Options.of(loader), resources_of(loader).tuner
    fixed: tuple[Any, ...] = options.prefetch_next_epoch, options.device, tuner
    if options.prefetch_next_epoch and not asked_to_persist(loader):
        names = "in_order", "prefetch_factor", "timeout", "pin_memory", "multiprocessing_context"
        fixed += (*(getattr(loader, name) for name in names), tuner or loader.num_workers)
    return fixed
