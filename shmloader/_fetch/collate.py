"""Default collation in native code, wherever that gives exactly torch's result."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from shmloader._base import AVAILABLE, MAY_PATCH, native, torch_private

from .numpy_collation import numpy_collate

# The types that the native code collates without asking torch's map.
_PLAIN: tuple[type, ...] = (
    torch.Tensor,
    np.memmap,
    bool,
    int,
    float,
    str,
    bytes,
    tuple,
    list,
    dict,
)
_PLAIN_OF_NUMPY: tuple[type, ...] = (np.ndarray, *np.sctypeDict.values())


def redirect_into_ring() -> None:
    """Makes a worker's collation allocate in its ring. The user's entries in torch's map stay."""
    if not MAY_PATCH:
        return
    native.let_libraries_borrow()
    torch_private.redirect_shared_storage(lambda size: native.empty_bytes(size).untyped_storage())
    functions = torch_private.collate_fn_map
    if functions.get(torch.Tensor) is torch_private.collate_tensors:
        functions[torch.Tensor] = _stack_tensors
    if functions.get(np.ndarray) is torch_private.collate_arrays:
        functions[np.ndarray] = _stack_arrays


def _stack(batch: Sequence[Any]) -> Any:
    """Stacks the samples in native code. Returns None unless they are plain and alike."""
    if torch_private.modes_can_change_operators():
        return None
    return native.collate(False, lambda _: None, batch)


def _stack_tensors(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    stacked = _stack(batch)
    if stacked is None:
        return torch_private.collate_tensors(batch, collate_fn_map=collate_fn_map)
    return stacked


def _stack_arrays(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    # Stock turns arrays into tensors and collates those, perhaps with the user's function.
    if collate_fn_map and collate_fn_map.get(torch.Tensor) is _stack_tensors:
        stacked = _stack(batch)
        if stacked is not None:
            return stacked
    return torch_private.collate_arrays(batch, collate_fn_map=collate_fn_map)


class NativeCollate:
    """Stands in for `default_collate` or `numpy_collate`, for each batch at which it `applies`."""

    def __init__(self, as_arrays: bool) -> None:
        self.as_arrays = as_arrays
        self.function: Callable[[Any], Any] = (
            _collate_arrays
            if as_arrays
            else functools.partial(native.collate, False, default_collate)
        )
        self._map: dict[Any, Any] = {}
        self._map_is_plain = False

    @classmethod
    def replacing(cls, collate_fn: Any) -> NativeCollate | None:
        is_known = collate_fn is default_collate or collate_fn is numpy_collate
        return cls(collate_fn is numpy_collate) if AVAILABLE and is_known else None

    def applies(self) -> bool:
        if torch_private.collate_fn_map != self._map:
            self._map = dict(torch_private.collate_fn_map)
            self._map_is_plain = _leaves_plain_types_alone(self._map)
        return self._map_is_plain and not torch_private.modes_can_change_operators()


def _collate_arrays(samples: Any) -> Any:
    try:
        return native.collate(True, numpy_collate, samples)
    except TypeError:
        pass  # A column's error cannot name its field.
    return numpy_collate(samples)


def _leaves_plain_types_alone(functions: dict[Any, Any]) -> bool:
    """Whether torch's collate map treats plain types as stock does. Anyone may change that map."""
    ours = {
        _stack_tensors: torch_private.collate_tensors,
        _stack_arrays: torch_private.collate_arrays,
    }
    stock = torch_private.stock_collate_functions()
    for key in {*stock, *functions}:
        function = functions.get(key)
        if key in stock:
            if next((b for a, b in ours.items() if a is function), function) is not stock[key]:
                return False
        elif any(issubclass(cls, key) for cls in _PLAIN + _PLAIN_OF_NUMPY):
            return False
    return True
