"""A Python object to a pickle skeleton plus leaves, and back."""

from __future__ import annotations

import copyreg
import pickle
import types
import weakref
from collections import UserDict
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch

from shmloader._base import AVAILABLE, native, torch_private

from . import reducers

# Read on every use, because libraries register their reducers when a dataset first imports them.
_REGISTERED: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_OURS: dict[Any, Any] = {
    torch_private.reduce_tensor: reducers.reduce_tensor,
    torch_private.reduce_storage: reducers.reduce_storage,
}
_REDUCE_PERMUTED = reducers.reduce_permuted if reducers.pickling_keeps_axis_order() else None

# Classes and functions that spawned workers got by value, since they cannot import them. A worker
# names them by key, so that batches arrive as the caller's own.
_originals: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_copies: dict[int, tuple[int, Any]] = {}


def remember_original(definition: Any) -> int:
    _originals[id(definition)] = definition
    return id(definition)


def remember_copy(key: int, definition: Any) -> None:
    _copies[id(definition)] = key, definition


def _original(key: int) -> Any:
    """A cache gives what one worker has pickled to the others too."""
    return next((copy for known, copy in _copies.values() if known == key), None) or _originals[key]


def reduce_definition(obj: Any) -> Any:
    """For a class or function. The result means something only in this job."""
    return (_original, (_copies[id(obj)][0],)) if id(obj) in _copies else NotImplemented


def _reduce_unusual(obj: Any) -> Any:
    cls = type(obj)
    if isinstance(obj, (type, types.FunctionType)):
        return reduce_definition(obj)
    if reducer := _REGISTERED.get(cls) or copyreg.dispatch_table.get(cls):
        return _OURS.get(reducer, reducer)(obj)
    if cls is np.ndarray:
        return reducers.reduce_array(obj)
    if isinstance(obj, torch.Tensor):
        return reducers.reduce_subclass(obj)
    return NotImplemented


if AVAILABLE:
    native.bind_codec(native.leaf_at, pickle.loads, _reduce_unusual, _REGISTERED, _copies, UserDict)


class _Pickler(pickle.Pickler):
    """A subclass, so that an instance can have a `reducer_override`."""


def encode(obj: object) -> native.Collector:
    """Afterwards only the collector refers to the leaves, if the caller drops `obj`."""
    collector = native.Collector(
        _REGISTERED[torch.Tensor] is torch_private.reduce_tensor,
        np.ndarray not in _REGISTERED and np.ndarray not in copyreg.dispatch_table,
        _REDUCE_PERMUTED,
    )
    pickler = _Pickler(collector, 4)
    pickler.reducer_override = collector.reduce  # type: ignore[method-assign]
    pickler.dump(obj)
    return collector


def dumps(obj: object) -> bytes:
    """Self-contained bytes, for what travels outside the ring."""
    return torch_private.outside_modes(lambda: native.pack(encode(obj)))


def loads(data: bytes) -> Any:
    return torch_private.outside_modes(native.unpack, data) if data[0] == 0 else pickle.loads(data)
