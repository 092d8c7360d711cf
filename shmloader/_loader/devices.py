"""Moves the tensors of a batch to a device, on a side stream where the device has those."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch.overrides import TorchFunctionMode

from shmloader._base import fields, torch_private
from shmloader._transport import BATCH, Answer

from .stages import Pin, fail

# MPS shares its memory with the CPU, and cannot pin. A TPU has no `record_stream`.
_WITHOUT_SIDE_STREAMS = "mps", "tpu"
# A freed batch keeps its device memory until the step that read it has run. So the loop may be
# only this many steps ahead of the device.
MOST_STEPS_AHEAD = 4


def require_device(given: Any) -> torch.device:
    """It starts no accelerator, for a fork would then be unsafe."""
    if isinstance(given, bool) or not isinstance(given, (str, int, torch.device)):
        raise TypeError(f"device must be a torch.device, its name or None, not {given!r}")
    try:
        device = torch.device(given)
        if device.type != _accelerator_type():
            torch.empty(0, device=device)
        elif (device.index or 0) >= (count := torch.get_device_module(device).device_count()):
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


class ToDevice:
    """Runs on the loop's thread. Making one starts the accelerator.

    `steps` outlasts the epoch. It has the places of the loop's stream at the latest batches.
    """

    def __init__(
        self, device: torch.device, loader: Any, steps: deque[Any], from_workers: bool
    ) -> None:
        kind = device.type
        may = getattr(loader, "_may_use_side_stream", True) and kind not in _WITHOUT_SIDE_STREAMS
        self.has_streams = may and kind == _accelerator_type()
        if self.has_streams and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device, self._steps, self._from_workers = device, steps, from_workers

    def pinning(self) -> Pin | None:
        return Pin(_pin, self._device.index) if self.has_streams else None

    def wait_for_loop(self) -> None:
        """Comes first in `next()`, so the time counts as the loop's and Ctrl-C loses no batch."""
        if self.has_streams and len(self._steps) == MOST_STEPS_AHEAD:
            oldest: _Event = self._steps[0]  # While it is held, its event is not used again.
            with _current(self._device):
                oldest.event.synchronize()

    def deliver(self, answer: Answer, upcoming: Callable[[], Iterable[Answer]]) -> None:
        """Makes the batch ready on the current stream, and starts to copy the upcoming ones."""
        if not self.has_streams:
            self._start(answer)
            return
        with _current(self._device):
            self._steps.append(_Event(torch.accelerator.current_stream(self._device)))
        self._start(answer)
        for later in upcoming():
            self._start(later)
        if answer.transfer is not None:
            with _current(self._device):
                answer.transfer.hand_over()

    def _start(self, answer: Answer) -> None:
        if answer.kind != BATCH or answer.transfer is not None:
            return
        try:
            # The modes of this `next()` must not reach a later batch.
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch_private.modes_set_aside())
                if self.has_streams:
                    stack.enter_context(_current(self._device))
                    answer.transfer = stack.enter_context(
                        _Transfer(self._device, self._from_workers)
                    )
                answer.value = fields.map_leaves(answer.value, self._move, _moves_itself)
        except Exception as error:
            fail(answer, error, f"while moving a batch to {self._device}")

    def _move(self, leaf: Any) -> Any:
        if not _moves_itself(leaf):
            return leaf
        if not (self._from_workers or isinstance(leaf, torch.Tensor)):
            leaf = copy.copy(leaf)  # The dataset may keep it, and `to` may work in place.
        return leaf if (moved := leaf.to(self._device)) is None else moved


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _pin(batch: Any) -> Any:
    """As in stock, an object's own `pin_memory` wins."""

    def pins_itself(value: Any) -> bool:
        return callable(getattr(type(value), "pin_memory", None))

    def pin(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return _pinned_copy(leaf) if _is_dense(leaf) else leaf
        pinned = leaf.pin_memory() if pins_itself(leaf) else None
        return leaf if pinned is None else pinned

    return fields.map_leaves(batch, pin, pins_itself)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is just an array of values in CPU memory, of whatever class."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = is_wrapper or tensor.requires_grad or tensor.is_nested or tensor.is_quantized
    return tensor.is_cpu and tensor.layout is torch.strided and not is_special


def _pinned_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Always a copy, because torch guards only memory that it pinned, and only against reuse."""
    if type(tensor) is torch.Tensor:
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    own = tensor.clone() if tensor.is_pinned() else tensor
    pinned = own.pin_memory()
    return pinned if type(pinned) is type(own) else own  # Some classes do not survive pinning.


def _current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Unlike setting the device and setting it back, this makes no context on the other one."""
    if hasattr(torch.accelerator, "device_index"):  # From torch 2.8.
        return torch.accelerator.device_index(device.index)
    return torch.get_device_module(device).device(device)  # type: ignore[no-any-return]


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    """One for the process, because an allocator keeps a pool of memory for each stream."""
    return torch.Stream(device)


@contextlib.contextmanager
def _on(stream: torch.Stream) -> Iterator[None]:
    before = torch.accelerator.current_stream(stream.device)
    try:
        torch.accelerator.set_stream(stream)
        yield
    finally:
        torch.accelerator.set_stream(before)


class _Event:
    """A stream's place. Its event is used again, and never destroyed.

    That could happen on any thread, and would make a context on the thread's current GPU.
    """

    _spare: ClassVar[defaultdict[torch.device, list[torch.Event]]] = defaultdict(list)

    def __init__(self, stream: torch.Stream) -> None:
        self._home = self._spare[stream.device]
        try:
            self.event = self._home.pop()
        except IndexError:
            self.event = torch.Event(stream.device)
        self.event.record(stream)

    def __del__(self) -> None:
        self._home.append(self.event)


class _Transfer(TorchFunctionMode):
    """One batch's copies. In this mode, each plain `tensor.to(device)` runs on the side stream.

    Any other operator runs as it would have, once the copies that it reads are handed over. So an
    object's own `to` may do whatever it likes.
    """

    def __init__(self, device: torch.device, is_ours: bool) -> None:
        super().__init__()
        self._device, self._is_ours = device, is_ours
        self._copies: dict[int, torch.Tensor] = {}
        self._done: _Event | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.to and _is_dense(args[0]) and self._is_plain_move(args[1:], kwargs):
            return self._copy(args[0])
        if any(id(tensor) in self._copies for tensor in torch_private.tensors_in((args, kwargs))):
            self.hand_over()
        return func(*args, **kwargs)

    def _is_plain_move(self, args: Any, kwargs: dict[str, Any]) -> bool:
        """Takes the arguments of `to`. A move to another device always copies."""
        device, *others = args or [kwargs.get("device")]
        changes = [*others, *(kwargs.get(name) for name in ("dtype", "memory_format"))]
        return (
            isinstance(device, (str, int, torch.device))
            and torch.device(device) == self._device
            and all(change is None for change in changes)
        )

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        source = tensor if self._is_ours and tensor.is_pinned() else _pinned_copy(tensor)
        with _on(side := _side_stream(self._device)):
            result = source.to(self._device, non_blocking=True)
            self._done = _Event(side)
        self._copies[id(result)] = result
        return result

    def hand_over(self) -> None:
        """Makes the copies safe on the current stream: to read, and then to free."""
        if self._done is not None:
            stream = torch.accelerator.current_stream(self._device)
            stream.wait_event(self._done.event)
            for tensor in self._copies.values():
                tensor.record_stream(stream)
