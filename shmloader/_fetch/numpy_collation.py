"""Default collation with ndarrays as leaves."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from shmloader._base import AVAILABLE, fields, native, torch_private


def numpy_collate(samples: Sequence[Any]) -> Any:
    """Like torch's `default_collate`, but tensors, arrays and numbers all become ndarrays.

    Arrays and NumPy scalars keep their dtype. Python ints, floats and bools become int64, float64
    and bool. Strings stay in lists.
    """
    theirs = {k: f for k, f in torch_private.collate_fn_map.items() if k not in _REPLACED}
    try:
        return torch_private.collate_with(samples, collate_fn_map={**theirs, **_FUNCTIONS})
    except _NoSuchDtype as error:
        (dtype,) = error.args
    paths = (
        path
        for sample in samples
        for path, leaf in fields.fields(sample, "sample")
        if isinstance(leaf, torch.Tensor) and leaf.dtype == dtype
    )
    raise TypeError(
        f"numpy_collate cannot convert {next(paths, 'a field')}: NumPy has no {dtype}. "
        "Convert it in the dataset, for example with .float()."
    )


class _NoSuchDtype(Exception):
    """Not a TypeError, which torch's collation would catch."""


def _to_array(sample: Any) -> Any:
    if not isinstance(sample, torch.Tensor):
        return sample
    try:
        return sample.numpy(force=True)
    except TypeError as error:
        if "ScalarType" in str(error):
            raise _NoSuchDtype(sample.dtype) from None
        raise


def _stack(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    with contextlib.suppress(TypeError):  # For a dtype that NumPy lacks.
        if AVAILABLE and (stacked := native.collate(True, lambda _: None, samples)) is not None:
            return stacked
    arrays = [_to_array(sample) for sample in samples]
    if isinstance(arrays[0], np.ma.MaskedArray):
        return np.ma.stack(arrays)
    dtypes = {getattr(array, "dtype", None) for array in arrays}
    # Left alone, np.stack would change the byte order.
    return (
        np.stack(arrays).astype(dtypes.pop(), copy=False) if len(dtypes) == 1 else np.stack(arrays)
    )


def _numbers(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    if isinstance(samples[0], (str, bytes)):  # np.str_ is a NumPy scalar too.
        return samples
    numbers = np.array(samples)
    if isinstance(samples[0], np.generic):
        return numbers
    lost_digits = numbers.dtype.kind == "f" and all(isinstance(each, int) for each in samples)
    if lost_digits or numbers.dtype.kind not in "biufc":
        raise ValueError(f"numpy_collate has no numeric dtype for {fields.short(samples)}")
    return numbers


_FUNCTIONS: dict[Any, Any] = {
    torch.Tensor: _stack,
    np.ndarray: _stack,
    (np.generic, float, int, complex): _numbers,
}
_REPLACED = (torch.Tensor, np.ndarray, (np.bool_, np.number, np.object_), float, int)
