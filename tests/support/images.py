"""Strict comparison of a fused transform with the original."""

import contextlib
from unittest import mock

import numpy as np
import torch
from PIL import Image

from shmloader._base import native
from shmloader._datasets import entries, images
from support.compare import assert_same


def noise(height, width, channels, seed=0):
    shape = (height, width, 3) if channels == 3 else (height, width)
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def stored(image):
    """The image as a cache's hit has it."""
    return entries.Packed(images.LeftInStore(image), is_for_this_job=True).copy()


@contextlib.contextmanager
def counting_passes():
    """Yields a list that gets the names of each native pass's edits."""
    passes = []

    def counting(render):
        def counted(source, edits, *rest):
            passes.append([edit[0] for edit in edits])
            return render(source, edits, *rest)

        return counted

    names = ("render_values", "render_bytes")
    with mock.patch.multiple(native, **{name: counting(getattr(native, name)) for name in names}):
        yield passes


def _shares_memory(result, image):
    if not isinstance(result, torch.Tensor) or isinstance(image, Image.Image):
        return result is image
    memory = image.untyped_storage().data_ptr() if torch.is_tensor(image) else image.ctypes.data
    return result.untyped_storage().data_ptr() == memory


def _outcome(transform, image, seed, aliasing):
    if isinstance(image, torch.Tensor) and image.is_floating_point():
        image = image.clone()  # Normalize may work in place.
    torch.default_generator.manual_seed(seed)
    try:
        result = transform(image)
    except Exception as error:
        facts = {"raised": (type(error), str(error))}
    else:
        facts = {"type": type(result), "aliases": aliasing and _shares_memory(result, image)}
        if isinstance(result, Image.Image):
            facts |= {"size": result.size, "mode": result.mode, "info": result.info}
            facts |= {"pixels": np.asarray(result)}
        else:
            facts |= {"values": result}
        if isinstance(result, torch.Tensor):
            facts |= {"strides": result.stride(), "offset": result.storage_offset()}
    return facts | {"generator": torch.get_rng_state()}


def assert_same_outcome(fused, original, image, seed=0, aliasing=True):
    """The same bits, layout and aliasing or the same error, and the same draws."""
    got, want = (_outcome(each, image, seed, aliasing) for each in (fused, original))
    try:
        assert_same(got, want, "outcome")
    except AssertionError as error:
        shape = image.size if isinstance(image, Image.Image) else image.shape
        errors = got.get("raised"), want.get("raised")
        raise AssertionError(f"{error}\nseed {seed}, {shape}, {errors}\n{original}") from None
