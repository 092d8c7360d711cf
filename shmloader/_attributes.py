"""Searches what a dataset or sampler holds, without running its code."""

from __future__ import annotations

import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

_MOST_ITEMS = 16  # Of one container.
_MOST_OBJECTS = 20_000
_OPAQUE = (type, types.ModuleType, torch.Tensor)


def reachable(root: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields objects with the expression that reaches them, the nearest first."""
    seen = {id(root)}
    pending = deque([(path, root)])
    while pending:
        path, value = pending.popleft()
        yield path, value
        for step, child in _children(value):
            if id(child) not in seen and len(seen) < _MOST_OBJECTS:
                seen.add(id(child))
                pending.append((path + step, child))


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if issubclass(cls, dict):
        for key, child in itertools.islice(dict.items(value), _MOST_ITEMS):
            yield f"[{key!r}]", child
    elif cls in (list, tuple):
        for position, child in enumerate(value[:_MOST_ITEMS]):
            yield f"[{position}]", child
    elif cls is types.MethodType:
        yield ".__self__", value.__self__
    elif not issubclass(cls, _OPAQUE):
        try:
            attributes = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return
        for name, child in list(attributes.items()):
            yield f".{name}", child
