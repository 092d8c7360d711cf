"""Notices what has changed in an object, cheaply and without running its code.

It looks at the nearest attributes, and at a sample of each large container or array.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import types
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch

from . import object_graph, torch_private
from .object_graph import SCALARS

_MOST_OBJECTS = 400
_SAMPLED = 256
_MEMORY = (torch.Tensor, np.ndarray, ctypes._SimpleCData, ctypes.Array)


class Fingerprint:
    def __init__(self, roots: dict[str, Any], avoid: Any = None) -> None:
        """Paths start with the keys of `roots`."""
        self._marks: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}  # What workers see as it changes, and can change.
        for name, root in roots.items():
            for path, value in object_graph.reachable(
                root, name, through_code=True, avoid=avoid, most=_MOST_OBJECTS, scalars=True
            ):
                while path in self._marks:  # A base class has an attribute of the same name.
                    path += " "
                self._marks[path] = _mark(value)
                if issubclass(type(value), _MEMORY) and _is_shared(value):
                    self._shared[path] = value

    def ignore_what_workers_write(self) -> None:
        """Forgets shared memory that has changed since, unless this process is known to have."""
        for path, value in self._shared.items():
            (identity, contents), now = self._marks[path], _mark(value)
            if now[0] == identity and now[1] != contents:
                self._marks[path] = ...

    def changes_to(self, later: Fingerprint) -> list[str]:
        """The paths that differ, the nearest first."""
        before, after = self._marks, later._marks
        return [
            path
            for path in {**after, **before}
            if before.get(path) is not ... and before.get(path) != after.get(path)
        ]

    def unseen_by_workers(self, later: Fingerprint) -> list[str]:
        """Those changes that a worker's copy does not have."""
        same = {path for path, value in self._shared.items() if later._shared.get(path) is value}
        return [path for path in self.changes_to(later) if path not in same]


def _is_shared(memory: Any) -> bool:
    if isinstance(memory, np.ndarray):
        return _is_shared(memory.base)
    if isinstance(memory, torch.Tensor):
        return memory.layout is torch.strided and memory.is_shared()
    return isinstance(memory, (mmap.mmap, memoryview, ctypes._SimpleCData, ctypes.Array))


def _mark(value: Any) -> Any:
    cls = type(value)
    if issubclass(cls, _MEMORY):
        with contextlib.suppress(Exception):  # Sparse tensors and the like.
            return _identity(value), _contents(value)
        return _identity(value), None
    if issubclass(cls, dict):
        items = itertools.islice(dict.items(value), _SAMPLED)
        return dict.__len__(value), [(_identity(k), _identity(v)) for k, v in items]
    if cls in (list, tuple):
        return len(value), [*map(_identity, value[:: len(value) // _SAMPLED + 1])]
    if cls in (set, deque):
        return len(value), [*map(_identity, itertools.islice(value, _SAMPLED))]
    return _identity(value)


def _identity(value: Any) -> Any:
    """Equal for two objects that differ only in what is looked at apart from them."""
    cls = type(value)
    if cls in SCALARS:
        return cls, value if value == value else "nan"
    if issubclass(cls, np.generic):
        return cls, value.tobytes()
    if issubclass(cls, torch.Tensor):
        return _Same(value), torch_private.writes_to(value)
    is_looked_into = cls in (list, tuple, set, deque, types.MethodType) or issubclass(cls, dict)
    return cls if is_looked_into else _Same(value)


class _Same:
    """An object's identity. Its address alone is not, for the next object may get that."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self._ref = weakref.ref(value) if type(value).__weakrefoffset__ else None

    def __eq__(self, other: object) -> bool:
        is_alive = self._ref is None or self._ref() is not None
        return is_alive and isinstance(other, _Same) and self._id == other._id


def _contents(value: Any) -> bytes | None:
    if isinstance(value, torch.Tensor):
        if not value.is_cpu or value.numel() > _SAMPLED:
            return None
        return repr(torch_private.without_subclass(value).tolist()).encode()
    if not isinstance(value, np.ndarray):
        return bytes(memoryview(value).cast("B")[: 8 * _SAMPLED])
    # What is mapped from a file would be read from it.
    step = value.size // _SAMPLED + 1 if value.flags.owndata else 1
    return np.asarray(value).flat[: step * _SAMPLED : step].tobytes()
