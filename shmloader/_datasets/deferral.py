"""Separates a torchvision or timm dataset's loading from its transforms, without changing it.

A shallow copy does the loading. Its transforms only note their arguments and return placeholders.
The dataset's own transforms get those arguments at each read, and their results take the places.
"""

from __future__ import annotations

import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from shmloader._transforms import call_on_stored

from . import entries, images

TRANSFORMS = ("transform", "target_transform", "transforms")
# The modules and names of the classes that are split, with their subclasses.
_SPLIT = ("torchvision.datasets.vision", "VisionDataset"), ("timm.data.dataset", "ImageDataset")

_handler: contextvars.ContextVar[Callable[[Call], Any]] = contextvars.ContextVar("handler")


class CannotDefer(BaseException):
    """The dataset does more than call a transform and return the result. It must not catch this."""


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


class Result(NamedTuple):
    """Stands for what a call returns, indexed by each of the keys in turn."""

    call: int
    keys: tuple[Any, ...]


def _refuse(*_: Any) -> NoReturn:
    raise CannotDefer


class _Placeholder:
    """What the dataset gets from a transform. It can be unpacked, indexed and passed on."""

    __slots__ = ("_result", "_width")
    __getattr__ = __bool__ = __eq__ = __hash__ = __len__ = __repr__ = __format__ = _refuse
    __class__ = property(_refuse)  # So that isinstance refuses.

    def __init__(self, result: Result, width: int) -> None:
        self._result, self._width = result, width

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError("the result of a transform is inside another object")

    def __getitem__(self, key: Any) -> _Placeholder:
        if type(key) not in (int, str):
            raise CannotDefer
        return _Placeholder(Result(self._result.call, (*self._result.keys, key)), 0)

    def __iter__(self) -> Iterator[_Placeholder]:
        if self._width < 2:
            raise CannotDefer
        return (self[position] for position in range(self._width))


class _Deferring:
    """Takes a transform's place in the copy."""

    __slots__ = ("_class", "_name")
    __setattr__ = __getitem__ = __iter__ = __len__ = _refuse

    def __init__(self, name: str, transform: Any) -> None:
        object.__setattr__(self, "_name", name)
        object.__setattr__(self, "_class", type(transform))

    def __bool__(self) -> bool:
        return True

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._class

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise CannotDefer

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if (handler := _handler.get(None)) is None:  # On a thread of the dataset's own.
            raise CannotDefer
        return handler(Call(self._name, arguments, keywords))


def _replace(value: Any, change: Callable[[Any], Any]) -> Any:
    """Applies `change` to what built-in containers hold. Those without a change are kept."""
    cls = type(value)
    if cls is dict:
        old = list(value.values())
    elif cls in (list, tuple) or (
        issubclass(cls, tuple) and hasattr(cls, "_make") and cls is not Result
    ):
        old = value
    else:
        return change(value)
    new = [_replace(each, change) for each in old]
    if all(after is before for after, before in zip(new, old, strict=True)):
        return value
    if cls is dict:
        return dict(zip(value, new, strict=True))
    return cls(new) if cls in (list, tuple) else cls._make(new)


def _fill(value: Any, results: list[Any]) -> Any:
    def result_for(each: Any) -> Any:
        if type(each) is images.StoredImage:
            return each.as_image()
        if type(each) is not Result:
            return each
        found = results[each.call]
        for key in each.keys:
            found = found[key]
        return found

    return _replace(value, result_for)


class Deferred(NamedTuple):
    """A sample whose transforms have not run."""

    calls: list[Call]
    sample: Any

    def for_store(self) -> Deferred:
        """From this form, a fused transform reads an image's pixels in the store."""
        left: dict[int, images.LeftInStore] = {}

        def leave(value: Any) -> Any:
            if not images.is_image(value) or images.is_undecoded_jpeg(value):
                return value
            return left.setdefault(id(value), images.LeftInStore(value))

        return _replace(self, leave)  # type: ignore[no-any-return]

    def complete(self, dataset: Any) -> Any:
        results: list[Any] = []
        for name, arguments, keywords in self.calls:
            transform = getattr(dataset, name)
            if len(arguments) == 1 and type(arguments[0]) is images.StoredImage and not keywords:
                results.append(call_on_stored(transform, arguments[0]))
            else:
                results.append(transform(*_fill(arguments, results), **_fill(keywords, results)))
        return _fill(self.sample, results)


def with_images(stored: Any) -> Any:
    """Undoes `Deferred.for_store`."""
    return _replace(
        stored, lambda each: each.as_image() if type(each) is images.StoredImage else each
    )


def transforms_of(dataset: Any) -> dict[str, Any]:
    """Those that can be deferred. A copy's `__del__` could close what the dataset still uses."""
    if not any(isinstance(dataset, getattr(sys.modules.get(at), n, ())) for at, n in _SPLIT):
        return {}
    if hasattr(dataset, "__del__") or hasattr(dataset, "__getitems__"):
        return {}
    return {name: found for name in TRANSFORMS if callable(found := vars(dataset).get(name))}


def without_transforms(dataset: Any) -> Any:
    twin = object.__new__(type(dataset))
    deferring = {name: _Deferring(name, each) for name, each in transforms_of(dataset).items()}
    vars(twin).update({**vars(dataset), **deferring})
    return twin


def _read(twin: Any, index: Any, handler: Callable[[Call], Any]) -> Any:
    token = _handler.set(handler)
    try:
        return twin[index]
    finally:
        _handler.reset(token)


def load(twin: Any, index: Any) -> Any:
    """A Deferred, or the sample itself if it needed no transform."""
    calls: list[Call] = []
    used: set[int] = set()

    def as_result(value: Any) -> Any:
        if type(value) is not _Placeholder:
            return value
        used.add(value._result.call)
        return value._result

    def note(call: Call) -> _Placeholder:
        calls.append(_replace(call, as_result))
        return _Placeholder(Result(len(calls) - 1, ()), len(call.arguments))

    try:
        sample = _replace(_read(twin, index, note), as_result)
    except Exception:
        if calls:
            raise CannotDefer from None
        raise
    if len(used) != len(calls):  # A placeholder is where we cannot reach it.
        raise CannotDefer
    return Deferred(calls, sample) if calls else sample


def verify(deferred: Deferred, twin: Any, dataset: Any, index: Any) -> tuple[Any, bool]:
    """Loads the sample with its transforms in place. Gives it, and whether `deferred` is the same.

    The two share the results of the transforms, so each runs once, whatever it draws from.
    """
    results: list[Any] = []
    prints: list[int | None] = []
    is_same = True

    def compare_and_call(call: Call) -> Any:
        nonlocal is_same
        if is_same and len(results) < len(deferred.calls):
            expected = _fill(deferred.calls[len(results)], results)
            is_same = entries.fingerprint(call) == entries.fingerprint(expected)
        results.append(getattr(dataset, call.name)(*call.arguments, **call.keywords))
        prints.append(entries.fingerprint(results[-1]))
        return results[-1]

    try:
        sample = _read(twin, index, compare_and_call)
    except CannotDefer:
        return dataset[index], False
    if not is_same or len(results) != len(deferred.calls):
        return sample, False
    is_untouched = prints == list(map(entries.fingerprint, results))
    expected = _fill(deferred.sample, results)
    return sample, is_untouched and entries.fingerprint(sample) == entries.fingerprint(expected)
