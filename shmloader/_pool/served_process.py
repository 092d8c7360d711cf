"""A fork server reports its children's deaths. If it dies itself, all of them seem dead."""

from __future__ import annotations

import contextlib

import psutil


class ServedProcess:
    """Finds a fork server's child without the server, and never another that has got its pid."""

    def __init__(self, pid: int) -> None:
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)

    @property
    def is_found(self) -> bool:
        return self._process is not None

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process:
                self._process.send_signal(number)

    def runs(self) -> bool:
        try:
            process = self._process
            return bool(
                process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            )
        except psutil.NoSuchProcess:
            return False
