"""Tries the user's code where it leaves no trace."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import warnings
from collections.abc import Callable

import torch

from .extension import AVAILABLE

_LIMIT_S = 10.0


def in_a_child(function: Callable[[], int]) -> int | None:
    """Its result in a forked child. None if it fails there, or takes too long.

    So no generator moves here, and a dataset opens no handle that later workers would share.
    """
    if not AVAILABLE:
        return None
    receiver, sender = os.pipe()
    with open(receiver, "rb", 0) as answers, open(sender, "wb", 0) as output:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
                pid = os.fork()
        except OSError:
            return None
        if pid == 0:
            try:
                torch.set_num_threads(1)  # OpenMP's threads are not in this process.
                warnings.simplefilter("ignore")
                output.write(b"%d" % function())
            finally:
                os._exit(0)
        try:
            output.close()
            (waiting := select.poll()).register(answers)
            answer = answers.read(32) if waiting.poll(_LIMIT_S * 1000) else b""
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
    return int(answer) if answer else None
