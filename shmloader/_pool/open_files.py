"""Gives a forked worker its own offset in each file that it inherits for reading.

A fork shares offsets, so workers that seek and read in one file would get each other's bytes.
"""

from __future__ import annotations

import fcntl
import os
import sys
from typing import Any

from shmloader._base import MAY_PATCH, native


def find() -> bytes:
    """In the parent, just before the fork."""
    return native.find_open_files() if MAY_PATCH else b""


def reopen(files: bytes) -> None:
    inherited, any_is_locked = native.reopen_files(files)
    if inherited:
        _send_flock_to(inherited, everywhere=any_is_locked)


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
