"""The command line."""

from __future__ import annotations

import argparse
import os
import sys

from ._base import MAY_PATCH
from ._cli import doctor, parse_settings, run


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shmloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show versions and limits, and run a self-test")
    runner = commands.add_parser(
        "run",
        help="run a script with shmloader's pool in every DataLoader",
        usage="python -m shmloader run [--stats] [--set NAME=VALUE] (SCRIPT | -m MODULE) [ARGS]",
        allow_abbrev=False,
    )
    runner.add_argument("--stats", action="store_true", help="print each loader's table at exit")
    runner.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="give one of shmloader's options to every loader; may be repeated",
    )
    runner.add_argument("-m", action="store_true", help="the target is a module")
    runner.add_argument("target", help="the script or module; what follows it is its own")

    # argparse would take options and "--" out of the script's arguments.
    words = sys.argv[1:]
    end = _count_own(words)
    options = parser.parse_args(words[:end])
    if options.command == "doctor":
        sys.exit(doctor())
    if not options.m and not os.path.exists(options.target):
        runner.error(f"there is no file {options.target!r}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        runner.error("it cannot work under python -E, -I or -S: call shmloader.install() instead")
    if not MAY_PATCH:
        runner.error("it works by hooks, which SHMLOADER_PATCH=0 forbids")
    try:
        given = parse_settings(options.set)
    except (TypeError, ValueError) as error:
        runner.error(f"--set: {error}")
    target = ["-m", options.target] if options.m else [options.target]
    run([*target, *words[end:]], options.stats, given)


def _count_own(words: list[str]) -> int:
    """How many of the words come before the script's arguments."""
    if words[:1] == ["run"]:
        for position in range(1, len(words)):
            if not words[position].startswith("-") and words[position - 1] != "--set":
                return position + 1
    return len(words)


if __name__ == "__main__":
    _main()
