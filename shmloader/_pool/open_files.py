"""Gives a forked worker its own offset in each file that it inherits for reading.

A fork shares offsets, so workers that seek and read in one file would get each other's bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from pathlib import Path
from typing import Any

_DESCRIPTORS = "/proc/self/fd"
_FIRST_AFTER_STANDARD_STREAMS = 3


def read_offsets() -> dict[int, int]:
    """By descriptor, for regular files that are open read-only. Empty without /proc."""
    try:
        names = os.listdir(_DESCRIPTORS)
    except OSError:
        return {}
    offsets = {}
    for fd in map(int, names):
        with contextlib.suppress(OSError):
            if fd >= _FIRST_AFTER_STANDARD_STREAMS and _is_read_only_file(fd):
                offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return offsets


def _is_read_only_file(fd: int) -> bool:
    is_read_only = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
    return is_read_only and stat.S_ISREG(os.fstat(fd).st_mode)


def reopen(offsets_at_fork: dict[int, int]) -> None:
    """In a new worker. The parent may have moved on since the fork, but our buffers have not."""
    locked: dict[int, int] = {}
    for fd, offset in (read_offsets() | offsets_at_fork).items():
        with contextlib.suppress(OSError):  # A file that cannot be opened again stays shared.
            _reopen(fd, offset, locked)
    if locked:
        _send_flock_to(locked)


def _reopen(fd: int, offset: int, locked: dict[int, int]) -> None:
    locks = Path(f"{_DESCRIPTORS}info/{fd}").read_text()
    if not _is_read_only_file(fd) or "OFDLCK" in locks:
        return
    own = os.open(f"{_DESCRIPTORS}/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & ~os.O_NOFOLLOW)
    try:
        os.lseek(own, offset, os.SEEK_SET)
        if "FLOCK" in locks:
            locked[fd] = os.dup(fd)
        os.dup2(own, fd, inheritable=os.get_inheritable(fd))
    finally:
        os.close(own)


def _send_flock_to(inherited: dict[int, int]) -> None:
    """A lock belongs to the opening that took it. Through another, a worker would wait for it."""
    original = fcntl.flock

    def flock(file: Any, operation: int, /) -> None:
        fd = file if isinstance(file, int) else file.fileno()
        is_inherited = fd in inherited and os.path.sameopenfile(fd, inherited[fd])
        original(inherited[fd] if is_inherited else file, operation)

    fcntl.flock = flock
