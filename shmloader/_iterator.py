"""The iterator for `num_workers > 0`."""

from __future__ import annotations

import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from . import _compat, _passes, _signals
from ._dispatch import Dispatcher
from ._errors import WorkerDiedError, warn_of_stop_iteration
from ._home import home_of
from ._inbox import Inbox, PinningInbox
from ._inline import NestedIterator
from ._options import Options
from ._pool import Pool, Sizes
from ._process import SHORT_GRACE_S
from ._protocol import BATCH, END, Job
from ._schedule import NO_WORKER, Schedule

_T = TypeVar("_T")

_LEAST_TASK_BYTES = 64 * 1024
_BYTES_PER_INDEX = 16
_MEASURE_EVERY_S = 1.0

_CLOSED = functools.partial(
    RuntimeError, "This DataLoader was closed. Iterate the loader again to restart its workers."
)
_INTERRUPTED = functools.partial(
    RuntimeError,
    "This iterator was interrupted while it handled a batch, and cannot go on without losing it. "
    "Iterate the loader again.",
)
_INHERITED = functools.partial(
    RuntimeError,
    "This iterator belongs to the process that made it. Iterate the loader again in this one.",
)


class PoolIterator(_compat.BaseIterator):
    """It draws seeds and pulls from the sampler exactly when stock's does."""

    _pool: Pool | None = None
    _dispatcher: Dispatcher | None = None
    _closing: Callable[[], BaseException] | None = None  # The ending that has been asked for.

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._is_busy = False  # Guarded by the lock. A signal handler can find it true.
        self._exclusively(self._start, loader)

    def _exclusively(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """A `close()` that comes meanwhile on this thread, from a handler, is finished after."""
        with self._lock:
            was_busy = self._is_busy
            try:
                self._is_busy = True
                return action(*arguments)
            finally:
                self._is_busy = was_busy
                if self._closing is not None:
                    self._close()

    def _start(self, loader: DataLoader[Any]) -> None:
        options = Options.of(loader)
        # What `next` raises once the workers are gone.
        self._ending: Callable[[], BaseException] | None = _INTERRUPTED
        self._pool = self._dispatcher = None
        self._closing = None
        super().__init__(_passes.seed_source(loader))
        self._in_order = loader.in_order
        self._prefetch_factor = loader.prefetch_factor or 2
        job = Job(
            self._dataset,
            self._is_stream,
            self._auto_collation,
            self._collate_fn,
            self._drop_last,
            self._after_sharding(loader.worker_init_fn),
            self._num_workers,
            self._shared_seed,
        )
        task_bytes = (loader.batch_size or 1024) * _BYTES_PER_INDEX * self._prefetch_factor
        sizes = Sizes(
            int(options.initial_ring_bytes or 0),
            batches_in_flight=self._prefetch_factor + 2,
            task_bytes=min(max(task_bytes, _LEAST_TASK_BYTES), 64 * _LEAST_TASK_BYTES),
        )
        home = home_of(loader)
        self._rings = home.rings
        home.iterators.add(self)
        context = loader.multiprocessing_context or torch.multiprocessing
        open_inbox: Any = Inbox
        if self._pin_memory:
            open_inbox = functools.partial(PinningInbox, device_type=self._pin_memory_device)
        self._pool = Pool(job, context, home.rings, sizes)
        try:
            self._pool.start(int(self._base_seed))
            self._dispatcher = Dispatcher(
                self._pool, open_inbox, int(self._base_seed), self._timeout, self._is_stream
            )
            self._restart(loader, first_iter=True)
        except BaseException:
            self._end(_INTERRUPTED)
            raise

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        if self._pid == os.getpid():
            self._exclusively(self._restart, loader, first_iter)
        elif multiprocessing.current_process().daemon:
            loader._iterator = NestedIterator(loader)
        else:
            PoolIterator.__init__(self, loader)

    def _restart(self, loader: DataLoader[Any], first_iter: bool) -> None:
        dispatcher = self._dispatcher
        if dispatcher is None or not dispatcher.consistent or dispatcher.closing:
            if first_iter and self._closing:
                raise _CLOSED()
            self._end(_INTERRUPTED)
            return self._start(loader)
        try:
            dispatcher.drain()
        except BaseException:
            self._end(_INTERRUPTED)
            raise
        dispatcher.consistent = False
        self._begin_pass(loader, dispatcher, first_iter)
        dispatcher.consistent = True
        self._ending = None
        first = next(iter(dispatcher.schedule.undelivered.values()), None)
        if first is not None and first.worker == NO_WORKER:
            self._deliver()  # The sampler failed at once. Stock raises that from iter().

    def _begin_pass(self, loader: DataLoader[Any], dispatcher: Dispatcher, first: bool) -> None:
        super()._reset(_passes.seed_source(loader), first)
        self._pass = _passes.open_pass(loader, self._sampler_iter, int(self._base_seed), self._rank)
        capacity = self._prefetch_factor * self._num_workers
        schedule = Schedule(
            self._num_workers,
            capacity,
            self._in_order,
            balanced=self._pass.is_seeded and not self._is_stream,
            first_worker=self._pass.first_worker,
        )
        home = home_of(loader)
        meter = home.meter = home.meter.following(self._pass.epoch, self._num_workers)
        home.rings.begin_epoch()
        dispatcher.begin(self._pass, schedule, meter, None if first else self._shared_seed)
        for _ in range(capacity):
            dispatcher.pull()

    def _next_data(self) -> Any:
        if self._pid != os.getpid():
            raise _INHERITED()
        return self._exclusively(self._deliver)

    def _deliver(self) -> Any:
        dispatcher = self._dispatcher
        if dispatcher is not None and not dispatcher.consistent:
            self._end(_INTERRUPTED)
        if self._ending is not None:
            raise self._ending()
        assert dispatcher is not None
        try:
            kind, value = self._advance(dispatcher)
        except WorkerDiedError as error:
            self._end(functools.partial(WorkerDiedError, str(error)), promptly=True)
            raise
        except Exception:
            if self._pool and self._pool.exiting and threading.current_thread().daemon:
                raise SystemExit from None  # Ends the thread without a word.
            raise
        if kind == BATCH:
            return value
        if kind == END:
            self._finish(dispatcher)
            raise StopIteration
        if isinstance(value, StopIteration):
            warn_of_stop_iteration(str(value))
        try:
            raise value
        finally:
            del value  # Or a cycle through this frame would keep the workers alive.

    def _advance(self, dispatcher: Dispatcher) -> tuple[int, Any]:
        asked_at = perf_counter()
        dispatcher.watch(asked_at)
        dispatcher.consistent = False
        schedule, meter = dispatcher.schedule, dispatcher.meter
        while schedule.undelivered:
            if schedule.balanced:
                dispatcher.rebalance()
            task = schedule.pop_ready()
            if task is None:
                dispatcher.receive()
                continue
            kind, _, value, snapshot, seconds, nbytes, _ = dispatcher.finish(task)
            if kind == END:
                schedule.retire(task.worker)
                self._pass.stream_ended(task.worker, snapshot)
                dispatcher.pull()
                continue
            dispatcher.pull()
            if kind == BATCH:
                meter.count(asked_at, task.worker, nbytes)
                if seconds > meter.slow_s:
                    body = None if self._is_stream else task.body
                    meter.note_slow(seconds, task.batch_index, task.worker, body)
            # Last, because a state that is saved before this must still have the batch to come.
            self._pass.delivered(task.batch_index, task.worker, snapshot)
            dispatcher.consistent = True
            return kind, value
        dispatcher.consistent = True
        return END, None

    def _finish(self, dispatcher: Dispatcher) -> None:
        self._pass.finish()
        if not self._persistent_workers:
            # The last chance to read their memory, but too slow for each of many short epochs.
            if perf_counter() > dispatcher.meter.measured_at + _MEASURE_EVERY_S:
                dispatcher.measure()
            self._end(StopIteration)
        else:
            self._rings.rest(self._num_workers)

    def _end(self, ending: Callable[[], BaseException], promptly: bool = False) -> None:
        """With `promptly`, workers that are busy finish in their own time, and are reaped later."""
        pool = self._pool
        if pool is None or self._pid != os.getpid():
            return
        with self._lock, _signals.interrupt_deferred():
            self._ending = self._ending or ending
            pool.ask_to_stop()  # First, because a worker's exit is what wakes the pinning thread.
            dispatcher, self._dispatcher = self._dispatcher, None
            try:
                if dispatcher is not None:
                    dispatcher.close()
            finally:
                if not promptly or pool.has_exited_after(SHORT_GRACE_S):
                    pool.stop()

    def _ask_to_stop(self, ending: Callable[[], BaseException] = _CLOSED) -> None:
        """From any thread: makes a `next` that waits give up the lock."""
        dispatcher, pool = self._dispatcher, self._pool
        if self._pid == os.getpid():
            self._closing = ending
            if dispatcher is not None:
                dispatcher.closing = True
            if pool is not None:
                pool.ask_to_stop()

    def _close(self) -> None:
        """Comes after `_ask_to_stop`."""
        with self._lock:
            if self._closing is not None and not self._is_busy:
                self._end(self._closing)
                if self._closing is _CLOSED:
                    self._rings.close()

    # Other libraries use these three, as they would on stock's iterator.

    @property
    def _workers(self) -> list[BaseProcess]:
        workers = self._pool.workers if self._pool else []
        return [worker.process for worker in workers if worker.process]

    def _shutdown_workers(self) -> None:
        if self._pid == os.getpid():
            self._ask_to_stop(StopIteration)
            self._close()

    def __del__(self) -> None:
        if self._pool is not None and not self._pool.stopped:
            self._end(StopIteration)
