"""The command line."""

from __future__ import annotations

import argparse
import os
import sys

from ._cli import doctor, run


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shmloader")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="show versions and limits, and run a self-test")
    runner = commands.add_parser(
        "run",
        help="run a script with shmloader's pool in every DataLoader",
        usage="python -m shmloader run [--stats] (SCRIPT | -m MODULE) [ARGS ...]",
    )
    runner.add_argument("--stats", action="store_true", help="print each loader's table at exit")
    runner.add_argument("-m", action="store_true", help="the target is a module")
    runner.add_argument("target", help="the script or module; what follows it is its own")

    # argparse would take options and "--" out of the script's arguments.
    words = sys.argv[1:]
    plain = [position for position, word in enumerate(words) if not word.startswith("-")]
    end = plain[1] + 1 if words[:1] == ["run"] and len(plain) > 1 else len(words)
    options = parser.parse_args(words[:end])
    if options.command == "doctor":
        sys.exit(doctor())
    if not options.m and not os.path.exists(options.target):
        runner.error(f"there is no file {options.target!r}")
    if sys.flags.ignore_environment or sys.flags.no_site:
        runner.error("it cannot work under python -E, -I or -S: call shmloader.install() instead")
    run([*["-m"] * options.m, options.target, *words[end:]], options.stats)


if __name__ == "__main__":
    _main()
