"""Acts on another library as soon as it is imported.

`startup/sitecustomize.py` runs this file by path, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[ModuleType], object]


def when_imported(name: str, action: Action) -> None:
    """Runs `action` on a module now, or as soon as something imports it."""
    package = name.partition(".")[0]
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
    elif sys.modules.get(package) is not None or importlib.util.find_spec(package) is not None:
        _watcher.actions[name] = action
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)


def stop_waiting(name: str) -> Action | None:
    action = _watcher.actions.pop(name, None)
    if not _watcher.actions and _watcher in sys.meta_path:
        sys.meta_path.remove(_watcher)
    return action


class _Watcher:
    """A finder that finds nothing itself. It is on `sys.meta_path` only while it has an action."""

    def __init__(self) -> None:
        self.actions: dict[str, Action] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.actions:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and (action := stop_waiting(name)):
                action(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()
