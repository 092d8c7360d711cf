"""What a dataset holds in the program's own objects. A library is trusted with its own."""

from __future__ import annotations

import re
import types
from typing import Any

import numpy as np

from shmloader._base import object_graph

_MOST_OBJECTS = 2000
# The owner's path, the name of an attribute or a global, and any items of that.
_PATH = re.compile(r"(.*)(?:\.|'s )(\w+)(?:\[.*\])?", re.DOTALL)


def all_parts(dataset: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for path, part in object_graph.reachable(
        dataset, "dataset", through_code=True, most=_MOST_OBJECTS, scalars=True
    ):
        parts.setdefault(path, part)  # A base class may have an attribute of the same name.
    return parts


def own_parts(dataset: Any) -> dict[str, Any]:
    """By their paths."""
    parts = all_parts(dataset)
    return {path: part for path, part in parts.items() if _is_own(path, parts)}


def _is_own(path: str, parts: dict[str, Any]) -> bool:
    if not (found := _PATH.fullmatch(path)) or found[1] not in parts:
        return False
    owner, name = parts[found[1]], found[2]
    if type(owner) is types.FunctionType:
        return object_graph.is_own(owner)
    # A private name may be that of a library's base class.
    bases = filter(object_graph.is_users, type(owner).__mro__) if name.startswith("_") else ()
    return all(map(object_graph.is_own, [type(owner), *bases]))


def settings_of(dataset: Any) -> dict[str, str]:
    """Its numbers and strings, and the length of each container, in a form that compares."""
    settings = {}
    for path, part in own_parts(dataset).items():
        if type(part) in object_graph.SCALARS or isinstance(part, np.generic):
            settings[path] = repr(part)[:200]
        elif type(part) in (list, tuple, dict):
            settings[path] = f"{len(part)} items"
    return settings
