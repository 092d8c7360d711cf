"""Fuses a worker's Composes and presets unasked, by wrapping the call of their classes."""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch

from shmloader._base import AVAILABLE, MAY_PATCH, torch_private

from .timings import timings

if TYPE_CHECKING:
    from .program import Program

_CLASSES = {
    "torchvision.transforms.transforms": ("Compose",),
    "torchvision.transforms.v2._container": ("Compose",),
    "torchvision.transforms._presets": (
        "ImageClassification",
        "SemanticSegmentation",
        "ObjectDetection",
    ),
}
# A transform that is built for a sample is gone before it has had so many calls.
_FIRST_CALLS = 3
# Fusing a transform that has changed has a cost, so it must first take this long as it is.
_SETTLED_S = 0.02
# Where nothing is fused, only one call in so many is timed.
_TIMED_EVERY = 16
_MOST_MET, _MOST_FOLLOWED = 1024, 256
# A transform that has had no call for so long makes way for a new one.
_OUT_OF_USE_S = 1.0


class _Work:
    """That of all this worker's transforms."""

    calls, seconds = 0, 0.0

    def is_worth_timing(self) -> bool:
        return self.seconds >= 0.01 or self.calls > 20

    def is_worth_fusing(self) -> bool:
        """The comparisons cost a new worker some 20 ms, which a short epoch would not earn back."""
        return self.seconds >= (0.02 if self.calls > 80 else 0.1)


_work = _Work()
_originals: dict[type, Callable[..., Any]] = {}
_wrappers: list[Callable[..., Any]] = []
_wrapped_modules: set[str] = set()
_met: dict[int, tuple[weakref.ref[Any], int]] = {}
_followed: dict[int, _Followed] = {}


def prepare_for_workers() -> None:
    """Before a fork, so that the workers of each epoch need not import our files again."""
    if MAY_PATCH and AVAILABLE and "torchvision.transforms" in sys.modules:
        importlib.import_module(".program", __package__)


def wrap_imported_classes() -> None:
    """A worker calls it before each batch, since a dataset may import torchvision late."""
    timings.is_on = True
    if not (MAY_PATCH and AVAILABLE and "torchvision" in sys.modules):
        return
    for name in _CLASSES.keys() - _wrapped_modules:
        found = [getattr(sys.modules.get(name), each, None) for each in _CLASSES[name]]
        classes = [cls for cls in found if isinstance(cls, type) and cls.__module__ == name]
        for cls in classes:
            _wrapped_modules.add(name)
            _wrap(cls)


def forget_transforms() -> None:
    """Their steps may refer to the dataset."""
    _followed.clear()


def is_wrapped(transform: Any) -> bool:
    kind = type(transform)
    return kind in _originals and kind.__call__ in _wrappers


def _wrap(cls: Any) -> None:
    original = _originals[cls] = cls.__call__

    @functools.wraps(original, assigned=("__name__", "__qualname__", "__doc__"))
    def wrapper(self: Any, /, *inputs: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or type(self) is not cls or named or not inputs:
            return original(self, *inputs, **named)
        return call(self, inputs)

    cls.__call__ = wrapper
    _wrappers.append(wrapper)


def call(transform: Any, inputs: tuple[Any, ...], is_stored: bool = False) -> Any:
    """With `is_stored`, the one input is a `StoredImage`."""
    followed = _followed.get(id(transform)) or _meet(transform)
    program = followed.program_for(len(inputs) > 1) if followed else None
    began = perf_counter()
    if program and is_stored:
        result = program.run_on_stored(inputs[0])
    elif program:
        result = program.run(inputs if len(inputs) > 1 else inputs[0])
    else:
        inputs = (inputs[0].as_image(),) if is_stored else inputs
        result = _originals[type(transform)](transform, *inputs)
    if followed:
        followed.note(program, began)
    return result


def _meet(transform: Any) -> _Followed | None:
    key = id(transform)
    known, calls = _met.get(key, (None, 0))
    if known is None or known() is not transform:
        if len(_met) >= _MOST_MET:
            _met.clear()
        _met[key] = weakref.ref(transform), 1
    elif calls < _FIRST_CALLS:
        _met[key] = known, calls + 1
    else:
        _forget_those_out_of_use()
        if len(_followed) >= _MOST_FOLLOWED:
            _followed.clear()
            _met.clear()
        _followed[key] = followed = _Followed(transform)
        return followed
    return None


def _forget_those_out_of_use() -> None:
    """A step may refer to its transform's owner, such as a clip with all its frames."""
    long_ago = perf_counter() - _OUT_OF_USE_S
    for key, followed in _followed.copy().items():
        if followed.used_at < long_ago:
            _followed.pop(key, None)


class _Followed:
    """A transform that is in steady use. Only its steps are kept alive."""

    def __init__(self, transform: Any) -> None:
        key = id(transform)
        self._transform = weakref.ref(transform, lambda _: _followed.pop(key, None))
        self._programs: dict[bool, Program] = {}
        self.used_at = perf_counter()
        self._spent_s = 0.0  # Since it last changed.
        self._untimed = 0  # So many calls are left to the original.
        self._idle = 0  # Calls in a row in which no step was fused.

    def program_for(self, spreads: bool) -> Program | None:
        if self._untimed > 0 or not _work.is_worth_timing():
            self._untimed -= 1
            return None
        if torch_private.sees_every_call():
            return None
        transform, program = self._transform(), self._programs.get(spreads)
        if program and not program.plan.is_current_for(transform):
            program, self._programs = None, {}
            self._spent_s, self._idle = 0.0, _TIMED_EVERY
        fuses = self._spent_s >= _SETTLED_S and _work.is_worth_fusing()
        if not program or program.plan.fuses != fuses:
            from .program import unasked_program

            original = _originals[type(transform)]
            program = unasked_program(transform, original, spreads, fuses)
            self._programs[spreads] = program
            self._idle = 0 if fuses else self._idle
        if program.plan.is_closed:
            self._untimed = _TIMED_EVERY - 1
            return None
        return program

    def note(self, program: Program | None, began: float) -> None:
        self.used_at = perf_counter()
        seconds = self.used_at - began
        self._spent_s += seconds
        _work.calls, _work.seconds = _work.calls + 1, _work.seconds + seconds
        if program:
            self._idle = 0 if program.has_fused else self._idle + 1
            self._untimed = _TIMED_EVERY - 1 if self._idle >= _TIMED_EVERY else 0
