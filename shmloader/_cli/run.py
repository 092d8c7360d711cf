"""`python -m shmloader run`: an unchanged program, with `install()` in effect."""

from __future__ import annotations

import ast
import os
import subprocess
import sys
from multiprocessing import util
from typing import Any, NoReturn

from shmloader._integrations import checked, child_processes, install
from shmloader._loader import resources, stats


def parse_settings(settings: list[str]) -> dict[str, Any]:
    """Takes words of the form NAME=VALUE. A value that is no Python literal is text."""
    given = {}
    for setting in settings:
        name, has_value, text = setting.partition("=")
        if not has_value:
            raise ValueError(f"{setting!r} is not of the form NAME=VALUE")
        if text in ("true", "false", "none"):
            text = text.capitalize()
        try:
            given[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            given[name] = text
    return checked(given)


def run(arguments: list[str], with_stats: bool, given: dict[str, Any]) -> NoReturn:
    """Becomes `python ARGUMENTS`, with the interpreter's options that this process was given."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if module == "shmloader":  # Its -m may end a group, as in -um.
        options[-1] = options[-1].removesuffix("m")
    command = [sys.executable, *(option for option in options if option != "-"), *arguments]
    environment = {
        **os.environ,
        **child_processes.variables(child_processes.inherited_options() | given),
        "SHMLOADER_RUN_STATS": "1" if with_stats else "",
    }
    if sys.platform == "win32":  # Its exec does not keep the process.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def set_up() -> None:
    """In each process of the program, once it has imported torch."""
    install(**child_processes.inherited_options())
    if os.environ.get("SHMLOADER_RUN_STATS"):
        resources.observers.append(_print_at_exit)


def _print_at_exit(owned: resources.Resources) -> None:
    def report() -> None:
        print(f"\n{owned.name}\n{stats.snapshot(owned)}", file=sys.stderr, flush=True)

    util.Finalize(None, report, exitpriority=20)
