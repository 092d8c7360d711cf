"""An image with what is still to be done to it. No pixel is touched before `finish`."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors

from shmloader._base import native

from . import pillow, tables
from .samples import Sample
from .stored import StoredImage
from .tables import Form

Edit = tuple[Any, ...]  # As `native.render_values` takes it.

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
            return _draft_of_pixels(value, np.ndarray)
    elif type(value) is torch.Tensor or type(value) is tv_tensors.Image:
        return _draft_of_tensor(value)
    return None


def draft_of_sample(value: Any) -> Draft | None:
    sample = Sample.of(value)
    draft = draft_of(sample.image) if sample else None
    if draft is not None:
        draft.sample = sample
    return draft


def draft_of_stored(image: StoredImage) -> Draft | None:
    pixels = None if "transparency" in image.info else image.as_array()
    draft = None if pixels is None else _draft_of_pixels(pixels, Image.Image)
    if draft is not None:
        draft.stored = image
    return draft


def _draft_of_pixels(pixels: np.ndarray[Any, Any], kind: type) -> Draft | None:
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
    """`form`, `height` and `width` are those of the image after the edits so far.

    For a tensor it also follows what torch would do to the strides.
    """

    def __init__(self, source: Any, form: Form, height: int, width: int) -> None:
        self._source = source
        self.stored: StoredImage | None = None  # The image whose pixels `source` is.
        self.sample: Sample | None = None  # What goes with the image.
        self.form, self.height, self.width = form, height, width
        self.is_pil = form.kind is Image.Image
        self._edits: list[Edit] = []
        self._keeps_info = True
        # A tensor's crops are views. So many edits made the tensor that they view, of this size.
        self._base = 0, height, width

    @property
    def is_regular(self) -> bool:
        """Whether it is a tensor with no dimension of size one, whose stride could be anything."""
        kind, channels, _ = self.form
        return issubclass(kind, torch.Tensor) and min(channels, self.height, self.width) > 1

    @property
    def is_edited(self) -> bool:
        return bool(self._edits) or (self.form.kind is not type(self._source) and not self.is_pil)

    def copy(self) -> Draft:
        twin = copy.copy(self)
        twin._edits = self._edits.copy()
        return twin

    def blank(self) -> torch.Tensor:
        """An image of this size without pixels, for torchvision to draw parameters for."""
        return _blank(self.form.channels, self.height, self.width)

    def draw(self, step: Any) -> Any:
        """A v2 step's parameters for this image. The rest of the sample is transformed now."""
        if self.sample:
            return self.sample.draw(step, self.blank())
        return step.make_params([self.blank()]) if hasattr(step, "make_params") else None

    def require_size(self, height: int, width: int) -> None:
        if not is_within_limits(height, width) or (not self.is_pil and min(height, width) == 1):
            raise Unfused("its result is too small or too large")

    def crop(self, top: int, left: int, height: int, width: int) -> None:
        self._add(("crop", top, left, height, width))
        self.height, self.width = height, width

    def flip(self, edit: str) -> None:
        self._remake((edit,), self.height, self.width)

    def pad(self, sides: tuple[int, ...], border: str, fill: tuple[int, ...]) -> None:
        left, top, right, bottom = sides
        edit = ("pad", left, top, right, bottom, border, fill)
        self._remake(edit, top + self.height + bottom, left + self.width + right)
        self._keeps_info = False
        if not self.is_pil:
            self.form = self.form._replace(is_planar=True)

    def resize(self, height: int, width: int, name: str, order: pillow.PassOrder | None) -> None:
        """With no `order`, as torch does."""
        if (height, width) == (self.height, self.width):
            return
        if order is None:
            manner = "torch", False
            if self.width != self._base[2] and self.height > 1:  # There are gaps between its rows.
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

    def retouch(self, edit: Edit, *, keeps_info: bool = True, makes_planar: bool = False) -> None:
        """Any other edit that leaves each pixel in its place."""
        self._remake(edit, self.height, self.width)
        self._keeps_info &= keeps_info
        if makes_planar and not self.is_pil:
            self.form = self.form._replace(is_planar=True)

    def preview(self, edit: Edit) -> np.ndarray[Any, Any]:
        """A colour tensor's pixels, channels last, as `edit` would leave them.

        The edits so far are made now, and not again. The result will no longer view the source.
        """

        def render(edits: list[Edit]) -> np.ndarray[Any, Any]:
            pixels = native.render_bytes(self._memory(), edits, self.height, self.width)
            return np.frombuffer(pixels, np.uint8).reshape(self.height, self.width, 4)[..., :3]

        self.restart_from(render(_without_waste(self._edits)))
        return render([edit])

    def restart_from(self, pixels: torch.Tensor | np.ndarray[Any, Any]) -> None:
        """They replace a tensor's source and its edits. The form and the size stay."""
        self._source, self._edits, self._base = pixels, [], (0, self.height, self.width)

    def form_in(self, kind: type) -> Form:
        old_kind, channels, is_planar = self.form
        if min(channels, self.height, self.width) == 1 or (
            kind is torch.Tensor and not self.is_pil
        ):
            raise Unfused("no kernel for this input")
        return Form(kind, channels, is_planar or old_kind is np.ndarray)

    def move_into(self, kind: type) -> None:
        """As PILToTensor does for Tensor, and ToImage for torchvision's Image."""
        form = self.form_in(kind)
        if not issubclass(self.form.kind, torch.Tensor):
            self._load()
            self._base = len(self._edits), self.height, self.width
        self.form, self.is_pil = form, False

    def look_up(self, table: tables.Table) -> torch.Tensor:
        return table.render(self._memory(), _without_waste(self._edits), self.height, self.width)

    def finish(self) -> Any:
        """What the steps so far would have returned."""
        return self.sample.around(self.image()) if self.sample else self.image()

    def image(self) -> Any:
        if issubclass(self.form.kind, torch.Tensor):
            return self._as_tensor()
        if not self._edits:
            return self.stored.as_image() if self.stored else self._source
        edits = _without_waste(self._edits)
        image = pillow.render(self._memory(), edits, self.form.channels, self.height, self.width)
        if self._keeps_info:
            image.info = (self.stored or self._source).info.copy()
        return image

    def _load(self) -> None:
        """A damaged file raises where it would have: after the first step's draws."""
        if not self._edits and isinstance(self._source, Image.Image):
            self._source.load()

    def _add(self, edit: Edit) -> None:
        self._load()
        self._edits.append(edit)

    def _remake(self, edit: Edit, height: int, width: int) -> None:
        self._add(edit)
        self.height, self.width = height, width
        self._base = len(self._edits), height, width

    def _memory(self) -> Any:
        source = self._source
        if isinstance(source, Image.Image):
            return pillow.memory_of(source)
        return source if type(source) is np.ndarray else _bare(source)

    def _as_tensor(self) -> torch.Tensor:
        count, height, width = self._base
        tensor: torch.Tensor
        if count or not isinstance(self._source, torch.Tensor):
            table = tables.identity(self.form._replace(kind=torch.Tensor))
            edits = _without_waste(self._edits[:count])
            tensor = table.render(self._memory(), edits, height, width)
        else:
            tensor = self._source
        for _, top, left, height, width in self._edits[count:]:
            tensor = _bare(tensor)[:, top : top + height, left : left + width]
        return tensor if type(tensor) is self.form.kind else tensor.as_subclass(self.form.kind)


def _without_waste(edits: list[Edit]) -> list[Edit]:
    """A resize computes only what the crops after it keep."""
    merged: list[Edit] = []
    for edit in edits:
        if edit[0] == "crop" and merged and merged[-1][0] == "resize":
            *resize, top, left, _, _ = merged[-1]
            merged[-1] = (*resize, top + edit[1], left + edit[2], *edit[3:])
        else:
            merged.append(edit)
    return merged
