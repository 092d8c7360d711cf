"""Serialises a job once for all workers that are started by spawn or forkserver."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import io
import os
import pickle
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing import context
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar

import cloudpickle
import torch

from shmloader._base import torch_private
from shmloader._transport import Arena, Descriptor, Job, codec, reducers

from . import main_script

_LARGE_BYTES = 64 * 1024
_ALIGNMENT = 64

# Where the storages that an earlier shipment moved now live. They keep their arena open.
_moved: weakref.WeakKeyDictionary[Any, tuple[Arena, int, int]] = weakref.WeakKeyDictionary()
# In a worker, the shipment that is being opened.
_opening: list[Shipment] = []


@dataclass
class Shipment:
    """Small enough for a pipe, so that starting one worker does not wait for it to read."""

    is_iterable: bool
    pickled: Arena | None = None
    # What multiprocessing must pickle for each child: descriptors and torch's shared storages.
    handles: list[Any] = field(default_factory=list)
    shares_tensors: bool = False  # Whether large ones were moved into memory that workers share.

    def open(self) -> Job:
        assert self.pickled is not None
        _opening.append(self)
        try:
            opened: tuple[Job, list[tuple[int, Any]]] = pickle.loads(self.pickled.memory)
        finally:
            _opening.pop()
            self.pickled, self.handles = None, []
        job, definitions = opened
        for key, definition in definitions:
            codec.remember_copy(key, definition)
        return job


@contextlib.contextmanager
def ship(job: Job) -> Iterator[Shipment]:
    """The shipment is valid inside the block."""
    shipment = Shipment(job.is_iterable)
    with contextlib.ExitStack() as cleanup:
        packing = _Packing(shipment.handles, cleanup)
        shipment.pickled = _serialise(job, packing)
        shipment.shares_tensors = packing.has_large_storages
        yield shipment


def _serialise(job: Job, packing: _Packing) -> Arena:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, packing)
    # Locks and shared values can be pickled only for a process that is starting.
    context.set_spawning_popen(packing)  # type: ignore[arg-type]
    try:
        pickler.dump((job, _Later(pickler.definitions)))
    except Exception as error:
        # The first sentence is the one that stock warns with.
        _add_note(
            error,
            "Got pickle error when attempting to start a worker Process. "
            f"shmloader could not send {_culprit(job)} to its workers.",
        )
        raise
    finally:
        context.set_spawning_popen(None)
    packing.move_large_storages()
    arena = Arena.create(buffer.tell())
    arena.memory[: buffer.tell()] = buffer.getbuffer()
    return arena


def _add_note(error: Exception, note: str) -> None:
    if len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]}\n{note}",)


def _culprit(job: Job) -> str:
    parts = {"dataset": job.dataset, "collate_fn": job.collate_fn, "worker_init_fn": job.init_fn}
    return next((f"the {name}" for name, part in parts.items() if not _can_pickle(part)), "the job")


def _can_pickle(obj: object, trying: frozenset[int] = frozenset()) -> bool:
    outer = context.get_spawning_popen()
    with contextlib.ExitStack() as cleanup, open(os.devnull, "wb") as sink:
        trial = _Packing([], cleanup)
        context.set_spawning_popen(trial)  # type: ignore[arg-type]
        try:
            _Pickler(sink, trial, trying).dump(obj)
        except Exception:
            return False
        finally:
            context.set_spawning_popen(outer)
    return True


class _Packing:
    """Collects what goes beside the pickle. To multiprocessing it is the starting process."""

    def __init__(self, handles: list[Any], cleanup: contextlib.ExitStack) -> None:
        self._handles = handles
        self._cleanup = cleanup
        self._positions: dict[int, int] = {}
        self._large: list[tuple[torch.UntypedStorage, int]] = []
        self._large_bytes = 0
        self.has_large_storages = False
        self._new_arena = self.add(None)

    def add(self, handle: Any) -> int:
        if id(handle) not in self._positions:
            self._positions[id(handle)] = len(self._handles)
            self._handles.append(handle)
        return self._positions[id(handle)]

    def duplicate_for_child(self, fd: int) -> int:
        own = os.dup(fd)
        self._cleanup.callback(os.close, own)
        return self.add(Descriptor(own))

    def DupFd(self, position: int) -> _Inherited:
        return _Inherited(position)

    def place(self, storage: torch.UntypedStorage) -> tuple[int, int]:
        """The handle of the arena that will hold a large storage, and its offset there."""
        self.has_large_storages = True
        if storage in _moved:
            arena, offset, address = _moved[storage]
            if address == storage.data_ptr():
                return self.add(arena), offset
        offset = self._large_bytes
        self._large.append((storage, offset))
        self._large_bytes += -(-storage.nbytes() // _ALIGNMENT) * _ALIGNMENT
        return self._new_arena, offset

    def move_large_storages(self) -> None:
        """As in stock, the caller's own tensors become the shared ones."""
        if not self._large:
            return
        arena = self._handles[self._new_arena] = Arena.create(self._large_bytes)
        while self._large:
            storage, offset = self._large.pop()
            torch_private.move_storage(storage, _view(arena, offset, storage.nbytes()))
            _moved[storage] = arena, offset, storage.data_ptr()


