"""A sample as the bytes of a store's entry, and back.

An entry is a table of sizes, a pickle, and the large buffers that the pickle refers to. Unlike a
batch in a ring it may be read by another build, so files name the functions here that rebuild.
"""

from __future__ import annotations

import hashlib
import io
import pickle
import struct
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shmloader._base import native, torch_private
from shmloader._transport import codec, reducers

from . import images

Pieces = tuple[Any, ...]  # Bytes objects and flat arrays of bytes.

_START = struct.Struct("<QQ")  # The size of the pickle, and the number of buffers.
_ALIGNMENT = 64
_SORTABLE = {int, float, str, bytes, tuple}
_LARGE = 32 << 10  # Anything smaller is cheaper to copy than to keep apart.


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, is_for_this_job: bool) -> None:
        # pickle would hand a read-only buffer back as one, so it only sees empty placeholders.
        placeholders: list[pickle.PickleBuffer] = []
        super().__init__(
            file, 5, buffer_callback=lambda each: not placeholders or each is not placeholders[-1]
        )
        self._placeholders, self._is_for_this_job = placeholders, is_for_this_job
        self.buffers: list[Any] = []
        self.images: dict[int, Any] = {}  # By the position of their pixels among the buffers.

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if issubclass(cls, (type, types.FunctionType)):
            return codec.reduce_definition(value) if self._is_for_this_job else NotImplemented
        if issubclass(cls, torch.Tensor):
            return self._reduce_tensor(value)
        if issubclass(cls, np.ndarray):
            return self._reduce_array(value)
        if cls is images.LeftInStore:
            pixels, rest = images.take_apart(value.image)
            return images.StoredImage, (self._apart(pixels), *rest)
        if images.is_undecoded_jpeg(value):
            data, rest = images.take_apart_undecoded(value)
            return images.reopen, (self._apart(data), *rest)
        if images.is_image(value):
            pixels, rest = images.take_apart(value)
            if len(pixels) >= _LARGE:
                self.images[len(self.buffers)] = value
            return images.rebuild, (self._apart(pixels), *rest)
        return NotImplemented

    def _apart(self, data: Any) -> Any:
        if len(data) < _LARGE:
            return bytes(data)
        self.buffers.append(data)
        self._placeholders.append(pickle.PickleBuffer(bytearray()))
        return self._placeholders[-1]

    def _reduce_array(self, array: Any) -> Any:
        cls = type(array)
        if cls not in (np.ndarray, np.memmap) and getattr(array, "__dict__", None):
            methods: Any = cls.__reduce__, cls.__reduce_ex__
            if methods == (np.ndarray.__reduce__, np.ndarray.__reduce_ex__):
                raise ValueError(f"a pickle loses the attributes of a {cls.__name__}")
        if cls is not np.ndarray or array.dtype.hasobject or not array.nbytes:
            return NotImplemented
        if not (array.flags.c_contiguous or array.flags.f_contiguous):
            array = array.copy("K")
        dtype = array.dtype.str if array.dtype.isbuiltin == 1 else array.dtype
        data = self._apart(array.ravel("K").view(np.uint8))
        return _array, (data, dtype, array.shape, array.strides)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_cpu or (tensor.requires_grad and not tensor.is_leaf):
            raise ValueError("a tensor is on a device, or part of an autograd graph")
        is_strided = tensor.layout is torch.strided and not tensor.is_nested
        if type(tensor) is torch.nn.Parameter or not is_strided:
            return NotImplemented
        if type(tensor) is not torch.Tensor or vars(tensor):
            return reducers.reduce_subclass(tensor)
        if tensor.requires_grad or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
            return reducers.reduce_tensor(tensor)
        if not tensor.is_contiguous():
            tensor = tensor.clone()  # Dense, with its axes in the same order.
        data: Any = b""
        if tensor.nbytes:
            # Unlike .numpy(), this leaves the user's tensor resizable.
            memory = native.memory_at(tensor.data_ptr(), tensor.nbytes)
            data = bytes(memory) if tensor.nbytes < _LARGE else np.asarray(_Held(tensor))
        dtype = str(tensor.dtype).removeprefix("torch.")
        return _tensor, (self._apart(data), dtype, tuple(tensor.shape), tensor.stride())


