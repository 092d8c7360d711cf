"""Stand-ins for the user's objects, whose code can run without changing the originals.

A deep copy would do, but a sampler often refers to the dataset or the model. So only the parts
that the code reads are copied, as it reads them.
"""

from __future__ import annotations

import abc
import array
import ast
import contextlib
import copy
import enum
import functools
import io
import itertools
import logging
import queue
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, Generic

import numpy as np
import torch
from torch.utils.data import Sampler

from . import object_graph, rng
from .object_graph import SCALARS

_MOST_COPIED_BYTES = 1 << 28
_SHARED = (types.ModuleType, enum.Enum, logging.Logger)
_METHODS = (types.FunctionType, classmethod, staticmethod)
_LAYOUT = ("__module__", "__slots__", "__orig_bases__")  # What a class needs as it is made.
# These have a state, and no attributes that hold it.
_COPIED_WHOLE = (array.array, np.random.SeedSequence, np.random.BitGenerator, queue.SimpleQueue)


class Shadows:
    """An object that is reached in two ways has one stand-in."""

    def __init__(self) -> None:
        self._made: dict[int, tuple[Any, Any]] = {}

    def share(self, value: Any) -> None:
        """Its items stand for themselves. A list or an ndarray still cannot be reordered."""
        twin = copy.copy(value) if type(value) is list else value
        if isinstance(value, np.ndarray):
            (twin := value.view()).flags.writeable = False
        self._keep(value, twin)

    def forget(self) -> None:
        """Stand-ins refer back to this, so the copies would wait for the collector."""
        self._made.clear()

    def _keep(self, value: Any, twin: Any) -> Any:
        self._made[id(value)] = value, twin
        return twin

    def of(self, value: Any, whole: bool = False) -> Any:
        """With `whole`, an instance's stand-in is complete, and is no proxy."""
        cls = type(value)
        if cls in SCALARS or issubclass(cls, (*_SHARED, _Lazy)):
            return value
        if id(value) in self._made:
            return self._made[id(value)][1]
        if issubclass(cls, type):
            return value
        if issubclass(cls, _COPIED_WHOLE):
            return self._keep(value, copy.deepcopy(value))
        if cls is itertools.count:  # Python 3.14 cannot copy one.
            start_and_step = ast.literal_eval(f"[{repr(value).removeprefix('count(')[:-1]}]")
            return self._keep(value, itertools.count(*start_and_step))
        if issubclass(cls, list) and object_graph.is_users(cls):
            return self._instance(value)
        if rng.is_generator(value):
            return value if rng.is_global(value) else self._keep(value, copy.deepcopy(value))
        if issubclass(cls, (list, tuple, dict, set, deque, bytearray)):
            return self._container(value)
        if issubclass(cls, (torch.Tensor, np.ndarray)):
            return self._array(value)
        if cls is types.FunctionType:
            return self._function(value) if object_graph.is_users(value) else value
        if cls is types.MethodType:
            return types.MethodType(self.of(value.__func__), self.of(value.__self__))
        if cls is types.BuiltinMethodType or cls is types.MethodWrapperType:
            owner = self.of(value.__self__)
            is_shared = owner is value.__self__ or type(owner) is _Lazy
            return value if is_shared else getattr(owner, value.__name__)
        if cls is classmethod or cls is staticmethod:
            return cls(self.of(value.__func__))
        if cls is functools.partial:
            return cls(self.of(value.func), *self.of(value.args), **self.of(value.keywords))
        if issubclass(cls, io.IOBase) and value.writable():  # A log.
            return value
        if issubclass(cls, Iterator) and type(cls.__next__) is not types.FunctionType:
            # For a generator or a file this raises, as it should: nothing can look ahead in one.
            return self._keep(value, copy.deepcopy(value))
        if not (hasattr(value, "__dict__") or (object_graph.is_users(cls) and _slots(cls))):
            return value
        if (whole or issubclass(cls, Sampler)) and not hasattr(cls, "__del__"):
            return self._instance(value)
        return self._keep(value, _Lazy(value, self))

    def _instance(self, value: Any) -> Any:
        cls, is_list = self._class(type(value)), isinstance(value, list)
        twin = self._keep(value, list.__new__(cls) if is_list else object.__new__(cls))
        if is_list:
            list.extend(twin, map(self.of, list.__iter__(value)))
        if hasattr(value, "__dict__"):
            vars(twin).update({name: self.of(part) for name, part in vars(value).items()})
        for name in _slots(type(value)):
            with contextlib.suppress(AttributeError):  # It is empty.
                object.__setattr__(twin, name, self.of(object.__getattribute__(value, name)))
        return twin

    def _class(self, cls: Any) -> Any:
        """Its methods see stand-ins of its attributes, of their globals and of their closures."""
        if id(cls) in self._made:
            return self._made[id(cls)][1]
        if not object_graph.is_users(cls) or _is_installed(cls) or _notices_subclasses(cls):
            return cls
        members = dict(vars(cls))
        layout = {name: members.pop(name) for name in _LAYOUT if name in members}
        bases = tuple(map(self._class, cls.__bases__))
        twin = self._keep(cls, type(cls)(cls.__name__, bases, layout))
        twin.__abstractmethods__ = frozenset()
        for name, member in members.items():
            if type(member) is property:
                member = property(*map(self.of, (member.fget, member.fset, member.fdel)))
            elif isinstance(member, _METHODS) or not (
                name.endswith("__") or hasattr(type(member), "__get__")
            ):
                member = _Member(member, self)
            if name not in vars(twin) and type(member) is not types.GetSetDescriptorType:
                setattr(twin, name, member)
        return twin

    def _array(self, value: Any) -> Any:
        if value.nbytes > _MOST_COPIED_BYTES:
            raise ValueError(f"it reads an array of {value.nbytes} bytes, too large to copy")
        if isinstance(value, torch.Tensor):
            return self._keep(value, value.detach().clone())
        twin = self._keep(value, np.array(value))
        if twin.dtype == object and not SCALARS.issuperset(map(type, twin.flat)):
            for place, item in np.ndenumerate(twin):
                twin[place] = self.of(item)
        return twin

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
        for name in object_graph.names_in(code):
            if name in module and names[name] is (part := module[name]):
                is_imported = type(part) is types.FunctionType and part.__globals__ is not module
                if not (is_imported and _is_installed(part)):
                    names[name] = self.of(part)
        return twin


def _slots(cls: type) -> list[str]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def _is_installed(definition: Any) -> bool:
    """A library's globals hold no order, and often hold what cannot be copied."""
    return "-packages" in str(getattr(sys.modules.get(definition.__module__), "__file__", ""))


def _notices_subclasses(cls: type) -> bool:
    """Then making a class like it would run its code, and might register that class."""
    bases = (base for base in cls.__mro__ if base not in (object, Generic))
    has_hook = any("__init_subclass__" in vars(base) for base in bases)
    return has_hook or type(cls) not in (type, abc.ABCMeta)


class _Member:
    """A method or an attribute of a class, which is copied once it is read."""

    def __init__(self, real: Any, shadows: Shadows) -> None:
        self._real, self._shadows = real, shadows

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        twin = self._shadows.of(self._real)
        return twin.__get__(instance, owner) if isinstance(self._real, _METHODS) else twin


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
