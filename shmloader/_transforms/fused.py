"""The public callable. The room's other files need torchvision, and are imported once it is."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmloader._base import AVAILABLE, torch_private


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
    if _can_run_natively():
        _module("outline").outline(transform, probing=True)  # Forked workers inherit the findings.
    return Fused(transform)


def can_fuse(transform: object) -> bool:
    """Whether `fuse` would make it faster. This calls nothing of the user's."""
    if not (AVAILABLE and _has_torchvision()):
        return False
    return any(line.gains for line in _module("outline").outline(transform, probing=False))


class Fused:
    """Its public attributes, such as `transforms`, are those of the original."""

    __wrapped__: Callable[..., Any]

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.__wrapped__ = transform

    def __call__(self, *inputs: Any, **named: Any) -> Any:
        if len(inputs) == 1 and not named and _can_run_natively():
            return _module("runner").run(self.__wrapped__, inputs[0])
        return self.__wrapped__(*inputs, **named)

    def _from_pixels(self, pixels: np.ndarray[Any, Any]) -> Any:
        """The result for the RGB or L image with these pixels, which it does not alias.

        NotImplemented, with no random number drawn, if the first step needs the image itself.
        """
        if not _can_run_natively():
            return NotImplemented
        return _module("runner").run_on_pixels(self.__wrapped__, pixels)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"a fused transform has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        if not (AVAILABLE and _has_torchvision()):
            reason = "not a torchvision transform" if AVAILABLE else "no kernels for this system"
            return f"fuse({self.__wrapped__!r})  # as it is: {reason}"
        lines = _module("outline").outline(self.__wrapped__, probing=True)
        return "\n".join(["fuse(", *(f"    {line}" for line in lines), ")"])


def _has_torchvision() -> bool:
    return "torchvision.transforms" in sys.modules


def _can_run_natively() -> bool:
    """Not while something watches or changes the operators and calls that fusing leaves out."""
    return (
        AVAILABLE
        and _has_torchvision()
        and not torch_private.modes_can_change_operators()
        and not torch_private.all_modules_are_hooked()
    )


@functools.cache
def _module(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)
