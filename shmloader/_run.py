"""`python -m shmloader run`: an unchanged program, with `install()` in effect."""

from __future__ import annotations

import os
import subprocess
import sys
from multiprocessing import util
from pathlib import Path
from typing import NoReturn

from . import _home, _stats
from ._install import install


def run(arguments: list[str], stats: bool) -> NoReturn:
    """Becomes `python ARGUMENTS`, with the interpreter's options that this process was given."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "shmloader":  # Its -m may end a group, as in -um.
        options[-1] = options[-1].removesuffix("m")
    command = [sys.executable, *(option for option in options if option != "-"), *arguments]
    path = [str(Path(__file__).with_name("_startup")), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "SHMLOADER_RUN_PREFIX": sys.prefix,
        "SHMLOADER_RUN_STATS": "1" * stats,
    }
    if sys.platform == "win32":  # Its exec does not keep the process.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def set_up() -> None:
    """In each process of the program, once it has imported torch."""
    install()
    if os.environ.get("SHMLOADER_RUN_STATS"):
        _home.observers.append(_print_at_exit)


def _print_at_exit(home: _home.Home) -> None:
    def report() -> None:
        print(f"\n{home.name}\n{_stats.snapshot(home)}", file=sys.stderr, flush=True)

    util.Finalize(None, report, exitpriority=20)
