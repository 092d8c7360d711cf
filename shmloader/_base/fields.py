"""Walks the fields of a sample or batch, to name them in messages."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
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


def fields(
    value: Any, path: str, depth: int = 32, objects: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yields each leaf with the expression that reaches it, such as `batch['image'][0]`.

    With `objects`, the attributes of any instance are fields too.
    """
    children: list[tuple[str, Any]] | None = None
    if isinstance(value, Mapping):
        children = [(f"[{key!r}]", child) for key, child in value.items()]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        children = [(f".{name}", getattr(value, name)) for name in value._fields]
    elif isinstance(value, (list, tuple)):
        children = [(f"[{position}]", child) for position, child in enumerate(value)]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(f".{f.name}", getattr(value, f.name, None)) for f in dataclasses.fields(value)]
    elif objects and not hasattr(value, "dtype") and not callable(value):
        children = [(f".{name}", child) for name, child in getattr(value, "__dict__", {}).items()]
    if not children or depth == 0:
        yield path, value
        return
    for step, child in children:
        yield from fields(child, path + step, depth - 1, objects)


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
