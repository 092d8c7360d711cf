"""Ends an iterator's workers exactly once, whichever thread or signal handler asks, and when."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from shmloader._pool import ProcessPool, interrupt_deferred
from shmloader._transport import RingStore

from .dispatcher import Dispatcher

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


class Lifetime:
    """Owns the pool and its dispatcher. In a forked child it does nothing."""

    def __init__(self, rings: RingStore) -> None:
        self.pid = os.getpid()
        self.rings = rings
        self.asked: Ending | None = None  # By `ask_to_stop`, which needs no lock.
        self._lock = threading.RLock()  # Guards the rest.
        self._is_busy = False
        self.ending: Ending | None = INTERRUPTED
        self.pool: ProcessPool | None = None
        self.dispatcher: Dispatcher | None = None

    def exclusively(self, action: Callable[..., _T], *arguments: Any) -> _T:
        """A `close` that comes meanwhile on this thread, from a handler, is finished afterwards."""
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
        """Comes after `ask_to_stop`."""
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
