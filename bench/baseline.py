"""Runs measurements on another built checkout of shmloader, in turn with those of this one.

One process cannot hold two versions, so a server imports the other, and forks each run as we do.
"""

from __future__ import annotations

import multiprocessing
import pickle
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle


class Baseline:
    def __init__(self, checkout: Path) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(checkout), str(theirs.fileno())]
            root = Path(__file__).parents[1]
            self._server = subprocess.Popen(
                command, cwd=root, pass_fds=[theirs.fileno()], start_new_session=True
            )

    def call(self, function: Callable[[], Any]) -> Any:
        """There, the names of shmloader in `function` are the other checkout's."""
        self._connection.send_bytes(cloudpickle.dumps(function))
        return self._connection.recv()

    def close(self) -> None:
        self._connection.close()
        self._server.terminate()
        self._server.wait()


def _serve(checkout: Path, connection: Connection) -> None:
    sys.path.insert(0, str(checkout))
    import shmloader

    del sys.path[0]  # The benchmark itself is this checkout's.
    if not Path(shmloader.__file__).is_relative_to(checkout):
        raise SystemExit(f"{checkout} is not a checkout of shmloader.")
    while True:
        try:
            request = connection.recv_bytes()
        except EOFError:
            return
        connection.send(pickle.loads(request)())


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Connection(int(sys.argv[2])))
