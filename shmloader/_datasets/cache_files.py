"""Opens a cache's file in the user's directory, and removes temporary ones that nobody uses.

Each user of a temporary cache holds a shared lock on an empty file beside it. The kernel lets go of
a lock when its holder dies, so whoever can take the exclusive one knows that the cache has no user.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import stat
import sys
from multiprocessing import util

if sys.platform != "win32":
    import fcntl

_TEMPORARY = re.compile(r"(shmloader-\w+\.temporary)(\.users)?")
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
# Those of one machine, whose locks end with their holders.
_LOCAL = {"tmpfs", "ramfs", "rootfs", "overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs"}
_LOCAL |= {"f2fs", "bcachefs", "jfs", "squashfs", "erofs", "apfs", "hfs"}


def prepare(directory: str) -> bool:
    """Makes it if need be, and refuses one that is unsafe. Returns whether it is in memory."""
    os.makedirs(directory, 0o700, exist_ok=True)
    status = os.stat(directory)
    # With the sticky bit, as on /tmp, others cannot replace our files.
    _require_private(directory, status, others_may_write=bool(status.st_mode & stat.S_ISVTX))
    kind = _file_system_of(directory)
    if kind is not None and kind not in _LOCAL:
        raise ValueError(
            f"CachedDataset's directory {directory!r} is on a file system of type {kind}, which "
            "other machines may share. Choose one on a local disk, or under /dev/shm."
        )
    return kind in ("tmpfs", "ramfs", "rootfs")


def _require_private(path: str, status: os.stat_result, others_may_write: bool = False) -> None:
    is_open = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not others_may_write
    if is_open or status.st_uid not in (os.geteuid(), 0):
        raise PermissionError(
            f"Another user can write {path!r}. A cache's samples are unpickled, so that user could "
            "run code as you. Give CachedDataset a directory that does not exist yet, which it "
            "makes private, or one of your own after `chmod -R go-w`."
        )


def _file_system_of(directory: str) -> str | None:
    """None if the system does not tell."""
    import psutil  # It takes as long to import as the rest of the package.

    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return None
    above = [m for m in mounts if (directory + "/").startswith(m.mountpoint.rstrip("/") + "/")]
    # Of two mounts at one place, the later hides the earlier.
    return max(reversed(above), key=lambda mount: len(mount.mountpoint)).fstype if above else None


def _open(path: str, flags: int) -> int:
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    try:
        _require_private(path, status := os.fstat(fd))
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path!r} has the name of a cache, but is no ordinary file.")
    except OSError:
        os.close(fd)
        raise
    return fd


def open_samples(path: str) -> tuple[int, bool]:
    """The descriptor, and whether it can write."""
    try:
        return _open(path, os.O_RDWR | os.O_CREAT), True
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        if not os.path.exists(path):
            raise _cannot_write(path, error) from None
    return _open(path, os.O_RDONLY), False


def _cannot_write(path: str, error: OSError) -> OSError:
    return OSError(
        error.errno,
        f"CachedDataset cannot write in {os.path.dirname(path)!r} ({error.strerror}), which holds "
        "no cache of this dataset and version",
    )


def _is_at(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def join(path: str) -> int:
    """Becomes a user of a temporary cache, until the descriptor is given to `leave`."""
    while True:
        try:
            fd = _open(path + ".users", os.O_RDWR | os.O_CREAT)
        except OSError as error:
            raise _cannot_write(path, error) if error.errno in _READ_ONLY else error from None
        fcntl.flock(fd, fcntl.LOCK_SH)
        if _is_at(fd, path + ".users"):
            return fd
        os.close(fd)  # Its last user has removed it meanwhile.


def leave(fd: int, path: str) -> None:
    fcntl.flock(fd, fcntl.LOCK_UN)  # For forked workers too, which share the lock.
    os.close(fd)
    _remove_if_unused(path)


def _remove_if_unused(path: str) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        fd = _open(path + ".users", os.O_RDWR | os.O_CREAT)
        stack.callback(os.close, fd)
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.callback(fcntl.flock, fd, fcntl.LOCK_UN)  # Another thread may have forked.
        if _is_at(fd, path + ".users"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            os.unlink(path + ".users")


def remove_abandoned(directory: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        for found in filter(None, map(_TEMPORARY.fullmatch, os.listdir(directory))):
            _remove_if_unused(os.path.join(directory, found[1]))


@functools.cache
def remove_abandoned_at_exit(directory: str, pid: int) -> None:
    """Once in each process. A spawned child that imports the script joins, and never leaves.

    multiprocessing runs a finalizer with a negative priority after its children have ended.
    """
    util.Finalize(None, remove_abandoned, (directory,), exitpriority=-1)
