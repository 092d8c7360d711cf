"""Runs in a spawned worker before it imports the user's script, which can take seconds or fail.

It is run by path, and imports only the standard library: `sys.path` is not yet the caller's.
"""

from __future__ import annotations

import gc
import os
import select
import signal
import sys
import threading
import traceback
from typing import Any

_NEVER = 1 << 30


def postpone_full_collections() -> None:
    """Imports make much that stays and little garbage, and each full collection walks all of it."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, old + _NEVER)


def resume_full_collections() -> None:
    """A threshold that the script has set meanwhile stays."""
    young, middle, old = gc.get_threshold()
    if old >= _NEVER:
        gc.set_threshold(young, middle, old - _NEVER)


def prepare(report_fd: int) -> None:
    """`report_fd` is the worker's end of the pipe that the consumer reads after a death."""
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    os.set_inheritable(report_fd, False)
    os.write(report_fd, b"\n")  # Says that the signals are blocked.

    def report(*exception: Any) -> None:
        os.write(report_fd, "".join(traceback.format_exception(*exception)).encode()[-60_000:])

    def exit_with_consumer() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        closed = select.poll()
        closed.register(report_fd, 0)
        closed.poll()
        os._exit(1)

    sys.excepthook = report
    threading.Thread(target=exit_with_consumer, name="shmloader-lifeline", daemon=True).start()


if __name__ == "shmloader-bootstrap":
    prepare(globals()["report"].detach())
    if globals()["may_patch"]:
        postpone_full_collections()
