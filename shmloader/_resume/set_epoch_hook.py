"""Lets a loader see the calls of its samplers' `set_epoch`, which a resume has to repeat.

The method is wrapped on the class, so the sampler itself pickles and copies as before.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .content import Arguments

_PLAIN = {int, float, bool, str, type(None)}


class Listener(Protocol):
    def on_set_epoch(
        self, sampler: Any, epoch: int, call: Callable[[], Any], arguments: Arguments
    ) -> Any:
        """Makes the call, or leaves it out. The sampler may be another loader's."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def listen(listener: Listener, sampler: Any) -> None:
    cls = type(sampler)
    method = next((vars(c)["set_epoch"] for c in cls.__mro__ if "set_epoch" in vars(c)), None)
    if type(method) is types.FunctionType:
        _listeners.add(listener)
        if not hasattr(method, "_shmloader_listens"):
            cls.set_epoch = _wrapped(method)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def set_epoch(sampler: Any, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(method, sampler, *arguments, **keywords)
        return _announce(sampler, call, dict(enumerate(arguments)) | keywords)

    vars(set_epoch)["_shmloader_listens"] = True
    return set_epoch


def _announce(sampler: Any, call: Callable[[], Any], given: dict[Any, Any]) -> Any:
    """A call is recorded if its first argument is a number, and a state can hold the others."""
    values = {str(at): int(v) if isinstance(v, np.integer) else v for at, v in given.items()}
    first = next(iter(values.values()), None)
    if type(first) in (int, float) and set(map(type, values.values())) <= _PLAIN:
        for listener in list(_listeners):
            call = functools.partial(listener.on_set_epoch, sampler, int(first or 0), call, values)
    return call()


def call_again(sampler: Any, arguments: Arguments) -> None:
    keywords = {name: value for name, value in arguments.items() if not name.isdecimal()}
    sampler.set_epoch(*(v for at, v in arguments.items() if at not in keywords), **keywords)
