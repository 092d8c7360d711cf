"""Carries an exception from a worker to the loop, with its type, attributes and traceback."""

from __future__ import annotations

import contextlib
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import _codec, _reducers

_ACCELERATOR_ERRORS = ("re-initialize CUDA", "initialization error", "MPS", "re-initialize XPU")
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class WorkerDiedError(RuntimeError):
    """A worker process was killed, crashed or exited."""

    __module__ = "shmloader"


class _WorkerTraceback(Exception):
    """The cause of an exception whose own text has no room for the worker's traceback."""


class _Verbatim(str):
    """KeyError shows the repr of its argument, which would hide the line breaks."""

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Failure:
    """An exception in parts, pickled one by one so that a bad part loses nothing else."""

    message: str
    identity: tuple[int, str]
    classes: list[bytes]  # Its class, then the bases.
    attributes: dict[str, bytes]

    @classmethod
    def capture(cls, error: BaseException, where: str, detail: str = "") -> Failure:
        kind = type(error)
        text = "".join(traceback.format_exception(error))
        if isinstance(error, RuntimeError) and any(m in text for m in _ACCELERATOR_ERRORS):
            detail = f"{detail}\n{_reducers.ACCELERATOR_CURE}".strip()
        bases = {base: base for base in kind.__mro__ if issubclass(base, Exception)}
        return cls(
            message=f"Caught {kind.__name__} {where}.\nOriginal {text}{detail}",
            identity=(id(kind), kind.__qualname__),
            classes=list(_pickle_each(bases).values()),
            attributes=_pickle_each(_attributes(error)),
        )

    def rebuild(self) -> Exception:
        attributes = {}
        for name, data in self.attributes.items():
            with contextlib.suppress(Exception):
                attributes[name] = _codec.loads(data)
        for kind in self._candidates():
            for arguments in ((), attributes.get("args", ())):
                with contextlib.suppress(Exception):
                    return self._fill(kind.__new__(kind, *arguments), attributes)
        return RuntimeError(self.message)

    def _candidates(self) -> Iterator[type[Exception]]:
        # A forked worker's class is ours too, even if it is local and so cannot be pickled.
        pending: list[type[Exception]] = [Exception]
        while pending:
            kind = pending.pop()
            if (id(kind), kind.__qualname__) == self.identity:
                yield kind
            pending += type.__subclasses__(kind)
        for data in self.classes:
            try:
                kind = _codec.loads(data)
            except Exception:
                continue
            yield RuntimeError if kind is Exception and len(self.classes) > 1 else kind

    def _fill(self, error: Exception, attributes: dict[str, Any]) -> Exception:
        for name, value in attributes.items():
            with contextlib.suppress(AttributeError, TypeError):
                object.__setattr__(error, name, value)
        # Code matches on the message, so put it where this class's __str__ looks, if we know.
        shows = type(error).__str__
        if shows in (
            BaseException.__str__,
            KeyError.__str__,
            OSError.__str__,
            AttributeError.__str__,
            NameError.__str__,
            ImportError.__str__,
        ):
            error.args = (_Verbatim(self.message) if isinstance(error, KeyError) else self.message,)
            if isinstance(error, OSError) and error.strerror:
                error.strerror = f"{error.strerror}\n{self.message}"
            elif isinstance(error, ImportError):
                error.msg = self.message
        if self.message not in str(error):
            error.__cause__ = _WorkerTraceback(self.message)
        return error


def _attributes(error: BaseException) -> dict[str, Any]:
    found = dict(vars(error))
    for base in type(error).__mro__:
        for name, slot in vars(base).items():
            # AttributeError.obj may be the whole dataset.
            if isinstance(slot, _SLOTS) and not name.startswith("__") and name != "obj":
                with contextlib.suppress(AttributeError):
                    if (value := getattr(error, name)) is not None:
                        found[name] = value
    return found


def _pickle_each(values: dict[Any, Any]) -> dict[Any, bytes]:
    pickled = {}
    for name, value in values.items():
        with contextlib.suppress(Exception):
            pickled[name] = _codec.dumps(value)
    return pickled
