"""Stand-ins for the user's objects, whose code can run without changing the originals.

A deep copy would do, but a sampler often refers to the dataset or the model. So only the parts
that the code reads are copied, as it reads them.
"""

from __future__ import annotations

import copy
import enum
import functools
import io
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Sampler

from . import object_graph, rng
from .object_graph import SCALARS

_MOST_COPIED_BYTES = 1 << 28


class Shadows:
    """An object that is reached in two ways has one stand-in."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}

    def share(self, value: Any) -> None:
        """It stands for itself."""
        self._keep(value, value)

    def _keep(self, value: Any, twin: Any) -> Any:
        self._made[id(value)] = value, twin
        return twin

    def of(self, value: Any, whole: bool = False) -> Any:
        """With `whole`, an instance's stand-in is of its real class."""
        cls = type(value)
        if cls in SCALARS or issubclass(cls, (type, types.ModuleType, enum.Enum, _Lazy)):
            return value
        if id(value) in self._made:
            return self._made[id(value)][1]
        if rng.is_generator(value):
            return value if rng.is_global(value) else self._keep(value, copy.deepcopy(value))
        if issubclass(cls, (list, tuple, dict, set, deque, bytearray)):
            return self._container(value)
        if issubclass(cls, (torch.Tensor, np.ndarray)):
            if value.nbytes > _MOST_COPIED_BYTES:
                raise ValueError(f"it reads an array of {value.nbytes} bytes, too large to copy")
            is_tensor = issubclass(cls, torch.Tensor)
            return self._keep(value, value.detach().clone() if is_tensor else np.array(value))
        if cls is types.FunctionType:
            return self._function(value) if object_graph.is_users(value) else value
        if cls is types.MethodType:
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if cls is types.BuiltinMethodType or cls is types.MethodWrapperType:
            owner = self.of(value.__self__)
            is_shared = owner is value.__self__ or type(owner) is _Lazy
            return value if is_shared else getattr(owner, value.__name__)
        if cls is functools.partial:
            return cls(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if issubclass(cls, io.IOBase) and value.writable():  # A log.
            return value
        if issubclass(cls, Iterator) and type(cls.__next__) is not types.FunctionType:
            # For a generator or a file this raises, as it should: nothing can look ahead in one.
            return self._keep(value, copy.deepcopy(value))
        if not hasattr(value, "__dict__"):
            return value
        if (whole or issubclass(cls, Sampler)) and not hasattr(cls, "__del__"):
            twin = self._keep(value, object.__new__(cls))
            vars(twin).update({name: self.of(part) for name, part in vars(value).items()})
            return twin
        return self._keep(value, _Lazy(value, self))

    def _container(self, value: Any) -> Any:
        items = value.values() if isinstance(value, dict) else value
        is_flat = isinstance(value, set) or SCALARS.issuperset(map(type, items))
        if isinstance(value, tuple):
            make = getattr(value, "_make", type(value))
            return value if is_flat else self._keep(value, make(map(self.of, value)))
        twin = self._keep(value, copy.copy(value))
        if not is_flat:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                twin[key] = self.of(item)
        return twin

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        code, module, cells = function.__code__, function.__globals__, function.__closure__ or ()
        if id(module) not in self._made:
            self._keep(module, dict(module))
        names = self._made[id(module)][1]
        new_cells = [cell for cell in cells if id(cell) not in self._made]
        for cell in new_cells:
            self._keep(cell, types.CellType())
        closure = tuple(self._made[id(cell)][1] for cell in cells)
        twin: types.FunctionType = self._keep(
            function, types.FunctionType(code, names, function.__name__, None, closure)
        )
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        for cell in new_cells:
            if cell != types.CellType():  # It is not empty.
                self._made[id(cell)][1].cell_contents = self.of(cell.cell_contents)
        for name in code.co_names:
            if name in module and names[name] is module[name]:
                names[name] = self.of(module[name])
        return twin


class _Lazy:
    """Runs the methods of an instance's class on itself, and copies attributes as they are read."""

    __slots__ = ("__dict__", "__real", "__shadows")

    def __init__(self, real: Any, shadows: Shadows) -> None:
        self.__real, self.__shadows = real, shadows

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__real)

    def __getattr__(self, name: str) -> Any:
        if name in vars(self):  # The special methods below ask directly.
            return vars(self)[name]
        member = getattr(type(self.__real), name, None)
        if isinstance(member, property) and member.fget:
            return self.__shadows.of(member.fget)(self)
        value = vars(self)[name] = self.__shadows.of(getattr(self.__real, name))
        return value

    def __len__(self) -> int:
        return len(self.__real)

    def __bool__(self) -> bool:
        return bool(self.__real)

    def __getitem__(self, key: Any) -> Any:
        return self.__getattr__("__getitem__")(key)

    def __iter__(self) -> Any:
        return self.__getattr__("__iter__")()

    def __next__(self) -> Any:
        return self.__getattr__("__next__")()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)
