"""A PIL image whose slowest methods use our kernels, each of which is checked against Pillow."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from shmloader._base import native

from . import pillow
from .draft import Unfused, is_within_limits

_AFFINE = Image.Transform.AFFINE
_BILINEAR, _BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
_CHECKED_CALLS = 3


def call(step: Callable[[Any], Any], image: Image.Image) -> Any:
    """`step(image)`, for a step that hands its image to nothing but Pillow."""
    if any(kernel.differs for kernel in KERNELS):
        raise Unfused("the installed Pillow gives other results")
    if getattr(image, "tile", None):  # Only the step can tell when, and whether, it is decoded.
        raise Unfused("its input is not decoded yet")
    image.load()
    assisted = image._new(image.im)
    assisted.__class__ = AssistedImage
    result = step(assisted)
    if result is assisted:
        return image
    if type(result) is AssistedImage:
        result.__class__ = Image.Image  # type: ignore[assignment]
    return result


class AssistedImage(Image.Image):
    """It exists only during `call`. What Pillow derives from it is assisted too.

    Brightness and contrast are the exceptions: Pillow derives their results from a blank image.
    """

    def _new(self, im: Any) -> Image.Image:
        image = super()._new(im)
        image.__class__ = AssistedImage
        return image

    def transform(
        self,
        size: Any,
        method: Any,
        data: Any = None,
        resample: Any = Image.Resampling.NEAREST,
        fill: Any = 1,
        fillcolor: Any = None,
    ) -> Image.Image:
        arguments = size, method, data, resample, fill, fillcolor
        if _has_kernels(self) and _is_usual_warp(size, method, data, resample):
            image = _WARPS[resample].run(self, *arguments)
        else:
            image = super().transform(*arguments)
        image.__class__ = AssistedImage
        return image

    def filter(self, filter: Any) -> Image.Image:
        if filter is ImageFilter.SMOOTH and _has_kernels(self):
            return _SMOOTH.run(self, filter)
        return super().filter(filter)

    def point(self, lut: Any, mode: Any = None) -> Image.Image:
        if mode is None and _has_kernels(self) and _is_list_of_bytes(lut):
            return _POINT.run(self, lut)
        return super().point(lut, mode)


def _has_kernels(image: Image.Image) -> bool:
    return image.mode in pillow.CHANNELS and is_within_limits(image.height, image.width)


def _is_list_of_bytes(lut: Any) -> bool:
    try:
        return type(lut) is list and bool(bytes(lut))
    except (TypeError, ValueError):
        return False


def _is_usual_warp(size: Any, method: Any, matrix: Any, resample: Any) -> bool:
    return (
        isinstance(method, int)
        and method == _AFFINE
        and isinstance(resample, int)
        and resample in _WARPS
        and type(size) is tuple
        and list(map(type, size)) == [int, int]
        and is_within_limits(*size)
        and type(matrix) in (list, tuple)
        and len(matrix) == 6
        and all(isinstance(number, (int, float)) and abs(number) < 1e9 for number in matrix)
    )


class Kernel:
    """Replaces a method of Pillow's, unless the two ever differ in this process."""

    def __init__(
        self, method: str, ours: Callable[..., Image.Image], examples: list[tuple[Any, ...]]
    ) -> None:
        self._method, self._ours, self._examples = method, ours, examples
        self.checked_calls = 0
        self.differs = False

    def run(self, image: Image.Image, *arguments: Any) -> Image.Image:
        if self.checked_calls >= _CHECKED_CALLS and not self.differs:
            return self._ours(image, *arguments)
        result = self._theirs(image, arguments)
        if not self.differs:
            if not (self._gives(result, image, arguments) and self._passes_examples()):
                self.differs = True
            self.checked_calls += 1
        return result

    def _passes_examples(self) -> bool:
        return self.checked_calls > 0 or all(
            self._gives(self._theirs(image, arguments), image, arguments)
            for image in _example_images()
            for arguments in self._examples
        )

    def _theirs(self, image: Image.Image, arguments: tuple[Any, ...]) -> Image.Image:
        result: Image.Image = getattr(Image.Image, self._method)(image, *arguments)
        return result

    def _gives(self, wanted: Image.Image, image: Image.Image, arguments: tuple[Any, ...]) -> bool:
        try:
            return _facts(self._ours(image, *arguments)) == _facts(wanted)
        except (AttributeError, TypeError, ValueError):  # Pillow's private parts have changed.
            return False


def _facts(image: Image.Image) -> tuple[Any, ...]:
    return image.mode, image.size, image.info, image.tobytes()


def _example_images() -> Iterator[Image.Image]:
    """Multiples of five, so that many results at tenths of a pixel are nearly whole numbers."""
    levels = (np.arange(20 * 23 * 3) ** 3 % 1009 % 52 * 5).astype(np.uint8).tobytes()
    for mode in pillow.CHANNELS:
        image = Image.frombytes(mode, (23, 20), levels)
        image.info["dpi"] = 72, 72
        yield image


def _warp(
    image: Image.Image, size: Any, _method: Any, matrix: Any, resample: Any, _fill: Any, colour: Any
) -> Image.Image:
    fill = Image.new(image.mode, (1, 1), 0 if colour is None else colour).tobytes()
    width, height = size
    source = pillow.memory_of(image)
    pixels = native.warp_image(source, height, width, matrix, resample == _BICUBIC, fill)
    return _derived(image, size, pixels)


def _smooth(image: Image.Image, _filter: Any) -> Image.Image:
    return _derived(image, image.size, native.smooth_image(pillow.memory_of(image)))


def _point(image: Image.Image, lut: list[int]) -> Image.Image:
    """Pillow's own loop. Its method first rounds each item, which takes nearly as long."""
    return image._new(image.im.point(lut, None))


def _derived(image: Image.Image, size: tuple[int, int], pixels: bytes) -> Image.Image:
    result = image._new(Image.new(image.mode, size, None).im)
    result.frombytes(pixels, "raw", "L" if image.mode == "L" else "RGBX")
    return result


def _warp_examples(resample: int) -> list[tuple[Any, ...]]:
    """Whole pixels, fractions in each axis alone, and in both. Any other rounding shows in them."""
    matrices_and_fills = [
        ((1, 0, 3, 0, 1, -2), None),
        ((1, 0.2, -1.3, 0, 1, 0), 77),
        ((1, 0, 1, -0.4, 1, 2.2), "teal"),
        ((0.8, 0.6, -4.2, -0.6, 0.8, 7.4), 200),
        ((0.2, 0.4, 0.1, 0.6, 0.2, -0.3), 0),
    ]
    return [((25, 21), _AFFINE, matrix, resample, 1, fill) for matrix, fill in matrices_and_fills]


_WARPS: dict[int, Kernel] = {
    resample: Kernel("transform", _warp, _warp_examples(resample))
    for resample in (_BILINEAR, _BICUBIC)
}
_SMOOTH = Kernel("filter", _smooth, [(ImageFilter.SMOOTH,)])
_POINT = Kernel("point", _point, [])
KERNELS = [*_WARPS.values(), _SMOOTH, _POINT]
