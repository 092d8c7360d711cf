"""`python -m shmloader run`: an unchanged program, with `install()` in effect."""

from __future__ import annotations

import os
import subprocess
import sys
from multiprocessing import util
from pathlib import Path
from typing import NoReturn

from shmloader._integrations import install
from shmloader._loader import resources, stats


def run(arguments: list[str], with_stats: bool) -> NoReturn:
    """Becomes `python ARGUMENTS`, with the interpreter's options that this process was given."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "shmloader":  # Its -m may end a group, as in -um.
        options[-1] = options[-1].removesuffix("m")
    command = [sys.executable, *(option for option in options if option != "-"), *arguments]
    path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH", "")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "SHMLOADER_RUN_PREFIX": sys.prefix,
        "SHMLOADER_RUN_STATS": "1" * with_stats,
    }
    if sys.platform == "win32":  # Its exec does not keep the process.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def set_up() -> None:
    """In each process of the program, once it has imported torch."""
    install()
    if os.environ.get("SHMLOADER_RUN_STATS"):
        resources.observers.append(_print_at_exit)


def _print_at_exit(owned: resources.Resources) -> None:
    def report() -> None:
        print(f"\n{owned.name}\n{stats.snapshot(owned)}", file=sys.stderr, flush=True)

    util.Finalize(None, report, exitpriority=20)
