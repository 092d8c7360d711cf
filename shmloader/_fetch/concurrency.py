"""Runs calls of a dataset side by side: on threads, or on an event loop if they are async."""

from __future__ import annotations

import asyncio
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from types import FrameType
from typing import Any

from . import batch_info

_loops: dict[int, asyncio.AbstractEventLoop] = {}  # By pid, because a fork has no such thread.


def _loop() -> asyncio.AbstractEventLoop:
    """One for the process's life, because a dataset's client sessions belong to their loop."""
    if (pid := os.getpid()) not in _loops:
        loop = asyncio.new_event_loop()
        if _loops.setdefault(pid, loop) is loop:
            threading.Thread(target=loop.run_forever, name="shmloader-async", daemon=True).start()
        else:
            loop.close()
    return _loops[pid]


class Call:
    """One call of the dataset. One that was cancelled can be started again."""

    __slots__ = ("argument", "future", "info", "runs_in")

    def __init__(self, argument: Any, info: batch_info.Fields) -> None:
        self.argument, self.info = argument, info
        self.future: Future[Any]
        self.runs_in: Any = None  # The id of its thread, or its coroutine.

    def stack(self) -> str:
        place = self.runs_in
        if isinstance(place, int):
            frame = sys._current_frames().get(place)
            return "".join(traceback.format_stack(frame)) if frame else ""
        return "".join(traceback.StackSummary.extract(_awaiting(place)).format())


def _awaiting(coroutine: Any) -> Iterator[tuple[FrameType, int]]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame, frame.f_lineno
        coroutine = coroutine.cr_await


class Executor:
    """Makes up to `limit` calls of `function` at once, in the order in which they were started."""

    def __init__(self, function: Callable[[Any], Any], is_async: bool, limit: int) -> None:
        self._function = function
        self._is_async = is_async
        self._threads = ThreadPoolExecutor(limit, "shmloader-fetch")
        self._permits = asyncio.Semaphore(limit)
        self._tasks: set[Future[None]] = set()  # A loop keeps only weak references.

    def start(self, call: Call) -> None:
        if self._is_async:
            call.future = Future()
            task = asyncio.run_coroutine_threadsafe(self._in_task(call, call.future), _loop())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        else:
            call.future = self._threads.submit(self._in_thread, call)

    def _in_thread(self, call: Call) -> Any:
        call.runs_in = threading.get_ident()
        batch_info.in_context.set(call.info)
        result = self._function(call.argument)
        if not inspect.iscoroutine(result):
            return result
        call.runs_in = result  # A wrapper, such as ConcatDataset, around an async dataset.
        return asyncio.run_coroutine_threadsafe(result, _loop()).result()

    async def _in_task(self, call: Call, future: Future[Any]) -> None:
        async with self._permits:
            if future.set_running_or_notify_cancel():
                batch_info.in_context.set(call.info)
                try:
                    call.runs_in = self._function(call.argument)
                    future.set_result(await call.runs_in)
                except BaseException as error:  # SystemExit too, which would end the loop.
                    future.set_exception(error)

    def close(self) -> None:
        """Calls that have started go on, and then their threads end."""
        self._threads.shutdown(wait=False, cancel_futures=True)