class _Held:
    """Shows NumPy the bytes of a dense tensor, and keeps it alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        place = {"data": (tensor.data_ptr(), True), "shape": (tensor.nbytes,)}
        self.__array_interface__ = {**place, "typestr": "|u1", "version": 3}


def _is_ours_to_keep(data: Any) -> bool:
    return type(data) is memoryview and not data.readonly


def _array(data: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    own = data if _is_ours_to_keep(data) else np.frombuffer(data, np.uint8).copy()
    return np.ndarray(shape, dtype, own, 0, strides)


def _tensor(data: Any, name: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    dtype = getattr(torch, name)
    if _is_ours_to_keep(data):
        return torch.frombuffer(data, dtype=dtype).as_strided(shape, strides).detach()
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if tensor.nbytes:
        native.memory_at(tensor.data_ptr(), tensor.nbytes)[:] = data
    return tensor


class _PrintPickler(_Pickler):
    def persistent_id(self, value: Any) -> Any:
        """Equal sets may have different orders. Members that are objects keep the set's."""
        if type(value) not in (set, frozenset):
            return None
        return sorted(value, key=repr) if set(map(type, value)) <= _SORTABLE else None


def _dump(
    value: Any, is_for_this_job: bool, kind: type[_Pickler] = _Pickler, has_memo: bool = True
) -> tuple[bytes, _Pickler]:
    pickler = kind(file := io.BytesIO(), is_for_this_job)
    pickler.fast = not has_memo
    torch_private.outside_modes(pickler.dump, value)
    return file.getvalue(), pickler


class Packed:
    """An entry that is yet to be written. Making one raises if the value cannot be kept whole.

    Until `detach`, it has views of the value, which therefore must not change.
    """

    def __init__(self, value: Any, is_for_this_job: bool) -> None:
        self._pickled, pickler = _dump(value, is_for_this_job)
        self._buffers, self._images = pickler.buffers, pickler.images

    def detach(self) -> None:
        self._buffers, self._images = list(map(bytes, self._buffers)), {}

    def pieces(self) -> Pieces:
        sizes = struct.pack(f"<{len(self._buffers)}Q", *map(len, self._buffers))
        pieces = [_START.pack(len(self._pickled), len(self._buffers)) + sizes + self._pickled]
        end = len(pieces[0])
        for buffer in self._buffers:
            padding = -end % _ALIGNMENT
            pieces += bytes(padding), buffer
            end += padding + len(buffer)
        return tuple(pieces)

    def copy(self) -> Any:
        """A value that shares nothing with the one that was packed."""
        # Copying an image is faster than making one from its pixels.
        buffers = [
            self._images.get(position) or memoryview(buffer).toreadonly()
            for position, buffer in enumerate(self._buffers)
        ]
        return torch_private.outside_modes(_load, self._pickled, buffers)


def unpack(entry: memoryview) -> Any:
    """The value may keep a writable entry's memory. From a read-only one it copies."""
    size, count = _START.unpack_from(entry)
    start = _START.size + 8 * count
    end, buffers = start + size, []
    for length in struct.unpack_from(f"<{count}Q", entry, _START.size) if count else ():
        end += -end % _ALIGNMENT + length
        buffers.append(entry[end - length : end])
    return torch_private.outside_modes(_load, entry[start : start + size], buffers)


def _load(pickled: Any, buffers: list[Any]) -> Any:
    return pickle.loads(pickled, buffers=buffers)


def fingerprint(value: Any) -> int | None:
    """Equal for equal values in one process. None if the value cannot be stored."""
    # With a memo, a pickle depends on which equal strings are the same object. A cycle needs one.
    for has_memo in (False, True):
        try:
            pickled, pickler = _dump(value, True, _PrintPickler, has_memo)
        except Exception:
            continue
        return native.checksum((pickled, *pickler.buffers))
    return None


def portable_fingerprint(value: Any) -> bytes:
    """Equal in any process, so it leaves out the order of dicts and a tensor's attributes."""
    return hashlib.sha256(repr(_outline(value, 8)).encode()).digest()


def _outline(value: Any, depth: int) -> Any:
    if isinstance(value, (str, bytes, int, float, type(None))):
        return value if type(value).__module__ == "builtins" else str(value)
    if isinstance(value, torch.Tensor) and value.layout is torch.strided:
        return fingerprint(torch_private.without_subclass(value))
    if isinstance(value, (np.ndarray, np.generic)):
        return fingerprint(np.asarray(value))
    if images.is_image(value):
        return images.pillow_version(), value.mode, value.size, fingerprint(value.tobytes())
    if not depth:
        return None
    if isinstance(value, (set, frozenset)):
        return sorted(repr(_outline(each, depth - 1)) for each in value)
    if isinstance(value, Mapping):
        return sorted(repr(_outline(each, depth - 1)) for each in value.items())
    if isinstance(value, (list, tuple)):
        return [_outline(each, depth - 1) for each in value]
    if getattr(value, "__dict__", None):
        return type(value).__name__, _outline(vars(value), depth - 1)
    return fingerprint(value)
