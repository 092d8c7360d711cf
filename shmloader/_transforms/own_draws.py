"""Lets a step draw from generators of our own, since other threads may be using the global ones."""

from __future__ import annotations

import random
import types
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_DRAWS = frozenset({"rand", "randint", "randperm", "randn", "uniform_", "normal_", "random_"})


class OwnDraws(TorchFunctionMode):
    """Within it, this thread's draws with torch come from `generator`."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.generator, self.python = torch.Generator().manual_seed(seed), random.Random(seed)

    def states(self) -> dict[str, Any]:
        """By the names that the global generators have in `rng.BY_NAME`."""
        return {"random": self.python.getstate(), "torch": self.generator.get_state()}

    def restore(self, states: dict[str, Any]) -> None:
        self.python.setstate(states["random"])
        self.generator.set_state(states["torch"])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWS:
            kwargs = {**kwargs, "generator": self.generator}
        return func(*args, **kwargs)

    def twin_of(self, step: Any) -> Any:
        """timm's steps take no generator. In the twin's methods, `random` stands for `python`."""

        def rebound(method: Any) -> Any:
            names = method.__globals__ | {"random": self.python}
            return types.FunctionType(method.__code__, names, argdefs=method.__defaults__)

        kind = type(step)
        methods = {
            "__call__": rebound(kind.__call__),
            "get_params": staticmethod(rebound(kind.get_params)),
        }
        twin = type(kind.__name__, (), methods)()
        vars(twin).update(vars(step))
        return twin
