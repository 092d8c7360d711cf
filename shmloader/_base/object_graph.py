"""The one walker of all that a dataset or sampler holds. It runs none of their code."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import logging
import math
import mmap
import re
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

SCALARS = frozenset({int, float, complex, str, bytes, bool, type(None), range})
_MOST_ITEMS = 16  # Of one container.
_MOST_OBJECTS = 20_000
_LARGE = 256  # Items of a container.
_SEQUENCES = (list, tuple, deque)
_OPAQUE = (type, types.ModuleType, torch.Tensor, logging.Logger)
_SHARING_MODULES = {f"multiprocessing.{name}" for name in ("heap", "managers", "shared_memory")}
_NOT_THE_USERS = {*sys.stdlib_module_names, "torch", "numpy", "shmloader"} - {"__main__"}

_own_packages: ContextVar[frozenset[str]] = ContextVar("shmloader_packages", default=frozenset())


def reachable(
    root: Any,
    path: str,
    *,
    through_code: bool = False,
    avoid: Callable[[Any], bool] = lambda _: False,
    is_closed: Callable[[str, Any], bool] = lambda _, __: False,
    most: float = _MOST_OBJECTS,
    most_items: int | None = _MOST_ITEMS,
    scalars: bool = False,
) -> Iterator[tuple[str, Any]]:
    """Yields objects with the expression that reaches them, the nearest first.

    `through_code` adds class attributes, and what functions use of their closures and modules.
    What it should `avoid` is left out. What `is_closed` is yielded, but not looked into.
    """
    seen = {id(root)}
    pending = deque([(path, root)])
    while pending:
        path, value = pending.popleft()
        yield path, value
        if is_closed(path, value):
            continue
        for step, child in (
            *_children(value, most_items),
            *(_in_code(value) if through_code else ()),
        ):
            if type(child) in SCALARS:
                if scalars:
                    yield path + step, child
            elif id(child) not in seen and len(seen) < most and not avoid(child):
                seen.add(id(child))
                pending.append((path + step, child))


def find_all(
    root: Any,
    is_wanted: Callable[[Any], bool],
    avoid: Callable[[Any], bool] = lambda _: False,
    barren: set[tuple[str, int, int]] | None = None,
) -> dict[str, Any]:
    """Every such object, by the path that `reachable` would give it. This search has no limit.

    `barren` remembers the large containers that held none, which a later search then passes over.
    """
    large = set()

    def is_plain_data(path: str, value: Any) -> bool:
        if type(value) not in (dict, *_SEQUENCES) or len(value) <= _LARGE:
            return False
        large.add(key := (path, id(value), len(value)))
        return key in (barren or ()) or _is_plain_data([value])

    parts = reachable(
        root, "", avoid=avoid, is_closed=is_plain_data, most=math.inf, most_items=None
    )
    found = {path: part for path, part in parts if is_wanted(part)}
    if barren is not None:
        barren.clear()
        holders = {at[: step.start()] for at in found for step in re.finditer(r"\[", at)}
        barren.update(key for key in large if key[0] not in holders)
    return found


def shared_memory_in(root: Any) -> str | None:
    """The path of a part that another process could change, or see this one change."""
    parts = reachable(root, "", through_code=True, most_items=_LARGE)
    return next((path or "itself" for path, part in parts if _is_shared(part)), None)


def _is_shared(part: Any) -> bool:
    cls = type(part)
    if issubclass(cls, torch.Tensor):
        return bool(part.is_cpu and part.layout is torch.strided and part.is_shared())
    if issubclass(cls, np.ndarray):
        while isinstance(part.base, np.ndarray):
            part = part.base
        is_borrowed = isinstance(part.base, (mmap.mmap, memoryview, ctypes.Array))
        return is_borrowed and bool(part.flags.writeable) and getattr(part, "mode", "") != "c"
    return any(str(base.__module__) in _SHARING_MODULES for base in cls.__mro__)


def _is_plain_data(values: list[Any], depth: int = 4) -> bool:
    """Tells at the speed of C that a long list of indices or paths need not be searched."""
    kinds = set(map(type, values))
    kinds = {cls for cls in kinds - SCALARS if not issubclass(cls, (np.generic, torch.Tensor))}
    if not kinds or not depth or not kinds <= {dict, *_SEQUENCES}:
        return not kinds
    inner = (v.values() if type(v) is dict else v for v in values if type(v) in kinds)
    return _is_plain_data(list(itertools.chain.from_iterable(inner)), depth - 1)


def _children(value: Any, most_items: int | None) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    items: Iterable[tuple[Any, Any]] = ()
    if issubclass(cls, dict):
        items = dict.items(value)
    elif issubclass(cls, _SEQUENCES):
        base: Any = next(base for base in _SEQUENCES if issubclass(cls, base))
        items = enumerate(base.__iter__(value))
    elif cls is np.ndarray and value.dtype == object:
        items = enumerate(value.flat)
    for key, child in list(itertools.islice(items, most_items)):
        yield f"[{key!r}]", child
    if cls in (dict, *_SEQUENCES):
        return
    if cls is types.MethodType:
        yield ".__self__", value.__self__
    elif cls is functools.partial:
        yield from {".func": value.func, ".args": value.args, ".keywords": value.keywords}.items()
    elif not issubclass(cls, _OPAQUE):
        with contextlib.suppress(AttributeError):
            for name, child in list(object.__getattribute__(value, "__dict__").items()):
                yield f".{name}", child
        for base in filter(is_users, cls.__mro__) if hasattr(cls, "__slots__") else ():
            for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                with contextlib.suppress(AttributeError):  # It is not set.
                    if type(slot) is types.MemberDescriptorType:
                        yield f".{name}", slot.__get__(value)


def is_users(definition: Any) -> bool:
    """Takes a class or a function."""
    return str(definition.__module__).partition(".")[0] not in _NOT_THE_USERS


def is_own(definition: Any) -> bool:
    """Whether a class, function or module is the program's, and no part of an installed library."""
    if type(definition) is types.FunctionType:  # A decorator may have changed its __module__.
        module = definition.__globals__
    elif isinstance(definition, types.ModuleType):
        module = vars(definition)
    else:
        module = getattr(sys.modules.get(str(definition.__module__)), "__dict__", {})
    package = str(module.get("__name__")).partition(".")[0]
    is_installed = "-packages" in str(module.get("__file__"))
    return package not in _NOT_THE_USERS and (package in _own_packages.get() or not is_installed)


