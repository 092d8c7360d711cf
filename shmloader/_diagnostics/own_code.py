"""Tells the attributes that the user's code deals with from a library's own."""

from __future__ import annotations

import dis
import itertools
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmloader._base import object_graph

_MOST_OBJECTS = 2000
_NAME = re.compile(r"(?:\.|'s )(\w+)")


def is_own(function: Any) -> bool:
    """Whether it is written in Python, and no part of an installed package."""
    return (
        type(function) is types.FunctionType
        and object_graph.is_users(function)
        and "-packages" not in function.__code__.co_filename
    )


def names_in(path: str) -> list[str]:
    return _NAME.findall(re.sub(r"\[.*?\]", "", path))


class OwnCode:
    """What a dataset holds, and what the user's functions among that do."""

    def __init__(self, dataset: Any) -> None:
        found = object_graph.reachable(
            dataset, "dataset", through_code=True, most=_MOST_OBJECTS, scalars=True
        )
        self.parts: dict[str, Any] = {}
        for path, part in found:  # A base class may have an attribute of the same name.
            self.parts.setdefault(path, part)
        self._codes = [part.__code__ for part in self.parts.values() if is_own(part)]
        self._names = {name for code in self._codes for name in code.co_names + code.co_freevars}

    def uses(self, path: str) -> bool:
        return bool(self._names.intersection(names_in(path)[-1:]))

    def increments(self, path: str) -> bool:
        """Whether the code has `name += ...`, or `name[key] += ...` for an item."""
        stored = "STORE_SUBSCR" if path.endswith("]") else names_in(path)[-1]
        return any(
            (step.argrepr == "+=" or step.opname == "INPLACE_ADD")
            and stored in (following.opname, following.argval)
            for code in self._codes
            for step, following in itertools.pairwise(_without_shuffling(code))
        )


def _without_shuffling(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (op for op in dis.get_instructions(code) if not op.opname.startswith(("SWAP", "ROT_")))


def attributes_set_by(function: Any) -> list[str]:
    steps = dis.get_instructions(function) if is_own(function) else ()
    return [step.argval for step in steps if step.opname == "STORE_ATTR"]


def program_mentions(word: str) -> bool:
    """True too where the source cannot be read, as in a notebook."""
    files = {name: getattr(m, "__dict__", {}).get("__file__") for name, m in [*sys.modules.items()]}
    if not files.get("__main__"):
        return True
    for name, file in files.items():
        is_library = name.partition(".")[0] in {*sys.stdlib_module_names, "shmloader"} - {
            "__main__"
        }
        if file and file.endswith(".py") and not is_library and "-packages" not in file:
            path = Path(file)
            if path.is_file() and word.encode() in path.read_bytes():
                return True
    return False
