"""Pixels out of PIL images and into them, and the order of Pillow's resize."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import PIL
from PIL import Image

from shmloader._base import native

CHANNELS = {"RGB": 3, "L": 1}
# Loading one of these changes neither its size nor its mode.
_STEADY_FORMATS = {"JPEG", "MPO", "PNG", "WEBP", "BMP", "PPM", "TIFF", "JPEG2000", "AVIF"}
# Before 13, the Arrow export does not check that the rows are adjacent.
_LENDS_MEMORY = int(PIL.__version__.partition(".")[0]) >= 13

# Whether the height is resized first, from the old height and width and the new ones.
PassOrder = Callable[[int, int, int, int], bool]


def is_plain(image: Image.Image) -> bool:
    kind = type(image)
    return (
        (kind is Image.Image or (kind.__module__[:4] == "PIL." and image.format in _STEADY_FORMATS))
        and image.mode in CHANNELS
        and "transparency" not in image.info
    )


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


def noise(channels: int, height: int, width: int) -> np.ndarray[Any, Any]:
    shape = (height, width) if channels == 1 else (height, width, channels)
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
