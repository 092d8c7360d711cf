"""Runs calls of a dataset side by side: on threads, or on an event loop if they are async."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import inspect
import math
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any

from . import batch_info, event_loop
from .thread_safety import SampleWatch

# At exit, the samples that are being loaded have this long to finish,
_GRACE_S = 1.0
# and this long to get out of torch once they have been interrupted.
_MOST_UNWINDING_S = 5.0
# The longest wait for running samples at `close()` or a refusal. A stuck thread cannot be ended.
_MOST_WAITING_S = 5.0
_THREAD_NAME = "shmloader-fetch"
_UNWATCHED = contextlib.nullcontext()


class Call:
    """One call of the dataset. A cancelled call can be started again."""

    __slots__ = ("argument", "function", "future", "info", "runs_in", "watch")

    def __init__(
        self,
        function: Callable[[Any], Any],
        argument: Any,
        info: batch_info.Fields,
        watch: SampleWatch | None,
    ) -> None:
        self.function, self.argument, self.info, self.watch = function, argument, info, watch
        self.future: Future[Any]
        self.runs_in: Any = None  # The id of its thread, or its coroutine.

    def watched(self) -> contextlib.AbstractContextManager[None]:
        return self.watch.sample() if self.watch and self.watch.is_watching else _UNWATCHED

    async def finish(self, coroutine: Any) -> Any:
        """Awaits the coroutine that a wrapper, such as ConcatDataset, has passed on."""
        with self.watched():
            return await coroutine

    def stack(self) -> str:
        place = self.runs_in
        if getattr(place, "cr_running", False):  # It awaits nothing, and may block the loop.
            place = event_loop.current().thread.ident
        if isinstance(place, int):
            frame = sys._current_frames().get(place)
            return "".join(traceback.format_stack(frame)) if frame else ""
        return "".join(traceback.StackSummary.extract(_awaiting(place)).format())


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


class CannotCall(RuntimeError):
    """The loader's failure, which says nothing of the sample."""


class _Permits:
    def __init__(self, limit: int) -> None:
        self.for_threads, self.for_tasks = threading.Semaphore(limit), asyncio.Semaphore(limit)


# Permits are shared by process, dataset and limit, because an abandoned epoch's last calls run
# beside the next epoch's first.
_permits: weakref.WeakValueDictionary[tuple[int, ...], _Permits] = weakref.WeakValueDictionary()
_executors: weakref.WeakSet[Executor] = weakref.WeakSet()


