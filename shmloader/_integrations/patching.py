"""The one way in which we change another library's functions."""

from __future__ import annotations

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from shmloader._base import object_graph
from shmloader._loader import warn_once, when_built

from .import_hook import when_imported


class Hook(NamedTuple):
    path: str  # Of a function, from its module.
    wrapper: Callable[..., Any]  # It is called with the original, and then the arguments.
    needs: tuple[str, ...] = ()  # Parameters and attributes that the original's code must name.


def register(module: str, loader_class: type, hooks: list[Hook], misfit: str) -> None:
    """Patches `module` once it is imported and a `loader_class` has been built."""

    def on_built(loader: Any) -> None:
        if isinstance(loader, loader_class) and pending:
            when_imported(pending.pop(), lambda found: patch(found, hooks, misfit))

    pending = [module]
    when_built.append(on_built)


def patch(module: Any, hooks: list[Hook], misfit: str) -> list[Callable[[], None]]:
    """Sets all of the hooks, or none with `misfit` as a warning. Returns what undoes them."""
    functions = [_find(module, hook) for hook in hooks]
    if None in functions:
        warn_once(misfit)
        return []
    return [_wrap(f, hook.wrapper) for f, hook in zip(functions, hooks, strict=True)]


def _find(module: Any, hook: Hook) -> types.FunctionType | None:
    """The library's own function, which others may have decorated in any way, or replaced."""
    try:
        outermost = inspect.unwrap(operator.attrgetter(hook.path)(module))
    except AttributeError:
        return None
    reached = (value for _, value in object_graph.reachable(outermost, "", through_code=True))
    name = hook.path.rpartition(".")[2]
    own = (
        value
        for value in reached
        if type(value) is types.FunctionType
        and (value.__code__.co_name, value.__globals__.get("__name__")) == (name, module.__name__)
    )
    if type(function := next(own, outermost)) is not types.FunctionType:
        return None
    names = {*function.__code__.co_varnames, *function.__code__.co_names}
    return function if names.issuperset(hook.needs) else None


def _wrap(function: Any, wrapper: Callable[..., Any]) -> Callable[[], None]:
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

    def undo() -> None:
        function.__code__, function.__kwdefaults__ = code, original.__kwdefaults__
        del function.__wrapped__

    return undo