@dataclass
class _Inherited:
    position: int

    def detach(self) -> int:
        descriptor: Descriptor = _handle(self.position)
        return descriptor.fd


@dataclass
class _Later:
    """Pickles as what its list holds by then."""

    items: list[Any]

    def __reduce__(self) -> Any:
        return list, (tuple(self.items),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """By reference for all that the child can import; cloudpickle for the rest."""

    dispatch_table: ClassVar[Any] = ChainMap(
        ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        cloudpickle.Pickler.dispatch_table,
    )

    def __init__(self, file: Any, packing: _Packing, trying: frozenset[int] = frozenset()) -> None:
        super().__init__(file, protocol=pickle.DEFAULT_PROTOCOL)
        self._packing = packing
        self._trying = trying
        self.definitions: list[tuple[int, Any]] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is torch.UntypedStorage:
            return self._reduce_storage(obj)
        if isinstance(obj, torch.Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, Arena):
            return _handle, (self._packing.add(obj),)
        if isinstance(obj, (type, types.FunctionType)):
            return self._reduce_definition(obj)
        return NotImplemented

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_cuda:
            return _handle, (self._packing.add(tensor),)  # CUDA IPC counts each receiver.
        if type(tensor) is torch.Tensor and (tensor.is_conj() or tensor.is_quantized):
            return reducers.reduce_tensor(tensor)
        return NotImplemented

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return reducers.reduce_storage(storage)
        size = storage.nbytes()
        if storage.is_shared() or (size >= _LARGE_BYTES and not torch_private.can_move_storage()):
            return _handle, (self._packing.add(storage),)
        if size >= _LARGE_BYTES:
            return _large_storage, (*self._packing.place(storage), size)
        return _small_storage, (ctypes.string_at(storage.data_ptr(), size) if size else b"",)

    def _reduce_definition(self, definition: Any) -> Any:
        if definition.__module__ == "__main__" and _is_in_childs_script(definition):
            return NotImplemented
        reduced = super().reducer_override(definition)
        if reduced is NotImplemented or definition.__module__ == "builtins":
            return reduced
        self.definitions.append((codec.remember_original(definition), definition))
        if isinstance(definition, types.FunctionType):
            _, slots = reduced[2]
            self._refer_to_unpicklable(definition, slots["__globals__"])
        return reduced

    def _refer_to_unpicklable(self, function: types.FunctionType, used: dict[str, Any]) -> None:
        """Globals go by value, except those like a lock, of which the child has its own."""
        module = function.__globals__.get("__name__", "")
        if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
            return
        for name, value in used.items():
            if (
                id(value) not in self._trying
                and not isinstance(value, (type, types.FunctionType, types.ModuleType))
                and (module != "__main__" or main_script.child_has(name))
                and not _can_pickle(value, self._trying | {id(value)})
            ):
                used[name] = _Global(module, name)


def _is_in_childs_script(definition: Any) -> bool:
    found: Any = sys.modules["__main__"]
    path = definition.__qualname__.split(".")
    for name in path:
        found = getattr(found, name, None)
    return found is definition and main_script.child_has(path[0])


@dataclass
class _Global:
    module: str
    name: str

    def __reduce__(self) -> Any:
        return _import_global, (self.module, self.name)


def _import_global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _handle(position: int) -> Any:
    return _opening[-1].handles[position]


def _view(arena: Arena, offset: int, size: int) -> torch.UntypedStorage:
    data = torch.frombuffer(arena.memory, dtype=torch.uint8, offset=offset, count=size)
    return data.untyped_storage()


def _large_storage(position: int, offset: int, size: int) -> torch.UntypedStorage:
    return _view(_handle(position), offset, size)


def _small_storage(data: bytes) -> torch.UntypedStorage:
    storage = torch.UntypedStorage(len(data), device="cpu")
    if data:
        ctypes.memmove(storage.data_ptr(), data, len(data))
    return storage
