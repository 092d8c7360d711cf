"""Pixels out of PIL images and into them, and the order of Pillow's resize."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
from PIL import Image, ImageFile

from shmloader._base import native

CHANNELS = {"RGB": 3, "L": 1}
_PIXELS = type(Image.new("L", (1, 1)).im)  # The class of the memory behind a loaded image.
# Before 13, the Arrow export does not check that the rows are adjacent.
_LENDS_MEMORY = int(PIL.__version__.partition(".")[0]) >= 13

# Whether the height is resized first, from the old height and width and the new ones.
PassOrder = Callable[[int, int, int, int], bool]


def is_patched() -> bool:
    """Whether a program has replaced a method that we call on examples."""
    methods = (getattr(Image.Image, name) for name in ("resize", "transform", "filter", "point"))
    return any(getattr(method, "__globals__", None) is not vars(Image) for method in methods)


def is_plain(image: Image.Image) -> bool:
    if type(image) is not Image.Image and not _is_steady_file(image):
        return False
    return image.mode in CHANNELS and "transparency" not in image.info


def _is_steady_file(image: Image.Image) -> bool:
    """Whether it is a file of Pillow's whose size and mode are those of its pixels.

    Pillow's common loader decodes into the size and mode of the header. A format with loading code
    of its own may change either, so such a file counts only once it is loaded.
    """
    kind, common = type(image), ImageFile.ImageFile
    if not (isinstance(image, common) and kind.__module__.startswith("PIL.")):
        return False
    loading = "load", "load_prepare", "load_end"
    if all(getattr(kind, name) is getattr(common, name) for name in loading):
        return True
    pixels = vars(image).get("_im", vars(image).get("im"))  # Pillow 11 renamed it.
    if image.tile or not isinstance(pixels, _PIXELS):
        return False
    return bool(pixels.size == image.size and pixels.mode == image.mode)


def memory_of(image: Image.Image) -> tuple[object, int, int, int]:
    """The image as the kernels take it; without a copy, where Pillow allows."""
    width, height = image.size
    channels = CHANNELS[image.mode]
    if _LENDS_MEMORY:
        try:
            return image.__arrow_c_array__()[1], height, width, channels
        except ValueError:  # A large image lies in several blocks.
            pass
    return image.tobytes("raw", "L" if channels == 1 else "RGBX"), height, width, channels


def render(source: Any, edits: list[Any], channels: int, height: int, width: int) -> Image.Image:
    mode, layout = ("L", "L") if channels == 1 else ("RGB", "RGBX")
    pixels = native.render_bytes(source, edits, height, width)
    return Image.frombytes(mode, (width, height), pixels, "raw", layout)


_PASS_ORDERS: list[PassOrder] = [
    lambda height, width, new_height, new_width: (
        height - new_height > max(0, 2 * (width - new_width))
    ),
    lambda height, width, new_height, new_width: height > 100 * width and new_height < height,
    lambda height, width, new_height, new_width: False,
]
# Tall, wide and enlarged, and on both sides of each order's boundaries.
_RESIZES = [
    (60, 40, 20, 20),
    (61, 40, 20, 20),
    (30, 70, 21, 19),
    (30, 12, 29, 25),
    (14, 12, 33, 25),
    (14, 40, 33, 9),
    (400, 4, 50, 7),
    (401, 4, 50, 7),
    (401, 4, 410, 3),
    (4, 401, 7, 50),
]


@functools.cache
def pass_order() -> PassOrder | None:
    """The order with which we resize exactly as the installed Pillow does, if there is one."""
    cases = [(sizes, name) for sizes in _RESIZES for name in ("bilinear", "bicubic")]
    for order in _PASS_ORDERS:
        if all(_resizes_alike(sizes, name, order(*sizes)) for sizes, name in cases):
            return order
    return None


def _resizes_alike(sizes: tuple[int, int, int, int], name: str, is_height_first: bool) -> bool:
    old_height, old_width, height, width = sizes
    pixels = noise(3, old_height, old_width)
    theirs = Image.fromarray(pixels).resize((width, height), Image.Resampling[name.upper()])
    edit = ("resize", height, width, name, "pillow", is_height_first, 0, 0, height, width)
    return render(pixels, [edit], 3, height, width).tobytes() == theirs.tobytes()


@functools.cache
def noise(channels: int, height: int, width: int) -> np.ndarray[Any, Any]:
    """Its callers share it, and do not write to it."""
    shape = (height, width) if channels == 1 else (height, width, channels)
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
