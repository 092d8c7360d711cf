"""The event loop on which async datasets run, and what keeps their finalizers from hanging.

A dataset's `__del__` may well hand a last coroutine to that loop and wait for it. It must not do
so on the loop's own thread, or once that thread is gone.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import gc
import os
import threading
from concurrent import futures
from typing import Any

from shmloader._base import MAY_PATCH

THREAD_NAME = "shmloader-async"


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._is_collecting = False
        self.thread.start()

    def _run(self) -> None:
        with contextlib.closing(self):
            self.run_forever()

    def note_collection(self, phase: str, _: Any) -> None:
        self._is_collecting = phase == "start" and threading.get_ident() == self.thread.ident

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Any = None) -> Any:  # type: ignore[override]
        """The garbage collector runs on any thread, and then a finalizer's wait would never end."""
        if self._is_collecting and threading.get_ident() == self.thread.ident:
            name = getattr(callback, "__qualname__", "")
            if name.startswith(asyncio.run_coroutine_threadsafe.__name__):
                raise RuntimeError(
                    "This finalizer runs on the event loop's own thread, and cannot wait for the "
                    "loop. Close the dataset before you drop it, or use loop.create_task."
                )
        return super().call_soon_threadsafe(callback, *args, context=context)


_loops: dict[int, _Loop] = {}  # By pid, because a fork has no such thread.


def current() -> _Loop:
    """Returns the process's one event loop, to which a dataset's client sessions belong."""
    if (pid := os.getpid()) not in _loops:
        if _loops.setdefault(pid, loop := _Loop()) is not loop:
            loop.call_soon_threadsafe(loop.stop)
        elif MAY_PATCH:
            gc.callbacks.append(loop.note_collection)
    return _loops[pid]


def hold_until_done(dataset: Any, tasks: set[futures.Future[None]]) -> None:
    """Keeps the loop from dropping the last reference to the dataset."""

    def hold(_: Any, loop: _Loop) -> None:
        futures.wait(tasks)
        with contextlib.suppress(RuntimeError):  # The loop is closed.
            asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), loop).result()

    if (loop := _loops.get(os.getpid())) and not loop.is_closed():
        thread = threading.Thread(
            target=hold, args=(dataset, loop), name="shmloader-hold", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # No thread can start.
            thread.start()


@atexit.register
def _close() -> None:
    """Closes the loop at exit. With its thread frozen, it would accept work and never run it."""
    if loop := _loops.get(os.getpid()):
        loop.call_soon_threadsafe(loop.stop)
        loop.thread.join(1)
