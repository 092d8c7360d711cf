"""The public callable. The room's other files need torchvision, and are imported once it is."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from shmloader._base import AVAILABLE, torch_private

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


class StoredImage(Protocol):
    """A PIL image whose pixels lie in a cache."""

    @property
    def info(self) -> dict[Any, Any]: ...

    def as_array(self) -> Any:
        """A read-only view of an RGB or L image's pixels, or else None."""

    def as_image(self) -> Any: ...


def call_on_stored(transform: Callable[[Any], Any], image: StoredImage) -> Any:
    """`transform(image.as_image())`. Fused steps read the pixels where they lie."""
    program = transform._current_program() if type(transform) is Fused else None
    return program.run_on_stored(image) if program else transform(image.as_image())


class Fused:
    """Its public attributes, such as `transforms`, are those of the original."""

    # The program is a cache. Out of `__dict__`, it is no part of the object's state.
    __slots__ = ("__dict__", "__weakref__", "_program")

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.__wrapped__ = transform
        self._program: Program | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (None,), vars(self)

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and not named and (program := self._current_program()):
            return program.run(inputs[0])
        return self.__wrapped__(*inputs, **named)

    def _current_program(self) -> Program | None:
        """None while a mode or a hook would miss the calls that fusing leaves out."""
        if torch_private.modes_can_change_operators() or torch_private.all_modules_are_hooked():
            return None
        program = self._program
        if program and program.plan.transform is self.__wrapped__ and program.plan.is_current():
            return program
        if not (AVAILABLE and _has_torchvision()):
            return None
        from .program import Program

        self._program = program = Program(self.__wrapped__)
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
        if program := self._current_program():
            return "\n    ".join(["fuse(", *program.plan.lines()]) + "\n)"
        if not AVAILABLE:
            reason = "no kernels on this system"
        elif not _has_torchvision():
            reason = "no kernel"
        else:
            reason = "a torch mode or a global hook is active"
        return f"fuse(\n    {type(self.__wrapped__).__name__}: as it is ({reason})\n)"


def _has_torchvision() -> bool:
    return "torchvision.transforms" in sys.modules