@contextlib.contextmanager
def counting_as_own(packages: Iterable[str]) -> Iterator[None]:
    """In the block, `is_own` holds for these packages even if they are installed."""
    token = _own_packages.set(frozenset(packages))
    try:
        yield
    finally:
        _own_packages.reset(token)


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """Those that its code names. Of a module of the program's, the attributes that it may read."""
    names = list(dict.fromkeys(names_in(function.__code__)))
    reads_any = "getattr" in names or "vars" in names
    found, modules = {}, [("", function.__globals__)]
    for prefix, module in modules:
        for name in filter(module.__contains__, names):
            value = module[name]
            if reads_any or not (isinstance(value, types.ModuleType) and is_own(value)):
                found[prefix + name] = value
            elif all(vars(value) is not seen for _, seen in modules):
                modules.append((f"{prefix}{name}.", vars(value)))
    return found


def names_in(code: types.CodeType) -> Iterator[str]:
    """With those of its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)


def _in_code(value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is property:
        yield "", value.fget
    elif type(value) in (classmethod, staticmethod):
        yield "", value.__func__
    elif type(value) is not types.FunctionType:
        own: dict[str, Any] = {}  # These hide the class's.
        with contextlib.suppress(AttributeError):
            own = (
                {} if issubclass(type(value), type) else object.__getattribute__(value, "__dict__")
            )
        for cls in filter(is_users, type(value).__mro__):
            yield from ((f".{name}", v) for name, v in list(vars(cls).items()) if name not in own)
    elif is_users(value):
        yield from ((f"'s default {at}", each) for at, each in enumerate(value.__defaults__ or ()))
        yield from ((f"'s {name}", each) for name, each in globals_of(value).items())
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # An empty cell.
                yield f"'s {name}", cell.cell_contents
