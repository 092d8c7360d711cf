"""Tells whether two objects are equal, or one has changed, by a hash of all that it holds."""

from __future__ import annotations

import ctypes
import functools
import gc
import hashlib
import math
import os
import sys
import time
import types
from typing import Any

import cloudpickle
import numpy as np
import torch

from . import object_graph, rng, torch_private

_PIECE_BYTES = 4 << 20
# By the names of classes, since some of their modules are slow to import, or missing.
_LOCKS = {
    "_thread.lock",
    "_thread.RLock",
    *(f"multiprocessing.synchronize.{r}Lock" for r in ("", "R")),
}
_PYTHONS_OWN = {"_abc_impl", "__annotate__", "__annotate_func__"}
_KEPT_ELSEWHERE = {
    "multiprocessing.managers.BaseProxy",
    "_io.FileIO",
    "_io.BufferedReader",
    "_io.TextIOWrapper",
}


class Incomparable(Exception):
    """Its text says why."""


def digest(value: Any, limit_s: float = math.inf) -> bytes:
    """A hash of the pickle of `value`, with what a pickle leaves out.

    That is the code of the program's own classes and functions, their attributes, and the globals
    that they name. A file counts by its name. It gives up after `limit_s` of CPU time.
    """
    output = _Hash(limit_s)
    try:
        with torch_private.modes_set_aside():
            _Pickler(output).dump(value)
    except Incomparable:
        raise
    except Exception as error:
        raise Incomparable(f"it cannot be pickled ({error})") from None
    return output.hash.digest()


class _Hash:
    """The pickler's file."""

    def __init__(self, limit_s: float) -> None:
        self.hash = hashlib.sha256()
        self._limit_s = limit_s
        self._deadline = time.thread_time() + limit_s

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _PIECE_BYTES):
            self.hash.update(view[start : start + _PIECE_BYTES])
            if time.thread_time() > self._deadline:
                raise Incomparable(f"reading it takes more than {self._limit_s:.2g} s")


def _as(label: str, *parts: Any) -> tuple[Any, ...]:
    """A reduction that is never loaded. The parts are its state, so they may lead back to it."""
    return str, (label,), parts


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, output: _Hash) -> None:
        super().__init__(output, protocol=5)
        self._output = output

    def persistent_id(self, value: Any) -> Any:
        """A set of anything but numbers has another order in each process."""
        if type(value) in (set, frozenset) and len(value) > 1:
            return None if set(map(type, value)) <= {int, float} else sorted(value, key=repr)
        return None

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if value is str:
            return NotImplemented
        if issubclass(cls, type):
            return _reduce_class(value)
        if cls is types.FunctionType:
            return _reduce_function(value)
        if cls is types.CodeType:  # Without its file and line numbers.
            constants = [
                sorted(map(repr, c)) if type(c) is frozenset else c for c in value.co_consts
            ]
            return _as("code", value.co_code, constants, value.co_names)
        if issubclass(cls, types.ModuleType):
            return _as(value.__name__, _attributes(value) if object_graph.is_own(value) else None)
        if issubclass(cls, np.ndarray):
            return self._reduce_array(value)
        if issubclass(cls, torch.Tensor):
            return self._reduce_tensor(value)
        return _reduce_other(value)

    def _reduce_array(self, array: Any) -> Any:
        if array.dtype.hasobject or type(array) not in (np.ndarray, np.memmap):
            return NotImplemented
        place = _place_in_file(array)
        if place is None:
            self._write_values(np.asarray(array))
        return _as("array", array.dtype, array.shape, place)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_wrapper or tensor.is_meta or not is_dense:
            return NotImplemented
        self._write_values(torch_private.without_subclass(tensor))
        form = str(tensor.dtype), str(tensor.device), tuple(tensor.shape), tensor.requires_grad
        return _as("tensor", type(tensor), form, vars(tensor))

    def _write_values(self, values: Any) -> None:
        """In pieces, because a view may have to be copied, and may be far larger than memory."""
        if values.nbytes > _PIECE_BYTES and values.ndim:
            rows = _PIECE_BYTES * len(values) // values.nbytes
            for start in range(0, len(values), max(rows, 1)):
                self._write_values(values[start : start + rows] if rows else values[start])
        elif isinstance(values, torch.Tensor):
            dense = values.cpu().resolve_conj().resolve_neg().contiguous()
            # Unlike .numpy(), this leaves the user's tensor resizable.
            self._output.write(ctypes.string_at(dense.data_ptr(), dense.nbytes))
        else:
            self._output.write(values.tobytes())


def _place_in_file(array: Any) -> tuple[Any, ...] | None:
    """For a view of a file that is mapped read-only."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename):
        return None
    status, offset = os.stat(whole.filename), whole.offset + array.ctypes.data - whole.ctypes.data
    return str(whole.filename), status.st_size, status.st_mtime_ns, offset, array.strides


@functools.lru_cache(maxsize=256)
def _ancestry(cls: Any) -> set[str]:
    return {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}


def _reduce_other(value: Any) -> Any:
    cls: Any = type(value)
    names = _ancestry(cls)
    if names & _LOCKS or rng.is_global(value) or value is sys.stdout or value is sys.stderr:
        return _as(cls.__name__)
    if names & _KEPT_ELSEWHERE:
        raise Incomparable(f"it holds a {cls.__name__}, whose state is kept elsewhere")
    if "multiprocessing.sharedctypes.SynchronizedBase" in names:
        return _as("shared", value.get_obj())
    if issubclass(cls, (ctypes._SimpleCData, ctypes.Array)):
        return _as("ctypes", bytes(value))
    if issubclass(cls, functools._lru_cache_wrapper):
        return _as("cached", value.__wrapped__, _cached_results(value))
    if cls is types.MemberDescriptorType:
        return _as(value.__name__)
    return NotImplemented


def _cached_results(cached: Any) -> list[Any] | None:
    """The program may change one, as it would a global. A bounded cache's dict has only links."""
    if not object_graph.is_own(cached.__wrapped__):
        return None
    is_bounded = cached.cache_info().maxsize is not None
    return [part for part in gc.get_referents(cached) if not (is_bounded and type(part) is dict)]


def _has_unique_name(definition: Any) -> bool:
    """Not a lambda, nor one that a function has made."""
    return "<" not in definition.__qualname__


def _reduce_class(cls: type) -> Any:
    if not object_graph.is_own(cls) and _has_unique_name(cls):
        return _as(f"{cls.__module__}.{cls.__qualname__}")
    return _as(cls.__qualname__, cls.__bases__, _attributes(cls))


def _attributes(owner: Any) -> dict[str, Any]:
    """Less those that Python keeps for itself, some of which appear as the owner is used."""
    return {
        name: value
        for name, value in vars(owner).items()
        if name not in _PYTHONS_OWN and (not name.endswith("__") or callable(value))
    }


def _reduce_function(function: types.FunctionType) -> Any:
    code, closure = function.__code__, function.__closure__
    defaults = function.__defaults__, function.__kwdefaults__
    if object_graph.is_own(function):
        used = object_graph.globals_of(function)
        return _as("function", code, defaults, closure, vars(function), used)
    name = f"{function.__module__}.{function.__qualname__}"
    return _as(name, closure) if _has_unique_name(function) else _as(name, closure, code, defaults)
