"""Moves the tensors of a batch to a device, and keeps the batch's structure."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shmloader._base import object_graph, torch_private


def require_device(given: Any) -> torch.device:
    """It starts no accelerator, for a fork would then be unsafe."""
    if isinstance(given, bool) or not isinstance(given, (str, int, torch.device)):
        raise TypeError(f"device must be a torch.device, its name or None, not {given!r}")
    try:
        device = torch.device(given)
        if device.type != _accelerator_type():
            torch.empty(0, device=device)
        elif (device.index or 0) >= (count := torch.accelerator.device_count()):
            raise RuntimeError(f"this machine has {count} of that kind")
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise ValueError(f"device={given!r} is not available here: {cause}") from None
    return device


def _accelerator_type() -> str | None:
    try:
        accelerator = torch.accelerator.current_accelerator()
    except RuntimeError:  # As torch 2.6 says that there is none.
        return None
    return accelerator.type if accelerator else None


def has_streams(device: torch.device) -> bool:
    """MPS shares its memory with the CPU, and can neither pin nor run a second stream."""
    return device.type == _accelerator_type() and device.type != "mps"


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Gives `change` each tensor and each object with a `to`. What holds neither stays as it is."""
    changed: dict[int, tuple[Any, Any]] = {}

    def visit(part: Any) -> Any:
        if type(part) in object_graph.SCALARS:
            return part
        if id(part) not in changed:
            moves_itself = callable(getattr(type(part), "to", None))
            changed[id(part)] = part, change(part) if moves_itself else _rebuilt(part, visit)
        return changed[id(part)][1]

    try:
        return visit(value)
    finally:
        changed.clear()  # `visit` refers to itself, so this would wait for the collector.


def _rebuilt(value: Any, visit: Callable[[Any], Any]) -> Any:
    parts: dict[Any, Any]
    assign: Callable[[Any, Any, Any], None] = operator.setitem
    if isinstance(value, Mapping):
        parts = dict(value)
    elif isinstance(value, (tuple, MutableSequence)) and not isinstance(value, bytearray):
        parts = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        assign = object.__setattr__
    else:
        return value
    moved = {key: new for key, part in parts.items() if (new := visit(part)) is not part}
    if not moved:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))([*(parts | moved).values()])
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(parts | moved)  # type: ignore[call-arg]
    twin = copy.copy(value)
    if not isinstance(value, (dict, list)):  # It keeps its items in an attribute.
        for name, store in getattr(twin, "__dict__", {}).items():
            if isinstance(store, (dict, list)) and assign is not object.__setattr__:
                vars(twin)[name] = copy.copy(store)
    for key, part in moved.items():
        assign(twin, key, part)
    return twin


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    return is_dense and not (value.requires_grad or value.is_nested or value.is_quantized)


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Always a copy, because torch guards only memory that it pinned, and only against reuse."""
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def pin_leaves(batch: Any) -> Any:
    return map_leaves(batch, lambda leaf: _pinned_copy(leaf) if _is_plain(leaf) else leaf)


def move(batch: Any, device: torch.device, is_ours: bool) -> Any:
    """Unless it `is_ours`, the dataset may keep a part of the batch, which `to` must not change."""

    def move_leaf(leaf: Any) -> Any:
        leaf = leaf if is_ours or isinstance(leaf, torch.Tensor) else copy.copy(leaf)
        return leaf if (moved := leaf.to(device)) is None else moved

    return map_leaves(batch, move_leaf)


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for the process, because an allocator keeps a pool of memory for each stream."""
    return torch.Stream(device)


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    index, before = (
        torch.accelerator.current_device_index(),
        torch.accelerator.current_stream(stream.device),
    )
    try:
        torch.accelerator.set_stream(stream)
        yield
    finally:
        torch.accelerator.set_stream(before)
        torch.accelerator.set_device_index(index)


class Transfer(TorchFunctionMode):
    """One batch's copies. In this mode, each plain `tensor.to(device)` runs on the side stream.

    Any other operator runs as it would have, once the copies that it reads are handed over. So an
    object's own `to` may do whatever it likes.
    """

    def __init__(self, device: torch.device, is_ours: bool) -> None:
        super().__init__()
        self._device, self._is_ours = device, is_ours
        self._copies: dict[int, torch.Tensor] = {}
        self._done: torch.Event | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_move = func is torch.Tensor.to and _is_plain(args[0])
        if is_move and torch_private.plain_move(args[1:], kwargs) == self._device:
            return self._copy(args[0])
        if any(id(tensor) in self._copies for tensor in torch_private.tensors_in((args, kwargs))):
            self.hand_over()
        return func(*args, **kwargs)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        source = tensor if self._is_ours and tensor.is_pinned() else _pinned_copy(tensor)
        with _on(side := _side_stream(self._device)):
            result = source.to(self._device, non_blocking=True)
            self._done = side.record_event()
        self._copies[id(result)] = result
        return result

    def hand_over(self) -> None:
        """Makes the copies safe on the current stream: to read, and then to free."""
        if self._done is not None:
            stream = torch.accelerator.current_stream(self._device)
            stream.wait_event(self._done)
            for tensor in self._copies.values():
                tensor.record_stream(stream)
