"""Tries the user's code where it leaves no trace."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import stat
import warnings
from collections.abc import Callable
from typing import Any

import torch

from . import object_graph
from .extension import AVAILABLE

_LIMIT_S = 10.0


def in_a_child(function: Callable[[Any], int], dataset: Any) -> int | None:
    """`function(dataset)` in a forked child. None if it fails there, or takes too long.

    So no generator moves here, and the dataset opens no handle that later workers would share.
    """
    if not AVAILABLE or object_graph.shared_memory_in(dataset):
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
                _give_up_descriptors(keep=sender)
                torch.set_num_threads(1)  # OpenMP's threads are not in this process.
                warnings.simplefilter("ignore")
                output.write(b"%d" % function(dataset))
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


def _give_up_descriptors(keep: int) -> None:
    """The parent's offsets, logs and connections must stay as they are. Files can still be read."""
    import fcntl

    silent, dead = os.open(os.devnull, os.O_RDWR), os.open("/", os.O_PATH)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {keep, silent, dead}:
        try:
            mode, flags = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL)
        except OSError:  # The listing's own.
            continue
        if stat.S_ISREG(mode) and flags & os.O_ACCMODE == os.O_RDONLY:
            own = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, fd)
            os.close(own)
        elif not stat.S_ISDIR(mode):
            os.dup2(silent if fd <= 2 else dead, fd)
