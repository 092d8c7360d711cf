"""A read-only list that workers can read without copying it."""

from __future__ import annotations

import array
import io
import operator
import pickle
import types
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context
from typing import Any, TypeVar, overload

import cloudpickle
import torch

from shmloader._base import AVAILABLE
from shmloader._transport import Arena

_T = TypeVar("_T")

_OFFSET_BYTES = 8
_LEAST_SHARED_BYTES = 64 * 1024  # Less is not worth a descriptor.


class SharedList(Sequence[_T]):
    """Picklable items, packed once into anonymous shared memory.

    Reading a Python list writes reference counts, so each forked worker slowly copies it. Reading
    this writes nothing. Each read unpickles a new object, so changing that object changes no item.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        # The script's own classes stay beside the pickles: a spawned worker may not import them.
        self._classes: list[type] = []
        data, ends = bytearray(), array.array("q", [0])
        for position, item in enumerate(items):
            data += _pickle(item, position, self._classes)
            ends.append(len(data))
        self._store(len(ends) - 1, memoryview(ends).cast("B"), data)

    def _store(self, length: int, *parts: Any) -> None:
        """The layout is `length + 1` offsets, and then the pickles that they point to."""
        size = sum(map(len, parts))
        arena = Arena.create(size) if AVAILABLE and size >= _LEAST_SHARED_BYTES else None
        memory = arena.memory if arena else memoryview(bytearray(size))
        start = 0
        for part in parts:
            memory[start : start + len(part)] = part
            start += len(part)
        self._open(length, arena, memory)

    def _open(self, length: int, arena: Arena | None, memory: memoryview) -> None:
        self._length, self._arena, self._memory = length, arena, memory
        split = (length + 1) * _OFFSET_BYTES
        self._offsets, self._data = memory[:split].cast("q"), memory[split:]

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...
    def __getitem__(self, index: Any) -> Any:
        if type(index) is not int:
            if isinstance(index, slice):
                return [self[position] for position in range(self._length)[index]]
            index = operator.index(index)
        if index < 0:
            index += self._length
        if not 0 <= index < self._length:
            raise IndexError("SharedList index out of range")
        offsets = self._offsets
        pickled = self._data[offsets[index] : offsets[index + 1]]
        return _Unpickler(pickled, self._classes).load() if self._classes else pickle.loads(pickled)

    def __iter__(self) -> Iterator[_T]:
        return map(self.__getitem__, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {self._length} items>"

    def __getstate__(self) -> dict[str, Any]:
        """A process that is being spawned shares the memory. Any other copy has its own."""
        shares = self._arena and context.get_spawning_popen() is not None
        state = {k: v for k, v in vars(self).items() if k not in ("_arena", "_offsets", "_data")}
        return {**state, "_memory": self._arena if shares else bytes(self._memory)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        memory = state["_memory"]
        if isinstance(memory, Arena):
            self._open(self._length, memory, memory.memory)
        else:
            self._store(self._length, memory)


def _pickle(item: object, position: int, classes: list[type]) -> bytes:
    if type(item) in (str, bytes, int, float):
        return pickle.dumps(item, protocol=4)
    try:
        _Pickler(file := io.BytesIO(), classes).dump(item)
    except Exception as error:
        raise TypeError(f"SharedList cannot pickle item {position}: {error}") from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, classes: list[type]) -> None:
        super().__init__(file, protocol=4)
        self._classes = classes

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            if obj not in self._classes:
                self._classes.append(obj)
            return _script_class, (self._classes.index(obj),)
        if isinstance(obj, (type, types.FunctionType)) and "<" in obj.__qualname__:
            return pickle.loads, (cloudpickle.dumps(obj),)  # It is local, or a lambda.
        is_dense = type(obj) is torch.Tensor and obj.layout is torch.strided and obj.is_leaf
        if is_dense and obj.untyped_storage().nbytes() > obj.nbytes:  # A view takes all of it.
            return obj.detach().clone().requires_grad_(obj.requires_grad).__reduce_ex__(4)
        return NotImplemented


def _script_class(position: int) -> type:
    raise pickle.UnpicklingError("only a SharedList can read its items")


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: memoryview, classes: list[type]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._classes = classes

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._classes.__getitem__ if found is _script_class else found
