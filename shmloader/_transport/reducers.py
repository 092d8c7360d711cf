"""Reduces unusual tensors and arrays to the plain ones that the extension carries."""

from __future__ import annotations

import operator
import pickle
from typing import Any

import numpy as np
import torch

from shmloader._base import torch_private

ACCELERATOR_CURE = (
    "Keep the dataset and the collate function on the CPU, and move each batch to the device in "
    "the training loop."
)


def reduce_tensor(tensor: torch.Tensor) -> Any:
    """For a Tensor or Parameter that is not plain."""
    if not tensor.is_cpu or (tensor.requires_grad and not tensor.is_leaf):
        return torch_private.reduce_tensor(tensor)  # CUDA IPC, a meta tensor, or stock's refusal.
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter, (tensor.detach(), tensor.requires_grad)
    if tensor.requires_grad:
        return _with_grad, (tensor.detach(), True)
    if tensor.is_quantized:
        is_view = tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()
        return (tensor.clone() if is_view else tensor).__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if tensor.is_conj():
        return _conjugate, (tensor.conj(),)
    if tensor.is_neg():
        return _with_grad, (tensor.resolve_neg(), False)
    return torch_private.reduce_tensor(tensor)


def reduce_subclass(tensor: torch.Tensor) -> Any:
    """The subclass's own reduction, with its data as a view rather than a whole storage."""
    reduced = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    if isinstance(reduced, str) or not tensor.is_cpu:
        return reduced
    data = _Lazy(tensor)
    return torch_private.replace_tensor_data(reduced, _with_grad, (data, tensor.requires_grad))


class _Lazy:
    """Pickles as a subclass's data. Wrapper subclasses have none, and are never asked."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> Any:
        return operator.getitem, ((torch_private.without_subclass(self._tensor),), 0)


def reduce_storage(storage: torch.UntypedStorage) -> Any:
    if storage.device.type != "cpu":
        raise RuntimeError(
            f"A worker cannot send this tensor from the device '{storage.device}'. "
            + ACCELERATOR_CURE
        )
    return _storage_of, (torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage),)


def reduce_array(array: np.ndarray[Any, Any]) -> Any:
    """For an ndarray whose dtype is not a built-in number."""
    if array.dtype.hasobject or array.nbytes == 0 or array.dtype.kind == "T":
        return NotImplemented
    order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    flat = np.ascontiguousarray(array.T if order == "F" else array).reshape(-1)
    data = np.ndarray(flat.nbytes, np.uint8, flat.view(np.dtype((np.void, flat.itemsize))))
    return np.ndarray, (array.shape, array.dtype, data, 0, None, order)


def reduce_permuted(array: np.ndarray[Any, Any]) -> Any:
    """Keeps the order in which the axes of a dense array lie in memory."""
    axes = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
    dense = array.transpose(axes)
    if not dense.flags.c_contiguous or array.dtype.kind in "MmT" or array.dtype.hasobject:
        return NotImplemented
    return np.transpose, (dense, np.argsort(axes).tolist())


def pickling_keeps_axis_order() -> bool:
    """Stock's batches are pickled. It does on Python 3.14 with a recent NumPy."""
    array = np.zeros((2, 2, 2)).swapaxes(1, 2)
    return bool(pickle.loads(pickle.dumps(array)).strides == array.strides)


def _with_grad(tensor: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    return tensor.requires_grad_(requires_grad)


def _conjugate(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.conj()


def _storage_of(data: torch.Tensor) -> Any:
    storage, start = data.untyped_storage(), data.storage_offset()
    # It arrives inside a larger storage if it overlapped another.
    return storage if storage.nbytes() == len(data) else storage[start : start + len(data)]
