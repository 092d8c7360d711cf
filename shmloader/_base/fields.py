"""The one walker of samples and batches, and how messages show their parts."""

from __future__ import annotations

import copy
import dataclasses
import reprlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

_brief = reprlib.Repr()
_brief.maxlist = _brief.maxtuple = 256
_brief.maxstring = _brief.maxother = 400


def brief(indices: object) -> str:
    """All the indices of a batch of any usual size."""
    return _brief.repr(indices)


def short(indices: object) -> str:
    """The first few."""
    return reprlib.repr(indices)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def _is_record(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def _children(value: Any) -> dict[Any, Any]:
    """Empty for a leaf."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (tuple, MutableSequence)) and not isinstance(value, bytearray):
        return dict(enumerate(value))
    if _is_record(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return {}


def _step(parent: Any, key: Any) -> str:
    if isinstance(parent, tuple) and hasattr(parent, "_fields"):
        return f".{parent._fields[key]}"
    return f"[{key!r}]" if isinstance(parent, (Mapping, tuple, MutableSequence)) else f".{key}"


def fields(
    value: Any,
    path: str,
    depth: int = 32,
    objects: bool = False,
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with the expression that reaches it, such as `batch['image'][0]`.

    With `objects`, the attributes of any instance are fields too.
    """
    children = {} if depth == 0 or is_leaf(value) else _children(value)
    if objects and depth and not (children or hasattr(value, "dtype") or callable(value)):
        children = getattr(value, "__dict__", {})
    if not children:
        yield path, value
    for key, child in children.items():
        yield from fields(child, path + _step(value, key), depth - 1, objects, is_leaf)


def map_leaves(
    value: Any,
    change: Callable[[Any], Any],
    is_leaf: Callable[[Any], bool],
    done: dict[int, tuple[Any, Any]] | None = None,
) -> Any:
    """A container is copied only if a leaf in it has changed. What comes twice is changed once."""
    done = {} if done is None else done
    if id(value) not in done:
        children = {} if is_leaf(value) else _children(value)
        results = {key: map_leaves(child, change, is_leaf, done) for key, child in children.items()}
        changed = {key: new for key, new in results.items() if new is not children[key]}
        if changed:
            done[id(value)] = value, _rebuilt(value, results, changed)
        else:
            done[id(value)] = value, value if children else change(value)
    return done[id(value)][1]


def _rebuilt(value: Any, children: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list(children.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return type(value)(children)  # type: ignore[call-arg]
    twin = copy.copy(value)
    if not isinstance(value, (Mapping, MutableSequence)):
        for name, child in changed.items():
            object.__setattr__(twin, name, child)  # A dataclass may be frozen.
        return twin
    if not isinstance(value, (dict, list)):  # It keeps its items in an attribute.
        for name, store in getattr(twin, "__dict__", {}).items():
            if isinstance(store, (dict, list)):
                vars(twin)[name] = copy.copy(store)
    for key, child in changed.items():
        twin[key] = child
    return twin


def unequal_shapes(samples: Any, indices: Any) -> str | None:
    """Describes the first field whose shape differs between samples."""
    if not isinstance(samples, (list, tuple)):
        return None
    known = isinstance(indices, (list, tuple)) and len(indices) == len(samples)

    def name(position: int) -> str:
        return f"dataset index {brief(indices[position])}" if known else f"sample {position}"

    first: dict[str, tuple[tuple[int, ...], int]] = {}
    for position, sample in enumerate(samples):
        for path, shape in _shapes(sample):
            expected, where = first.setdefault(path, (shape, position))
            if shape != expected:
                return (
                    f"Samples differ in shape: {path} is {list(expected)} at {name(where)} and "
                    f"{list(shape)} at {name(position)}. Resize or pad them, in the dataset or "
                    "in a collate_fn."
                )
    return None


def _shapes(sample: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The shape of each array, and the length of each list that ends in other leaves."""
    lengths: dict[str, int] = {}
    for path, leaf in fields(sample, "sample"):
        if isinstance(shape := getattr(leaf, "shape", None), tuple):
            yield path, tuple(shape)
        parent, _, last = path.rpartition("[")
        if last[:-1].isdigit():
            lengths[parent] = int(last[:-1]) + 1
    yield from ((path, (length,)) for path, length in lengths.items())
