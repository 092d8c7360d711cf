"""Keeps signals out of the moments in which workers start and stop."""

from __future__ import annotations

import contextlib
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shmloader._base import MAY_PATCH, native

# Blocked from before a worker exists until it has its handlers.
EARLY = (signal.SIGINT, signal.SIGTERM)
# Shows a worker's stack while C code has the GIL. Nothing dies of it, and schedulers use SIGUSR1
# and SIGUSR2.
STACK = signal.SIGURG


@contextlib.contextmanager
def blocked_for_child(method: str) -> Iterator[None]:
    """A child inherits the mask, and so misses a Ctrl-C that comes before its handlers."""
    # These helpers would inherit the mask too, and starting the first one clears it.
    if method != "fork":
        from multiprocessing import forkserver, resource_tracker

        resource_tracker.ensure_running()
        if method == "forkserver":
            forkserver.ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, EARLY)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


_deferred: list[Any] = []  # The arguments of the Ctrl-C that waits for `interrupt_deferred` to end.


def _defer(*arguments: Any) -> None:
    _deferred.append(arguments)


def interrupt_is_waiting() -> bool:
    return bool(_deferred) and threading.current_thread() is threading.main_thread()


@contextlib.contextmanager
def interrupt_deferred() -> Iterator[None]:
    """A Ctrl-C is raised after the block, where it loses no process or descriptor."""
    handler = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not callable(handler) or handler is _defer or not is_main or not MAY_PATCH:
        yield
        return
    # A native handler, such as faulthandler's, stays in front of Python's.
    native.set_python_handler(signal.signal, signal.SIGINT, _defer)
    try:
        yield
    finally:
        native.set_python_handler(signal.signal, signal.SIGINT, handler)
        if _deferred:
            arguments = _deferred[0]
            _deferred.clear()
            handler(*arguments)


def _raise_interrupt(*_: Any) -> None:
    """As Python's default handler, which asyncio would take as leave to install its own."""
    raise KeyboardInterrupt


def protect_worker(install_handler: Callable[[int], None]) -> None:
    """Installs the worker's native handlers, now and whenever the dataset puts back a default.

    Python does not know of them, so code that saves and restores a handler would remove them.
    """
    module: Any = importlib.import_module("_signal")
    set_handler = module.signal
    defaults = (signal.SIG_DFL, signal.default_int_handler, _raise_interrupt)

    def set_or_protect(number: int, handler: Any, /) -> Any:
        if number not in EARLY or handler not in defaults or os.getpid() != pid:
            return set_handler(number, handler)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, EARLY)
        try:
            before = set_handler(number, _raise_interrupt if number == signal.SIGINT else handler)
            install_handler(number)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return before

    pid = os.getpid()
    if MAY_PATCH:
        module.signal = set_or_protect
    _deferred.clear()
    set_or_protect(signal.SIGTERM, module.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # As it is in a background job.
        set_or_protect(signal.SIGINT, module.SIG_DFL)
