"""Carries an exception from a worker to the loop, with its type, attributes and traceback."""

from __future__ import annotations

import contextlib
import itertools
import re
import traceback
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from . import codec, reducers

_ACCELERATOR_IN_FORK = re.compile(
    r"re-initialize \w+ in forked subprocess|\b(CUDA|HIP) (driver |error: )?initialization "
    r"(error|failed)|\bMPS (backend|device)"
)
_TRACEBACK_HEADING = "Traceback (most recent call last):\n"
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


class WorkerDiedError(RuntimeError):
    """A worker process was killed, crashed or exited."""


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
    names: list[str]  # Of all its attributes, also those that could not be pickled.

    @classmethod
    def capture(cls, error: BaseException, where: str, detail: str = "") -> Failure:
        kind = type(error)
        text = _printed(error) or "".join(
            [_TRACEBACK_HEADING, *traceback.format_tb(error.__traceback__), f"{kind.__name__}\n"]
        )
        if isinstance(error, RuntimeError) and _ACCELERATOR_IN_FORK.search(text):
            detail = f"{detail}\n{reducers.ACCELERATOR_CURE}".strip()
        bases = {base: base for base in kind.__mro__ if issubclass(base, Exception)}
        attributes = _attributes(error)
        return cls(
            message=f"Caught {kind.__name__} {where}.\nOriginal {text}{detail}",
            identity=(id(kind), kind.__qualname__),
            classes=list(_pickle_each(bases).values()),
            attributes=_pickle_each(attributes),
            names=list(attributes),
        )

    def rebuild(self) -> Exception:
        attributes = {}
        for name, data in self.attributes.items():
            with contextlib.suppress(Exception):
                attributes[name] = codec.loads(data)
        # An exception that lacks an attribute may be unprintable, and one with None there may not.
        choices = attributes, dict.fromkeys(self.names) | attributes
        for kind in self._candidates():
            for arguments, values in itertools.product([(), attributes.get("args", ())], choices):
                with contextlib.suppress(Exception):
                    error = self._fill(kind.__new__(kind, *arguments), values)
                    if _printed(error) and repr(error):
                        return error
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
                kind = codec.loads(data)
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


def _printed(error: BaseException) -> str | None:
    """None if printing it raises."""
    try:
        getattr(error, "__notes__", None)  # Newer Pythons would print this failure instead.
        return "".join(traceback.format_exception(error))
    except Exception:
        return None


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
            pickled[name] = codec.dumps(value)
    return pickled
