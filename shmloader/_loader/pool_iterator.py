"""The iterator for `num_workers > 0`, and the lifetime of its workers."""

from __future__ import annotations

import dataclasses
import functools
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from shmloader._base import torch_private
from shmloader._pool import ProcessPool, interrupt_deferred
from shmloader._transport import BATCH, RingStore, WorkerDiedError

from .delivery import raise_error
from .devices import ToDevice
from .dispatcher import Dispatcher
from .epoch_plan import EpochPlan, plan_epoch
from .iterator import InProcessIterator, LoaderIterator
from .next_epoch import NextEpoch, shuffling_for
from .options import NEEDS_PERSISTENCE, Options, lacks_persistence
from .pool_interface import Settings
from .resources import resources_of
from .stages import Pin

_MEASURE_EVERY_S = 1.0
_T = TypeVar("_T")
Ending = Callable[[], BaseException]  # What `next()` raises once the workers are gone.

CLOSED = functools.partial(
    RuntimeError, "This DataLoader was closed. Iterate the loader again to restart its workers."
)
INTERRUPTED = functools.partial(
    RuntimeError,
    "This iterator was interrupted while it handled a batch, and cannot go on without losing it. "
    "Iterate the loader again.",
)


class PoolIterator(LoaderIterator):
    """Starts the workers, and gives the loop its dispatcher's batches.

    It draws seeds and pulls from the sampler exactly when torch's iterator does.
    """

    def __init__(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        self._asked_at = perf_counter()
        self._forecast: NextEpoch | None = None
        self._life = Lifetime(resources_of(loader).rings)
        resources_of(loader).lifetimes.add(self._life)
        with shuffling_for(loader, plan):
            super().__init__(loader, plan.seed)
            self._life.exclusively(self._start_workers, loader, plan)

    def _start_workers(self, loader: DataLoader[Any], plan: EpochPlan) -> None:
        """Call it after torch's base class has read the options and drawn the seed."""
        life, options, tuner = self._life, Options.of(loader), resources_of(loader).tuner
        life.ending, life.asked = INTERRUPTED, None
        self._started_with = _fixed_for_a_pool(loader)
        tuner = tuner if tuner and tuner.is_elastic else None
        count = self._num_workers = int(self._num_workers)
        job = self._job(self._after_sharding(loader.worker_init_fn))
        job = dataclasses.replace(job, num_workers=tuner.ceiling if tuner else count)
        context = loader.multiprocessing_context or torch.multiprocessing
        depth = loader.prefetch_factor or 2
        ring_bytes, batch_size = int(options.initial_ring_bytes or 0), loader.batch_size or 1024
        life.pool = ProcessPool(job, context, life.rings, ring_bytes, depth, batch_size)
        try:
            life.pool.add(count, int(self._base_seed))
            if options.prefetch_next_epoch:
                self._forecast = self._forecast or NextEpoch(loader)
                self._forecast.workers_started(loader, life.pool.shares_tensors)
            else:
                self._forecast = None
            # Only now, as in stock: a worker that is forked once CUDA has started cannot use it.
            device, steps = options.device, resources_of(loader).device_steps
            to_device = ToDevice(device, loader, steps, from_workers=True) if device else None
            settings = Settings(
                most_workers=job.num_workers,
                prefetch_factor=depth,
                in_order=loader.in_order,
                timeout_s=self._timeout,
                base_seed=int(self._base_seed),
                is_iterable=self._is_iterable,
                pin=(to_device and to_device.pinning()) or self._stocks_pinning(),
                to_device=to_device,
                is_forked=context.get_start_method() == "fork",
                hangs=resources_of(loader).hangs,
            )
            life.dispatcher = Dispatcher(life.pool, settings, tuner, self._forecast)
            if life.asked:
                raise CLOSED()
            self._begin_epoch(loader, plan, life.dispatcher, is_first=True)
        except BaseException:
            life.end(INTERRUPTED)
            raise

    def _stocks_pinning(self) -> Pin | None:
        if not self._pin_memory:
            return None
        return Pin(torch_private.pin, torch.accelerator.current_device_index())

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._life.pid == os.getpid():
            self._life.exclusively(self._next_epoch, loader)
        elif multiprocessing.current_process().daemon:  # It may not have children.
            loader._iterator = InProcessIterator(loader, plan_epoch(loader))
        else:
            PoolIterator.__init__(self, loader, plan_epoch(loader))

    def _next_epoch(self, loader: DataLoader[Any]) -> None:
        life, forecast, self._asked_at = self._life, self._forecast, perf_counter()
        resources_of(loader).tune(loader)
        dispatcher = life.dispatcher
        if dispatcher and (dispatcher.ledger.is_torn or life.asked):
            dispatcher = None
        if self._started_with != _fixed_for_a_pool(loader):
            dispatcher = None
        if forecast:
            forecast.epoch_begins(loader)
        with shuffling_for(loader, plan := plan_epoch(loader)):
            if dispatcher:
                self._begin_epoch(loader, plan, dispatcher, is_first=False)
            else:
                LoaderIterator.__init__(self, loader, plan.seed)
                life.end(INTERRUPTED)
                self._start_workers(loader, plan)

    def _begin_epoch(
        self, loader: DataLoader[Any], plan: EpochPlan, dispatcher: Dispatcher, is_first: bool
    ) -> None:
        try:
            dispatcher.drain()
        except BaseException:
            self._life.end(INTERRUPTED)
            raise
        self._draw_again(loader, plan.seed)
        self._open_epoch(loader, plan, len(self._workers))
        meter = self._meter
        meter.began_at = self._asked_at
        self._life.rings.begin_epoch()
        failed = dispatcher.begin(plan, meter, None if is_first else self._shared_seed)
        if self._forecast:
            self._forecast.rank, obstacle = self._rank, self._forecast.take_obstacle()
            meter.no_head_start = None if meter.batches_begun_early else obstacle
        elif lacks_persistence(loader):
            meter.no_head_start = NEEDS_PERSISTENCE
        self._life.ending, meter.start_s = None, perf_counter() - self._asked_at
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
        if life.dispatcher is not None and life.dispatcher.ledger.is_torn:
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
        self._close_epoch()
        if self._persistent_workers:
            return self._life.rings.rest(len(self._workers))
        # The last chance to read the workers' memory, but too slow for each of many short epochs.
        if perf_counter() > self._meter.measured_at + _MEASURE_EVERY_S:
            with interrupt_deferred():  # Or the threads that measure could outlive the loader.
                dispatcher.supervisor.measure()
        self._life.end(StopIteration)

    def _ask_a_worker(self, function: Callable[[Any], Any]) -> Any:
        """For `check`: calls `function` on a worker's dataset. Returns None if no worker runs."""

        def ask() -> Any:
            dispatcher = self._life.dispatcher
            return (
                dispatcher.ask(function) if dispatcher and not dispatcher.ledger.is_torn else None
            )

        return self._life.exclusively(ask) if self._life.pid == os.getpid() else None

    # Other libraries use the next three members, as they would on torch's iterator.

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

    # At interpreter exit the workers have been ended, and this module's globals may be gone.
    _is_finalizing = staticmethod(sys.is_finalizing)


def _fixed_for_a_pool(loader: DataLoader[Any]) -> tuple[Any, ...]:
    """Returns the options that cannot change without new workers."""
    options = Options.of(loader)
    return options.prefetch_next_epoch, options.device, resources_of(loader).tuner


class Lifetime:
    """Owns the pool and its dispatcher, and ends the workers exactly once.

    Any thread or signal handler may ask it to, at any time. In a forked child it does nothing.
    """

    def __init__(self, rings: RingStore) -> None:
        self.pid = os.getpid()
        self.rings = rings
        self.asked: Ending | None = None  # Set by `ask_to_stop`, which needs no lock.
        self._lock = threading.RLock()  # Guards the attributes below.
        self._is_busy = False
        self.ending: Ending | None = INTERRUPTED
        self.pool: ProcessPool | None = None
        self.dispatcher: Dispatcher | None = None

    def exclusively(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """Runs `action` under the lock. A signal handler's `close` waits until it has returned."""
        with self._lock:
            was_busy = self._is_busy
            try:
                self._is_busy = True
                return action(*arguments)
            finally:
                self._is_busy = was_busy
                if self.asked is not None:
                    self.close()

    def ask_to_stop(self, ending: Ending = CLOSED) -> None:
        """Makes a `next()` that waits give up the lock."""
        if self.pid == os.getpid():
            self.asked = ending
            if (pool := self.pool) is not None:
                pool.ask_to_stop()

    def close(self) -> None:
        """Ends the workers. Call `ask_to_stop` first."""
        if self.asked is None or self.pid != os.getpid():
            return
        # A handler may have interrupted code that the lock's holder waits for. So we wait long
        # only while the workers finish. A holder that we do not wait for closes as it leaves.
        with interrupt_deferred():
            is_ours = self._lock.acquire(timeout=0.5)
            if not is_ours and not (
                self.pool and self.pool.stopped and self._lock.acquire(timeout=10)
            ):
                return
            try:
                if not self._is_busy:
                    self.end(self.asked)
                    if self.asked is CLOSED:
                        self.rings.close()
            finally:
                self._lock.release()

    def end(self, ending: Ending, promptly: bool = False) -> None:
        """With `promptly`, workers that are busy finish in their own time, and are reaped later."""
        if (pool := self.pool) is None or self.pid != os.getpid():
            return
        with self._lock, interrupt_deferred():
            self.ending = self.ending or ending
            pool.ask_to_stop()
            dispatcher, self.dispatcher = self.dispatcher, None
            try:
                if dispatcher is not None:
                    dispatcher.close()
            finally:
                if not promptly or pool.exits_soon():
                    pool.stop()
