"""Gives a forked worker its own offset in each file that it inherits for reading.

A fork shares offsets, so workers that seek and read in one file would get each other's bytes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import sys
from typing import Any, NamedTuple

_FIRST_AFTER_STANDARD_STREAMS = 3
# Of files that are not locked yet, a worker keeps this many of the inherited openings too.
_MOST_KEPT_FOR_LOCKS = 32


class OpenFile(NamedTuple):
    fd: int
    inode: int
    flags: int
    offset: int
    is_locked: bool


def find() -> list[OpenFile]:
    """The regular files that this process has open read-only. Empty without /proc."""
    found = []
    with contextlib.suppress(OSError):
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                flags, status = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd)
                is_read = flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(status.st_mode)
                # Nothing could lead an F_OFD_SETLK to the opening that holds the lock.
                if (
                    is_read
                    and fd >= _FIRST_AFTER_STANDARD_STREAMS
                    and b"OFDLCK" not in (locks := _locks_on(fd))
                ):
                    offset = os.lseek(fd, 0, os.SEEK_CUR)
                    found.append(OpenFile(fd, status.st_ino, flags, offset, b"FLOCK" in locks))
    return found


def _locks_on(fd: int) -> bytes:
    with open(f"/proc/self/fdinfo/{fd}", "rb", buffering=0) as description:
        return description.read(4096)


def reopen(files: list[OpenFile]) -> None:
    """In a new worker. The parent may have moved on in these files, but our buffers have not."""
    inherited: dict[int, int] = {}
    for fd, inode, flags, offset, is_locked in files:
        with contextlib.suppress(OSError):  # A file that cannot be opened again stays shared.
            if os.fstat(fd).st_ino != inode:
                continue
            own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
            try:
                os.lseek(own, offset, os.SEEK_SET)
                if is_locked or len(inherited) < _MOST_KEPT_FOR_LOCKS:
                    inherited[fd] = os.dup(fd)
                os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            finally:
                os.close(own)
    if inherited:
        _send_flock_to(inherited, everywhere=any(file.is_locked for file in files))


def _send_flock_to(inherited: dict[int, int], everywhere: bool) -> None:
    """A lock belongs to an opening. Through another, a worker would wait for its own family."""
    original = fcntl.flock

    def flock(file: Any, operation: int, /) -> None:
        fd = file if isinstance(file, int) else file.fileno()
        is_inherited = fd in inherited and os.path.sameopenfile(fd, inherited[fd])
        original(inherited[fd] if is_inherited else file, operation)

    # Looking for modules that import the name from `fcntl` takes milliseconds.
    for module in list(sys.modules.values()) if everywhere else [fcntl]:
        if type(module) is type(fcntl) and vars(module).get("flock") is original:
            vars(module)["flock"] = flock
