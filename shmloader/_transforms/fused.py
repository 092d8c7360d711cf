"""The public callable. The room's other files need torchvision, and are imported once it is."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from shmloader._base import AVAILABLE, torch_private

from . import in_workers
from .stored import StoredImage

if TYPE_CHECKING:
    from .program import Program


def fuse(transform: Callable[..., Any]) -> Fused:
    """Returns a faster callable with the results and the random draws of `transform`.

    Runs of torchvision's steps become native passes, and any other step is called as it is.
    `transform` is read at each call, so later changes to it take effect. `repr` of the result
    says which steps are fused.
    """
    if not callable(transform) or isinstance(transform, type):
        raise TypeError(f"fuse takes a transform, such as Compose([...]), not {transform!r}")
    if isinstance(transform, Fused):
        return transform
    fused = Fused(transform)
    fused._current_program()  # Its probes run now, so that forked workers need not repeat them.
    return fused


def unfused(transform: Any) -> Any:
    return transform.__wrapped__ if type(transform) is Fused else transform


def call_on_stored(transform: Callable[[Any], Any], image: StoredImage) -> Any:
    """`transform(image.as_image())`. Fused steps read the pixels where they lie."""
    if in_workers.is_wrapped(transform):
        return in_workers.call(transform, (image,), is_stored=True)
    program = transform._current_program() if type(transform) is Fused else None
    return program.run_on_stored(image) if program else transform(image.as_image())


class Fused:
    """Its public attributes, such as `transforms`, are those of the original."""

    # The programs are a cache. Out of `__dict__`, they are no part of the object's state.
    __slots__ = ("__dict__", "__weakref__", "_latest_call", "_programs")

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.__wrapped__ = transform
        self._programs: dict[bool, Program] = {}
        self._latest_call: int | None = 1  # The number of its inputs; None if any had a name.

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (None,), vars(self)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        self._latest_call = None if named else len(inputs)
        if inputs and not named and (program := self._current_program(len(inputs) > 1)):
            return program.run(inputs if len(inputs) > 1 else inputs[0])
        return self.__wrapped__(*inputs, **named)

    def _current_program(self, spreads: bool = False) -> Program | None:
        if torch_private.sees_every_call():
            return None
        program = self._programs.get(spreads)
        if program and program.plan.transform is self.__wrapped__ and program.plan.is_current():
            return program
        if not (AVAILABLE and _has_torchvision()):
            return None
        from .plan import Plan
        from .program import Program

        self._programs[spreads] = program = Program(Plan(self.__wrapped__, spreads))
        return program

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a fused transform has no attribute {name!r}")
        found = getattr(self.__wrapped__, name)
        if not (inspect.ismethod(found) and found.__self__ is self.__wrapped__):
            return found

        @functools.wraps(found)
        def stay_fused(*args: Any, **kwargs: Any) -> Any:
            """A module's `eval` and `to` return the module."""
            result = found(*args, **kwargs)
            return self if result is self.__wrapped__ else result

        return stay_fused

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        inputs = self._latest_call
        if inputs and (program := self._current_program(inputs > 1)):
            return "\n    ".join(["fuse(", *program.plan.lines()]) + "\n)"
        if not inputs:
            reason = "it was called with a keyword"
        elif not AVAILABLE:
            reason = "no kernels on this system"
        elif not _has_torchvision():
            reason = "no kernel"
        else:
            reason = "a torch mode or a global hook is active"
        return f"fuse(\n    {type(self.__wrapped__).__name__}: as it is ({reason})\n)"


def _has_torchvision() -> bool:
    return "torchvision.transforms" in sys.modules