class Executor:
    """Makes up to `limit` calls at once, in the order in which they were started.

    A ThreadPoolExecutor would refuse work once the main thread has returned, although another may
    still train, and would run its whole queue at exit.

    An idle thread must not keep the dataset or a batch's param alive. Either may lead back to the
    iterator, and only the iterator's end ends the thread.
    """

    def __init__(self, dataset: Any, is_async: bool, limit: int) -> None:
        self._is_async, self._limit = is_async, limit
        self._has_awaited = is_async
        self._pid, self.is_closed = os.getpid(), False
        self._permits = _permits.setdefault((self._pid, id(dataset), limit), _Permits(limit))
        self._queue: queue.SimpleQueue[tuple[Call, Future[Any]] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._tasks: set[Future[None]] = set()  # A loop keeps only weak references.
        self._running: set[Future[Any]] = set()
        self._waits_until = math.inf
        _executors.add(self)

    def start(self, call: Call) -> None:
        future = call.future = Future()
        try:
            if self._is_async:
                loop = event_loop.current()
                task = asyncio.run_coroutine_threadsafe(self._in_task(call, future), loop)
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            else:
                self._add_thread()
                self._queue.put((call, future))
        except RuntimeError as error:
            future.set_exception(CannotCall(f"fetch_concurrency could start no thread: {error}"))
        if self.is_closed:
            future.cancel()

    def _add_thread(self) -> None:
        if len(self._threads) < self._limit:
            thread = threading.Thread(target=self._serve, name=_THREAD_NAME, daemon=True)
            try:
                thread.start()
                self._threads.append(thread)
            except RuntimeError:
                if not self._threads:
                    raise

    def _serve(self) -> None:
        while item := self._queue.get():
            with self._permits.for_threads:
                self._in_thread(*item)
            batch_info.in_context.set(None)
            del item
        self._queue.put(None)

    def _may_run(self, call: Call, future: Future[Any]) -> bool:
        # First, so that whoever closes or finds a hazard either stops the call or sees it.
        self._running.add(future)
        future.add_done_callback(self._running.discard)
        if self.is_closed:
            future.cancel()
        if not future.set_running_or_notify_cancel():
            return False
        if call.watch and call.watch.hazard:  # Whoever takes this result raises.
            future.set_result(None)
        return not future.done()

    def _in_thread(self, call: Call, future: Future[Any]) -> None:
        if self._may_run(call, future):
            call.runs_in = threading.get_ident()
            batch_info.in_context.set(call.info)
            try:
                with call.watched():
                    result = call.function(call.argument)
                if inspect.iscoroutine(result):
                    call.runs_in, self._has_awaited, loop = result, True, event_loop.current()
                    result = asyncio.run_coroutine_threadsafe(call.finish(result), loop).result()
                future.set_result(result)
            except BaseException as error:
                future.set_exception(error)

    async def _in_task(self, call: Call, future: Future[Any]) -> None:
        async with self._permits.for_tasks:
            if self._may_run(call, future):
                batch_info.in_context.set(call.info)
                try:
                    try:
                        with call.watched():
                            call.runs_in = call.function(call.argument)
                            result = await call.runs_in
                        future.set_result(result)
                    except asyncio.CancelledError as error:  # It would pass for an interrupt.
                        raise RuntimeError("What the sample awaited was cancelled.") from error
                except BaseException as error:  # SystemExit too, which would end the loop.
                    future.set_exception(error)

    def close(self, dataset: Any = None) -> None:
        """Calls that have started go on, and then their threads end."""
        if self._has_awaited and dataset is not None and not self.is_closed:
            event_loop.hold_until_done(dataset, self._tasks.copy())
        self.is_closed = True
        self._queue.put(None)

    def wait_for_calls(self, since: float, seconds: float | None = None) -> None:
        """Waits for running calls, which would otherwise draw, seed and write behind the program.

        It takes no lock, because an interrupt may have left a future's lock held.
        """
        if threading.current_thread().name in (_THREAD_NAME, event_loop.THREAD_NAME):
            return  # A sample would wait for itself.
        self._waits_until = min(self._waits_until, since + (seconds or _MOST_WAITING_S))
        while self._running and time.monotonic() < self._waits_until:
            time.sleep(0.002)


def _own_executors() -> list[Executor]:
    """Returns this process's executors. A forked child has its parent's too, without threads."""
    return [each for each in list(_executors) if each._pid == os.getpid()]


def wait_for_closed_executors(async_too: bool) -> None:
    for executor in _own_executors():
        if executor.is_closed:
            for thread in executor._threads:
                thread.join()
            wait(executor._tasks.copy() if async_too else ())


@atexit.register
def _end_calls() -> None:
    """Python would end a daemon thread wherever it is, which inside torch aborts the process."""
    executors, now = _own_executors(), time.monotonic()
    for executor in executors:
        executor.close()
    for executor in executors:
        executor.wait_for_calls(now, _GRACE_S)
    threads = [thread for executor in executors for thread in executor._threads]
    for thread in threads:
        thread.join(max(now + _GRACE_S - time.monotonic(), 0))
    for thread in filter(threading.Thread.is_alive, threads):
        ident, exception = ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, exception)
    # A thread that computes is in an operator, and will soon raise. One that waits does no harm.
    deadline = time.monotonic() + _MOST_UNWINDING_S
    while any(map(threading.Thread.is_alive, threads)) and time.monotonic() < deadline:
        cpu_s = time.process_time()
        time.sleep(0.1)
        if time.process_time() - cpu_s < 0.005:
            break
