"""Changes another library's functions, whenever and however it is imported.

`_startup/sitecustomize.py` runs this file by path, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.util
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(name: str, action: Callable[[types.ModuleType], None]) -> None:
    """Runs `action` on a module now, or as soon as something imports it."""
    if name in sys.modules:
        action(sys.modules[name])
    elif importlib.util.find_spec(name.partition(".")[0]) is not None:
        sys.meta_path.insert(0, _Watcher(name, action))


class _Watcher:
    def __init__(self, name: str, action: Callable[[types.ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def exec_module(module: types.ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._action(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def wrap_in_place(function: Any, wrapper: Callable[..., Any]) -> None:
    """Makes `function` call `wrapper(original, ...)`, also where it was imported by name."""
    code = function.__code__
    original = types.FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    # New code for a function must have as many free variables as the old.
    cells = "".join(f"cell{number}, " for number in range(len(code.co_freevars)))
    namespace: dict[str, Any] = {}
    exec(
        f"def enclose({cells}):\n"
        "    def forward(*args, _wrapper, _original, **kwargs):\n"
        f"        ({cells})\n"
        "        return _wrapper(_original, *args, **kwargs)\n"
        "    return forward",
        namespace,
    )
    function.__code__ = namespace["enclose"](*code.co_freevars).__code__
    function.__kwdefaults__ = {"_wrapper": wrapper, "_original": original}
    function.__wrapped__ = original
