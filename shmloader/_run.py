"""`python -m shmloader run`: an unchanged script, with `install()` in effect."""

from __future__ import annotations

import builtins
import io
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import SourceFileLoader
from multiprocessing import spawn, util
from typing import Any

from . import _home, _stats
from ._install import install


def run(target: str, arguments: list[str], is_module: bool, stats: bool) -> None:
    """Afterwards `__main__` is the script, as under `python`: exit handlers may still need it."""
    _set_up(stats)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.argv = [target, *arguments]
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        run_as_main(target)
        return
    is_folder = pkgutil.get_importer(target) is not None  # Or a zip file.
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(target))
    if is_folder:
        sys.path.insert(0, os.path.abspath(target))
        run_as_main("__main__", alter_argv=False)
        return
    path = os.path.abspath(target)
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _set_up(stats: bool) -> None:
    """Also in the processes that the script spawns, such as the ranks of `mp.spawn`."""
    install()
    if stats:
        _home.observers.append(_print_at_exit)
    prepare = spawn.get_preparation_data

    def prepare_with_set_up(name: str) -> dict[str, Any]:
        return {**prepare(name), "shmloader": _SetUp(stats)}

    spawn.get_preparation_data = prepare_with_set_up


class _SetUp:
    def __init__(self, stats: bool) -> None:
        self._stats = stats

    def __reduce__(self) -> Any:
        return _set_up, (self._stats,)


def _print_at_exit(home: _home.Home) -> None:
    def report() -> None:
        print(f"\n{home.name}\n{_stats.snapshot(home)}", file=sys.stderr, flush=True)

    util.Finalize(None, report, exitpriority=20)
