"""Lets a loader see the calls of its samplers' `set_epoch`, which a resume has to repeat.

The method is wrapped on the class, so the sampler itself pickles and copies as before.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from numbers import Integral
from typing import Any, Protocol

from shmloader._base import MAY_PATCH


class Listener(Protocol):
    def on_set_epoch(self, sampler: Any, epoch: int, call: Callable[[], Any]) -> Any:
        """Makes the call, or leaves it out. The sampler may be another loader's."""


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def listen(listener: Listener, sampler: Any) -> None:
    cls = type(sampler)
    method = next((vars(c)["set_epoch"] for c in cls.__mro__ if "set_epoch" in vars(c)), None)
    if MAY_PATCH and type(method) is types.FunctionType:
        _listeners.add(listener)
        if not hasattr(method, "_shmloader_listens"):
            cls.set_epoch = _wrapped(method)


def _wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def set_epoch(sampler: Any, *arguments: Any, **keywords: Any) -> Any:
        call = functools.partial(method, sampler, *arguments, **keywords)
        return _announce(sampler, [*arguments, *keywords.values()], call)

    vars(set_epoch)["_shmloader_listens"] = True
    return set_epoch


def _announce(sampler: Any, arguments: list[Any], call: Callable[[], Any]) -> Any:
    if len(arguments) == 1 and isinstance(arguments[0], Integral):
        for listener in list(_listeners):
            call = functools.partial(listener.on_set_epoch, sampler, int(arguments[0]), call)
    return call()
