"""The iterator for `num_workers > 0`: what torch and other libraries see of a dispatcher."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from shmloader._pool import ProcessPool
from shmloader._transport import BATCH, WorkerDiedError

from .dispatcher import Dispatcher, Settings
from .epoch_plan import EpochPlan, plan_epoch
from .in_process_iterator import InProcessIterator
from .iterator_base import LoaderIterator, raise_error
from .lifetime import CLOSED, INTERRUPTED, Lifetime
from .options import Options
from .resources import resources_of
from .stages import Pin

_MEASURE_EVERY_S = 1.0


class PoolIterator(LoaderIterator):
    """It draws seeds and pulls from the sampler exactly when stock's does."""

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        self._life = Lifetime(resources_of(loader).rings)
        resources_of(loader).lifetimes.add(self._life)
        self._life.exclusively(self._start_workers, loader, plan)

    def _start_workers(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        life, ring_bytes = self._life, int(Options.of(loader).initial_ring_bytes or 0)
        life.ending, life.asked = INTERRUPTED, None
        super().__init__(loader, plan.seed)
        job, depth = (
            self._job(self._after_sharding(loader.worker_init_fn)),
            loader.prefetch_factor or 2,
        )
        context = loader.multiprocessing_context or torch.multiprocessing
        settings = Settings(
            self._num_workers,
            depth,
            loader.in_order,
            self._timeout,
            int(self._base_seed),
            self._is_iterable,
            Pin(self._pin_memory_device) if self._pin_memory else None,
        )
        life.pool = ProcessPool(
            job, context, life.rings, ring_bytes, depth, loader.batch_size or 1024
        )
        try:
            life.pool.start(settings.base_seed)
            life.dispatcher = Dispatcher(life.pool, settings)
            if life.asked:
                raise CLOSED()
            self._begin_epoch(loader, plan, life.dispatcher, is_first=True)
        except BaseException:
            life.end(INTERRUPTED)
            raise

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._life.pid == os.getpid():
            self._life.exclusively(self._next_epoch, loader)
        elif multiprocessing.current_process().daemon:  # It may not have children.
            loader._iterator = InProcessIterator(loader, plan_epoch(loader))
        else:
            PoolIterator.__init__(self, loader, plan_epoch(loader))

    def _next_epoch(self, loader: DataLoader[Any]) -> None:
        life, plan = self._life, plan_epoch(loader)
        if life.dispatcher is None or life.dispatcher.is_torn or life.asked:
            life.end(INTERRUPTED)
            return self._start_workers(loader, plan)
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
        self._meter = owned.meter = owned.meter.following(plan.epoch, self._num_workers)
        self._meter.watch_caches(self._dataset)
        owned.rings.begin_epoch()
        failed = dispatcher.begin(plan, self._meter, None if is_first else self._shared_seed)
        self._life.ending = None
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
        if self._persistent_workers:
            return self._life.rings.rest(self._num_workers)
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
        self._life.ask_to_stop(StopIteration)
        self._life.close()

    def __del__(self) -> None:
        if (life := vars(self).get("_life")) and life.pool and not life.pool.stopped:
            life.end(StopIteration)
