"""Keeps a PIL image whole. Pillow's own pickle drops a palette's alpha and a file's tags."""

from __future__ import annotations

import copy
import functools
import io
import sys
from typing import Any, NoReturn

import numpy as np

# Once their one frame is loaded, these formats have no more use for their file.
_FORMATS = ("Jpeg", "Png", "Bmp", "Ppm", "Tiff", "Gif", "WebP")
_CLASSES = {"PIL.Image.Image", *(f"PIL.{name}ImagePlugin.{name}ImageFile" for name in _FORMATS)}
_HANDLES = {"_im", "im", "pyaccess", "fp", "_fp", "map", "_decoder"}


def is_image(value: Any) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and issubclass(type(value), module.Image)


def pillow_version() -> str:
    import PIL

    return PIL.__version__


def is_undecoded_jpeg(value: Any) -> bool:
    """It is stored as its file, because `draft` and `thumbnail` change what is decoded from it."""
    plugin = sys.modules.get("PIL.JpegImagePlugin")
    return plugin is not None and type(value) is plugin.JpegImageFile and bool(value.tile)


def take_apart_undecoded(image: Any) -> tuple[bytes, tuple[Any, ...]]:
    """The file's bytes, and the other arguments of `reopen`."""
    place = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read()
    image.fp.seek(place)
    return data, (pillow_version(), type(image), _attributes_of(image))


def reopen(data: Any, version: str, cls: Any, attributes: dict[str, Any]) -> Any:
    _require_version(version)
    image = cls.__new__(cls)
    vars(image).update(attributes, fp=io.BytesIO(data))
    return image


def take_apart(image: Any) -> tuple[bytes, tuple[Any, ...]]:
    """The pixels, and the other arguments of `StoredImage`."""
    cls = type(image)
    if f"{cls.__module__}.{cls.__qualname__}" not in _CLASSES:
        raise ValueError(f"a {cls.__name__} may need its file")
    if getattr(image, "n_frames", 1) != 1:
        raise ValueError("an image has several frames")
    try:
        image.load()
    except Exception as error:
        # Pillow reports a damaged file only once, and the user's code must get that error.
        image.load = functools.partial(_raise, copy.copy(error))
        raise
    pixels, palette = image.tobytes(), None
    if image.mode in ("P", "PA") and image.palette is not None:
        mode = image.im.getpalettemode()
        palette = image.im.getpalette(mode, mode), mode
    return pixels, (pillow_version(), cls, image.mode, image.size, palette, _attributes_of(image))


def _raise(error: Exception, *_: Any) -> NoReturn:
    raise copy.copy(error)


def _attributes_of(image: Any) -> dict[str, Any]:
    attributes = {name: None if name in _HANDLES else value for name, value in vars(image).items()}
    if getattr(attributes.get("_exif"), "fp", None) is not None:
        attributes["_exif"] = exif = copy.copy(image._exif)
        exif.fp = None
    return attributes


def _require_version(version: str) -> None:
    if version != pillow_version():
        raise ValueError("The attributes of an image differ between versions of Pillow.")


class StoredImage:
    """An image whose pixels are still where the store has them, or in an image that is copied."""

    def __init__(
        self,
        pixels: Any,
        version: str,
        cls: Any,
        mode: str,
        size: tuple[int, int],
        palette: tuple[bytes, str] | None,
        attributes: dict[str, Any],
    ) -> None:
        _require_version(version)
        self._pixels, self._class, self._mode, self._size = pixels, cls, mode, size
        self._palette, self._attributes = palette, attributes
        self._image: Any = None

    @property
    def info(self) -> dict[Any, Any]:
        return self._attributes["info"]  # type: ignore[no-any-return]

    def as_array(self) -> Any:
        """A read-only view, or None if the image is of another kind or has been handed out."""
        if self._mode not in ("RGB", "L") or self._image is not None:
            return None
        width, height = self._size
        shape = (height, width, 3) if self._mode == "RGB" else (height, width)
        return np.ndarray(shape, np.uint8, memoryview(self._pixels).toreadonly())

    def as_image(self) -> Any:
        if self._image is None:
            core = self._pixels.im.copy() if is_image(self._pixels) else self._decode()
            self._image = self._class.__new__(self._class)
            vars(self._image).update(self._attributes)
            self._image.im = core
        return self._image

    def _decode(self) -> Any:
        from PIL import Image

        plain = Image.new(self._mode, self._size, None)
        plain.frombytes(self._pixels)
        if self._palette is not None:
            plain.putpalette(*self._palette)
            plain.load()
        return plain.im


class LeftInStore:
    """Stands for an image in a sample that is being stored. It comes back as a StoredImage."""

    def __init__(self, image: Any) -> None:
        self.image = image


def rebuild(*arguments: Any) -> Any:
    return StoredImage(*arguments).as_image()
