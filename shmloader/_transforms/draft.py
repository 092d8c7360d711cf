"""An image with what is still to be done to it. No pixel is touched before `finish`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from . import pillow, tables
from .tables import Form

_LONGEST_SIDE = 65535
_PIL_FORMS = {channels: Form(Image.Image, channels) for channels in (1, 3)}


class Unfused(Exception):
    """Why a step must run as it is. Raised before it draws or records anything."""


def is_within_limits(height: int, width: int) -> bool:
    """Past its own limit Pillow warns or raises, which is left to it."""
    most = Image.MAX_IMAGE_PIXELS
    return (
        0 < height <= _LONGEST_SIDE
        and 0 < width <= _LONGEST_SIDE
        and (most is None or height * width <= most)
    )


def draft_of(value: Any) -> Draft | None:
    """None for anything but one 8-bit image with one channel or three."""
    if isinstance(value, Image.Image):
        width, height = value.size
        if pillow.is_plain(value) and is_within_limits(height, width):
            return Draft(value, _PIL_FORMS[pillow.CHANNELS[value.mode]], height, width)
    elif type(value) is np.ndarray:
        if value.flags.c_contiguous:
            return draft_of_pixels(value, np.ndarray)
    elif type(value) is torch.Tensor or type(value) is tv_tensors.Image:
        return _draft_of_tensor(value)
    return None


def draft_of_pixels(pixels: np.ndarray[Any, Any], kind: type = Image.Image) -> Draft | None:
    shape = pixels.shape
    if pixels.dtype != np.uint8 or len(shape) < 2 or shape[2:] not in ((), (3,)):
        return None
    if not is_within_limits(shape[0], shape[1]):
        return None
    return Draft(pixels, Form(kind, 1 if len(shape) == 2 else 3), shape[0], shape[1])


def _draft_of_tensor(value: torch.Tensor) -> Draft | None:
    if value.dtype is not torch.uint8:
        return None
    tensor = _bare(value)
    if not tensor.is_cpu or tensor.is_nested or tensor.layout is not torch.strided:
        return None
    if tensor.ndim != 3:
        return None
    channels, height, width = tensor.shape
    if channels not in (1, 3) or min(height, width) < 2 or not is_within_limits(height, width):
        return None
    is_planar = tensor.stride() == (height * width, width, 1)
    if not is_planar and tensor.stride() != (1, width * channels, channels):
        return None
    return Draft(value, Form(type(value), channels, is_planar), height, width)


def _bare(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)


@functools.lru_cache(256)
def _blank(channels: int, height: int, width: int) -> torch.Tensor:
    return torch.empty((channels, height, width), dtype=torch.uint8, device="meta")


class Draft:
    """Edits come first, then conversions. `form`, `height` and `width` are those between them.

    For a tensor it also follows what torch would do to the strides.
    """

    def __init__(self, source: Any, form: Form, height: int, width: int) -> None:
        self._source = source
        self.form, self.height, self.width = form, height, width
        self.is_tensor = form.kind is not Image.Image and form.kind is not np.ndarray
        self._edits: list[tuple[Any, ...]] = []
        self._conversions: list[Callable[[Any], Any]] = []
        self._settings: tuple[Hashable, ...] = ()
        self._keeps_info = True
        # Crops of a tensor are views. These follow the last edit that makes a tensor of this size.
        self._views: list[tuple[Any, ...]] = []
        self._whole = height, width
        self._becomes: Form | None = None  # The tensor that the conversions only move it into.

    @property
    def is_untouched(self) -> bool:
        return not self._edits and not self._conversions

    def blank(self) -> torch.Tensor:
        """An image of this size without pixels, for torchvision to draw parameters for."""
        return _blank(self.form.channels, self.height, self.width)

    def prepare_to_edit(self) -> None:
        is_regular = self.form.channels > 1 and self.height > 1 and self.width > 1
        if self._becomes is not None and is_regular:
            self.form, self._becomes = self._becomes, None
            self._conversions, self._settings = [], ()
            if not self.is_tensor:
                self.is_tensor, self._views, self._whole = True, [], (self.height, self.width)
        if self._conversions or self.form.kind is np.ndarray:
            raise Unfused("its input is no 8-bit image")
        if self.is_tensor and not is_regular:
            raise Unfused("torch gives a dimension of size one no regular stride")

    def require_size(self, height: int, width: int) -> None:
        if not is_within_limits(height, width) or (self.is_tensor and min(height, width) < 2):
            raise Unfused("its result is too small or too large")

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._load()
        edit = ("crop", top, left, height, width)
        self.height, self.width = height, width
        if self.is_tensor:
            self._views.append(edit)
        self._edits.append(edit)

    def flip(self, edit: str) -> None:
        self._remake((edit,), self.height, self.width)

    def pad(self, sides: tuple[int, ...], border: str, fill: tuple[int, ...]) -> None:
        left, top, right, bottom = sides
        height, width = top + self.height + bottom, left + self.width + right
        self._remake(("pad", *sides, border, fill), height, width)
        self._keeps_info = False
        if self.is_tensor:
            self.form = self.form._replace(is_planar=True)

    def resize(self, height: int, width: int, name: str, order: pillow.PassOrder | None) -> None:
        """With no `order`, as torch does."""
        if (height, width) == (self.height, self.width):
            return
        if order is None:
            manner = "torch", False
            if self.width != self._whole[1] and self.height > 1:  # Its rows have gaps.
                self.form = self.form._replace(is_planar=True)
        else:
            manner = "pillow", order(self.height, self.width, height, width)
        self._remake(("resize", height, width, name, *manner, 0, 0, height, width), height, width)

    def recolour(self, edit: str, amount: float) -> None:
        if edit == "hue" and self.form.channels == 1:
            return
        self._remake((edit, amount), self.height, self.width)
        if edit != "saturation":
            self._keeps_info = False

    def convert(self, step: Callable[[Any], Any], settings: Hashable, into: type | None) -> None:
        """`into` is the class of tensor, if the step does no more than move an image into one."""
        self._load()
        self._becomes = None
        if into is not None and not self._conversions:
            if self.form.kind is Image.Image:
                self._becomes = Form(into, self.form.channels)
            elif into is tv_tensors.Image:
                is_planar = self.form.is_planar or not self.is_tensor
                self._becomes = Form(into, self.form.channels, is_planar)
        self._conversions.append(step)
        self._settings += (settings,)

    def finish(self) -> Any:
        if self._conversions and self.height > 1 and self.width > 1:
            table = tables.table_for(self.form, self._conversions, self._settings)
            if table is not None:
                return table.render(*self._job(self._edits), self.height, self.width)
        value = self._as_tensor() if self.is_tensor else self._as_image()
        for step in self._conversions:
            value = step(value)
        return value

    def _load(self) -> None:
        """A damaged file raises where it would have: after the first step's draws."""
        if isinstance(self._source, Image.Image) and self.is_untouched:
            self._source.load()

    def _remake(self, edit: tuple[Any, ...], height: int, width: int) -> None:
        self._load()
        self._edits.append(edit)
        self._whole = self.height, self.width = height, width
        self._views = []

    def _job(self, edits: list[tuple[Any, ...]]) -> tuple[Any, list[tuple[Any, ...]]]:
        source = self._source
        if isinstance(source, Image.Image):
            source = pillow.memory_of(source)
        elif type(source) is not np.ndarray:
            source = _bare(source)
        return source, _without_waste(edits) if len(edits) > 1 else edits

    def _as_image(self) -> Any:
        is_image = isinstance(self._source, Image.Image)
        if not self._edits and (is_image or self.form.kind is np.ndarray):
            return self._source
        image = pillow.render(*self._job(self._edits), self.form.channels, self.height, self.width)
        if is_image and self._keeps_info:
            image.info = self._source.info.copy()
        return image

    def _as_tensor(self) -> torch.Tensor:
        edits = self._edits[: len(self._edits) - len(self._views)]
        tensor: torch.Tensor
        if edits or not isinstance(self._source, torch.Tensor):
            table = tables.identity(self.form._replace(kind=torch.Tensor))
            tensor = table.render(*self._job(edits), *self._whole)
        else:
            tensor = self._source
        for _, top, left, height, width in self._views:
            tensor = _bare(tensor)[:, top : top + height, left : left + width]
        return tensor if type(tensor) is self.form.kind else tensor.as_subclass(self.form.kind)


def _without_waste(edits: list[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """A resize computes only what the crops after it keep."""
    merged: list[tuple[Any, ...]] = []
    for edit in edits:
        if edit[0] == "crop" and merged and merged[-1][0] == "resize":
            *resize, top, left, _, _ = merged[-1]
            merged[-1] = (*resize, top + edit[1], left + edit[2], *edit[3:])
        else:
            merged.append(edit)
    return merged
