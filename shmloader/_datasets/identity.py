"""Tells which cache in a directory is a dataset's, and whether that dataset's code has changed."""

from __future__ import annotations

import hashlib
import types
from collections.abc import Iterator
from typing import Any

from shmloader._base import Incomparable, digest, object_graph, rng

from . import wrappers

_MOST_ITEMS = 64
_MOST_DEPTH = 12
_METHODS = (types.FunctionType, staticmethod, classmethod, property)
# Their dataset classes are configured by their attributes alone, and their globals hold caches and
# handles that differ between processes.
_LIBRARIES = {"torchvision", "torchaudio", "timm", "datasets", "monai", "torch_geometric"}


def name_of(dataset: Any, version: str | None, freeze: bool) -> str:
    """Equal for equal datasets. With a version, the code of their classes does not count."""
    try:
        with object_graph.counting_as_own(_packages_of(dataset) if version is None else ()):
            description = _describe(dataset, version is not None, _MOST_DEPTH)
    except Incomparable as error:
        raise ValueError(
            f"CachedDataset cannot tell whether another process's {type(dataset).__name__} equals "
            f"this one, because {error}. Open such things on first use, or pass a version that "
            'names this very data, such as version="train-1".'
        ) from None
    if freeze:  # What it draws is stored too.
        held = rng.used_by(dataset, "").values()
        description = description, [rng.dump(each) for each in held if not rng.is_global(each)]
    whole = repr((version, freeze, len(dataset), description))
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


def of_attributes(dataset: Any) -> bytes:
    """Of what the dataset holds, as far as that can be compared."""
    return bytes.fromhex(name_of(dataset, version="", freeze=False))


def _packages_of(dataset: Any) -> set[str]:
    """Those that define the dataset's parts. They are the user's code, wherever they lie."""
    modules = {str(type(part).__module__) for part in wrappers.parts_of(dataset)}
    return {module.partition(".")[0] for module in modules} - _LIBRARIES


def _varies_by_process(value: Any) -> bool:
    """A set's order does, and a generator's state. Only `freeze` stores what is drawn from one."""
    return type(value) in (set, frozenset) or rng.is_generator(value)


def _is_special_if_vouched(value: Any) -> bool:
    """After an edit to its class, a dataset must find its old file, to start that afresh."""
    cls = type(value)
    return _varies_by_process(value) or (hasattr(cls, "__getitem__") and object_graph.is_own(cls))


def _describe(value: Any, is_vouched: bool, depth: int) -> Any:
    """A digest, unless the value has parts that need other treatment."""
    cls = type(value)
    if rng.is_generator(value):
        return cls.__name__
    if cls in (set, frozenset):
        is_plain = set(map(type, value)) <= object_graph.SCALARS
        return sorted(repr(v if is_plain else _describe(v, is_vouched, depth - 1)) for v in value)
    held = object_graph.reachable(value, "", most=2000, most_items=_MOST_ITEMS)
    is_long = cls in (list, tuple, dict) and len(value) > _MOST_ITEMS
    special = _is_special_if_vouched if is_vouched else _varies_by_process
    if depth <= 0 or is_long or not any(special(part) for _, part in held):
        try:
            return digest(value)
        except Incomparable:
            if not is_vouched:
                raise
            if depth <= 0:
                return cls.__qualname__
    kind = cls.__qualname__ if is_vouched else digest(cls)
    return kind, [_describe(part, is_vouched, depth - 1) for part in _parts(value, is_vouched)]


def _parts(value: Any, is_vouched: bool) -> list[Any]:
    cls = type(value)
    if cls in (list, tuple, dict) and len(value) > _MOST_ITEMS:
        try:
            return [digest(value)]
        except Incomparable:
            pass
    if cls in (list, tuple):
        return list(value)
    if cls is dict:
        return [*value, *value.values()]
    if cls is types.FunctionType:
        return [value.__qualname__, value.__code__, value.__closure__]
    try:
        _, arguments, *rest = value.__reduce_ex__(2)
        return [
            [each for each in arguments if each is not cls],
            *(list(each) if isinstance(each, Iterator) else each for each in rest),
        ]
    except Exception as error:
        if not is_vouched:
            raise Incomparable(f"it cannot be pickled ({error})") from None
    # A handle. The name of its file is what there is to know.
    names = [getattr(value, name, None) for name in ("filename", "name")]
    return [[name for name in names if isinstance(name, str)], getattr(value, "__dict__", None)]


def of_code(dataset: Any) -> tuple[bytes, bytes]:
    """Of the user's functions that the dataset uses: all, and those that are not installed."""
    with object_graph.counting_as_own(_packages_of(dataset)):
        whole = _of_own_code(dataset)
    return whole, _of_own_code(dataset)


def _of_own_code(dataset: Any) -> bytes:
    pending = list({type(part): part for part in wrappers.parts_of(dataset)}.values())
    found, classes = set[bytes](), set[type]()
    while pending:
        for _, part in object_graph.reachable(pending.pop(), "", through_code=True, most=2000):
            if type(part) is types.FunctionType and object_graph.is_own(part):
                found.add(_of_function(part))
            elif issubclass(type(part), type):  # A helper, which the code makes or calls.
                new = set(filter(object_graph.is_own, part.__mro__)) - classes
                classes |= new
                pending += [m for cls in new for m in vars(cls).values() if type(m) in _METHODS]
    return hashlib.sha256(b"".join(sorted(found))).digest()


def _of_function(function: types.FunctionType) -> bytes:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    plain = (repr(each) for each in defaults if type(each) in object_graph.SCALARS)
    return digest(function.__code__) + ",".join(plain).encode()
