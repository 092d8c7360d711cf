"""Tells the attributes that the user's code deals with from a library's own."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from shmloader._base import object_graph

_MOST_OBJECTS = 2000
_LINK = re.compile(r"(?:\.|'s )\w+")
_UNSET = object()


def is_own(function: Any) -> bool:
    """Whether it is written in Python, and no part of an installed package."""
    return (
        type(function) is types.FunctionType
        and object_graph.is_users(function)
        and "-packages" not in function.__code__.co_filename
    )


def names_in(path: str) -> list[str]:
    return [link.removeprefix(".").removeprefix("'s ") for link in _links_in(path)]


def _links_in(path: str) -> list[str]:
    return _LINK.findall(re.sub(r"\[.*?\]", "", path))


class OwnCode:
    """What a dataset holds, and what the user's functions among that do."""

    def __init__(self, dataset: Any) -> None:
        found = object_graph.reachable(
            dataset, "dataset", through_code=True, most=_MOST_OBJECTS, scalars=True
        )
        self.parts: dict[str, Any] = {}
        for path, part in found:  # A base class may have an attribute of the same name.
            self.parts.setdefault(path, part)
        # What __init__ does is over before there is a worker.
        steps = [
            step
            for part in self.parts.values()
            if is_own(part) and part.__code__.co_name != "__init__"
            for step in _steps_of(part.__code__)
        ]
        self._assignments = list(_assignments(steps))
        self._uses = {
            ("." if step.opcode in dis.hasname and "GLOBAL" not in step.opname else "'s ")
            + step.argval
            for step in steps
            if step.opcode in dis.hasname or step.opcode in dis.hasfree
        }

    def uses(self, path: str) -> bool:
        """A global and an attribute may have the same name."""
        return bool(self._uses.intersection(_links_in(path)[-1:]))

    def increments(self, path: str) -> bool:
        """Whether the code has `name += ...` or `name = name + ...`, or the same for an item."""
        name = names_in(path)[-1]
        stored = "STORE_SUBSCR" if path.endswith("]") else name
        return any(
            any(step.argrepr in ("+", "+=") or step.opname.endswith("_ADD") for step in statement)
            and any(step.argval == name for step in statement[:-1])
            and stored in (statement[-1].opname, statement[-1].argval)
            for statement in self._assignments
        )


def _assignments(steps: list[dis.Instruction]) -> Iterator[list[dis.Instruction]]:
    """The steps from the end of one statement or condition to a store."""
    start = 0
    for end, step in enumerate(steps, 1):
        if step.opname.startswith("STORE"):
            yield steps[start:end]
        if step.opname.startswith(("STORE", "POP_", "RETURN")):
            start = end


def _steps_of(code: types.CodeType) -> Iterator[dis.Instruction]:
    """With those of its comprehensions and inner functions, and none that only shuffle."""
    yield from (
        op for op in dis.get_instructions(code) if not op.opname.startswith(("SWAP", "ROT_"))
    )
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _steps_of(constant)


def attributes_set_by(method: Any, owner: Any) -> Iterator[str]:
    """Those of `owner` itself. A property or a shared tensor may pass the value on."""
    if not (is_own(method) and method.__code__.co_argcount):
        return
    this = method.__code__.co_varnames[0]
    for before, step in itertools.pairwise(_steps_of(method.__code__)):
        if step.opname == "STORE_ATTR":
            loaded = before.argval[-1] if type(before.argval) is tuple else before.argval
            now = inspect.getattr_static(owner, step.argval, _UNSET)
            is_shared = type(now) is property or (type(now) is torch.Tensor and now.is_shared())
            if (loaded == this or now is not _UNSET) and not is_shared:
                yield step.argval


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
