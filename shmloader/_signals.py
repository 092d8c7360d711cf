"""Keeps signals out of the moments in which workers start and stop."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from multiprocessing import forkserver, resource_tracker
from typing import Any

# Blocked from before a worker exists until it has its handlers.
EARLY = (signal.SIGINT, signal.SIGTERM)
# Asks a worker for its stack. Nothing dies of it, and schedulers use SIGUSR1 and SIGUSR2.
STACK = signal.SIGURG


@contextlib.contextmanager
def blocked_for_child(method: str) -> Iterator[None]:
    """A child inherits the mask, and so misses a Ctrl-C that comes before its handlers."""
    # These helpers would inherit the mask too, and starting the first one clears it.
    if method != "fork":
        resource_tracker.ensure_running()
    if method == "forkserver":
        forkserver.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, EARLY)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A Ctrl-C is raised after the block, where it loses no process or descriptor."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: pending.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pending:
            handler(*pending[0])
