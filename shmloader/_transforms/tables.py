"""Steps that convert each value alone, as a table that is made by running them on every value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from shmloader._base import native, torch_private

from . import pillow


class Form(NamedTuple):
    """What holds an 8-bit image."""

    kind: type  # PIL's Image, ndarray, Tensor or torchvision's Image.
    channels: int
    is_planar: bool = False  # A tensor may have one channel after another.

    def holding(self, pixels: np.ndarray[Any, Any]) -> Any:
        if self.kind is Image.Image:
            return Image.fromarray(pixels.copy())
        if self.kind is np.ndarray:
            return pixels.copy()
        tensor = torch.tensor(pixels).view(*pixels.shape[:2], self.channels).permute(2, 0, 1)
        if self.is_planar:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        return tensor.as_subclass(self.kind)


class Table(NamedTuple):
    items: bytes  # 256 for each channel.
    dtype: torch.dtype
    form: Form  # Of the result, but for its dtype.

    def render(self, source: Any, edits: list[Any], height: int, width: int) -> torch.Tensor:
        kind, channels, is_planar = self.form
        strides = (height * width, width, 1) if is_planar else (1, width * channels, channels)
        out = torch.empty_strided((channels, height, width), strides, dtype=self.dtype)
        native.render_values(source, edits, self.items, out.data_ptr(), height * width, is_planar)
        return out if kind is torch.Tensor else out.as_subclass(kind)


def identity(form: Form) -> Table:
    return Table(bytes(range(256)) * form.channels, torch.uint8, form)


class Tables:
    """Those of one run of steps, whose settings do not change."""

    def __init__(self, steps: Sequence[Callable[[Any], Any]]) -> None:
        self._steps = steps
        self._made: dict[tuple[Form, torch.dtype], Table | None] = {}

    def get(self, form: Form) -> Table | None:
        """None if no table can stand for the steps."""
        key = form, torch.get_default_dtype()
        if key not in self._made:
            try:
                self._made[key] = _tabulate(form, self._steps)
            except (TypeError, ValueError, RuntimeError):  # They will raise it for the real image.
                self._made[key] = None
        return self._made[key]


def _tabulate(form: Form, steps: Sequence[Callable[[Any], Any]]) -> Table | None:
    def convert(pixels: np.ndarray[Any, Any]) -> Any:
        value = form.holding(pixels)
        for step in steps:
            value = step(value)
        return value

    ramp = np.arange(256, dtype=np.uint8).reshape(8, 32)
    result = convert(ramp if form.channels == 1 else np.dstack([ramp] * 3))
    if not isinstance(result, torch.Tensor) or result.shape != (form.channels, 8, 32):
        return None
    if result.element_size() > 8:
        return None
    if result.dtype is torch.uint8 and form.kind is not Image.Image:  # It may be a view.
        return None
    table = Table(
        _bytes_of(result), result.dtype, Form(type(result), form.channels, result.stride(0) != 1)
    )
    pixels = pillow.noise(form.channels, 7, 5)
    return table if are_same(table.render(pixels, [], 7, 5), convert(pixels)) else None


def _bytes_of(tensor: torch.Tensor) -> bytes:
    flat = tensor.as_subclass(torch.Tensor).flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def are_same(ours: Any, theirs: Any) -> bool:
    """Of two PIL images, tensors or v2 samples."""
    (ours, our_spec), (theirs, their_spec) = map(torch_private.tree_flatten, (ours, theirs))
    return our_spec == their_spec and all(map(_are_same_leaves, ours, theirs))


def _are_same_leaves(ours: Any, theirs: Any) -> bool:
    if ours is theirs or type(ours) is not type(theirs):
        return ours is theirs
    if isinstance(ours, Image.Image):
        return bool(ours == theirs)
    return isinstance(ours, torch.Tensor) and all(
        facet(ours) == facet(theirs)
        for facet in (lambda t: (t.dtype, t.shape, t.stride(), vars(t)), _bytes_of)
    )
