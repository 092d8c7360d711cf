"""Searches what a dataset or sampler holds, without running its code."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

SCALARS = frozenset({int, float, complex, str, bytes, bool, type(None), range})
_MOST_ITEMS = 16  # Of one container.
_MOST_OBJECTS = 20_000
_OPAQUE = (type, types.ModuleType, torch.Tensor, logging.Logger)
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch", "numpy", "shmloader"} - {"__main__"}


def reachable(
    root: Any,
    path: str,
    *,
    through_code: bool = False,
    avoid: Any = None,
    most: int = _MOST_OBJECTS,
    most_items: int = _MOST_ITEMS,
    scalars: bool = False,
) -> Iterator[tuple[str, Any]]:
    """Yields objects with the expression that reaches them, the nearest first.

    `through_code` adds class attributes, and what functions use of their closures and modules.
    """
    seen = {id(root), id(avoid)}
    pending = deque([(path, root)])
    while pending:
        path, value = pending.popleft()
        yield path, value
        for step, child in (
            *_children(value, most_items),
            *(_in_code(value) if through_code else ()),
        ):
            if type(child) in SCALARS:
                if scalars:
                    yield path + step, child
            elif id(child) not in seen and len(seen) < most:
                seen.add(id(child))
                pending.append((path + step, child))


def _children(value: Any, most_items: int) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        for key, child in itertools.islice(dict.items(value), most_items):
            yield f"[{key!r}]", child
    elif cls in (list, tuple):
        for position, child in enumerate(value[:most_items]):
            yield f"[{position}]", child
    elif cls is types.MethodType:
        yield ".__self__", value.__self__
    elif cls is functools.partial:
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif not issubclass(cls, _OPAQUE):
        with contextlib.suppress(AttributeError):
            for name, child in list(object.__getattribute__(value, "__dict__").items()):
                yield f".{name}", child


def is_users(definition: Any) -> bool:
    """Takes a class or a function."""
    return str(definition.__module__).partition(".")[0] not in _NOT_THE_USERS


def _in_code(value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is not types.FunctionType:
        for cls in filter(is_users, type(value).__mro__):
            yield from ((f".{name}", child) for name, child in list(vars(cls).items()))
    elif is_users(value):
        yield from ((f"'s default {at}", each) for at, each in enumerate(value.__defaults__ or ()))
        code, module = value.__code__, value.__globals__
        yield from ((f"'s {name}", module[name]) for name in code.co_names if name in module)
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield f"'s {name}", cell.cell_contents
