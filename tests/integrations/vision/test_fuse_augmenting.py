"""Augmentation policies and warps against the originals, and the checks that guard the kernels."""

import io
import random
from unittest import mock

import numpy as np
import pytest
from PIL import Image, ImageFilter
from timm.data import auto_augment
from torchvision import transforms
from torchvision.transforms import InterpolationMode, v2

from shmloader import fuse
from shmloader._base import native
from shmloader._transforms import assisted
from support.depth import examples
from support.images import assert_same_outcome, noise

BILINEAR, BICUBIC = InterpolationMode.BILINEAR, InterpolationMode.BICUBIC
AFFINE = Image.Transform.AFFINE
PILLOW_FILTERS = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """Past their checks, so that a test sees their results and not Pillow's."""
    for kernel in assisted.KERNELS:
        monkeypatch.setattr(kernel, "checked_calls", 3)
        monkeypatch.setattr(kernel, "differs", False)
    spies = {
        name: mock.Mock(wraps=getattr(native, name)) for name in ("warp_image", "smooth_image")
    }
    with mock.patch.multiple(native, **spies):
        yield mock.Mock(**spies)


@pytest.fixture
def unchecked(kernels):
    for kernel in assisted.KERNELS:
        kernel.checked_calls = 0


def any_image(seed):
    rng = random.Random(seed)
    height, width = (rng.choice([rng.randint(1, 4), 270, *range(5, 40, 7)]) for _ in range(2))
    unit = rng.choice([1, 5, 128])  # Coarse levels make many results nearly whole numbers.
    image = Image.fromarray(noise(height, width, rng.choice([1, 3, 3]), seed) // unit * unit)
    image.info["dpi"] = 72, 72
    return image


def assert_same_on_images(step, count):
    def seeded(transform, seed, states):
        def call(image):
            random.seed(seed)
            np.random.seed(seed)
            try:
                return transform(image)
            finally:
                states.append((random.random(), np.random.random()))

        return call

    fused = fuse(step)
    for seed in range(count):
        states = []
        calls = seeded(fused, seed, states), seeded(step, seed, states)
        assert_same_outcome(*calls, any_image(seed), seed)
        assert states[0] == states[1]


@pytest.mark.parametrize("api", [transforms, v2])
@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide", "AutoAugment"])
@pytest.mark.parametrize("interpolation", [InterpolationMode.NEAREST, BILINEAR, BICUBIC])
def test_policies(api, name, interpolation, kernels):
    step = getattr(api, name)(interpolation=interpolation, fill=90)
    assert_same_on_images(step, 100)
    assert kernels.smooth_image.called
    assert kernels.warp_image.called == (interpolation is not InterpolationMode.NEAREST)


@pytest.mark.parametrize("api", [transforms, v2])
@pytest.mark.parametrize("interpolation", [BILINEAR, BICUBIC])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RandomRotation", {"degrees": 180, "expand": True, "fill": (1, 2, 3)}),
        ("RandomRotation", {"degrees": (90, 90), "center": (3, 4), "fill": 300}),
        ("RandomAffine", {"degrees": 40, "translate": (0.3, 0.3), "scale": (0.3, 3), "shear": 30}),
        ("RandomAffine", {"degrees": 0, "translate": (1, 1), "fill": 17.9}),
    ],
)
def test_warps(api, interpolation, name, settings, kernels):
    assert_same_on_images(getattr(api, name)(interpolation=interpolation, **settings), 20)
    assert kernels.warp_image.called


@pytest.mark.parametrize("config", ["rand-m9-mstd0.5-inc1", "rand-m7-n4-p1-tweights", "originalr"])
@pytest.mark.parametrize("fill", [(124, 116, 104), 128, None, "teal"])
def test_timm(config, fill, kernels):
    is_rand = config.startswith("rand")
    make = auto_augment.rand_augment_transform if is_rand else auto_augment.auto_augment_transform
    assert_same_on_images(make(config, {"img_mean": fill, "translate_const": 9}), 100)
    assert kernels.warp_image.called


def test_kernels_round_as_pillow_does(kernels):
    count = examples(3000)
    for seed in range(count):
        rng, image = random.Random(seed), any_image(seed)
        matrix = [
            rng.choice([same, same, rng.randint(-12, 12) / 10, rng.uniform(-1, 1)])
            for same in (1, 0, rng.randint(-9, 9), 0, 1, rng.randint(-9, 9))
        ]
        size = rng.choice([rng.randint(1, 80), 300]), rng.randint(1, 20)
        warp = size, AFFINE, matrix, rng.choice(PILLOW_FILTERS), 1, 200
        for method, arguments in ("transform", warp), ("filter", [ImageFilter.SMOOTH]):
            ours = assisted.call(lambda each: getattr(each, method)(*arguments), image)  # noqa: B023
            assert ours == getattr(image, method)(*arguments), (seed, method)
    assert kernels.warp_image.call_count == kernels.smooth_image.call_count == count


def test_kernels_pass_their_checks(unchecked):
    assert_same_on_images(auto_augment.rand_augment_transform("rand-n5-p1", {"img_mean": 9}), 40)
    assert {(each.checked_calls, each.differs) for each in assisted.KERNELS} == {(3, False)}


@pytest.mark.parametrize("bad_size", [(23, 20), (31, 30)], ids=["example", "third call"])
def test_a_kernel_that_differs_is_dropped(bad_size, unchecked, kernels, monkeypatch):
    transform = Image.Image.transform

    def patched(image, *arguments, **named):
        result = transform(image, *arguments, **named)
        return result.point(lambda level: level ^ 1) if image.size == bad_size else result

    monkeypatch.setattr(Image.Image, "transform", patched)
    step = v2.RandomRotation(30, BILINEAR)
    fused = fuse(step)
    for width in 29, 30, 31:
        assert_same_outcome(fused, step, Image.fromarray(noise(30, width, 3)))
    kernels.warp_image.reset_mock()
    assert_same_on_images(step, 5)
    assert not kernels.warp_image.called


def test_users_code_gets_a_plain_image():
    seen = []

    def spy(image, *arguments, **named):
        seen.append(type(image))
        return image

    step = auto_augment.rand_augment_transform("rand-n15-p1", {"img_mean": 9})
    fused = fuse(step)
    assert ": fused" in repr(fused)
    for op in step.ops:
        op.aug_fn = spy
    fused(any_image(0))
    assert set(seen) == {Image.Image}
    assert "not timm's" in repr(fuse(step))
    assert "not timm's" in repr(fuse(auto_augment.AutoAugment([[spy]])))


def test_a_fill_for_pil_images_is_found():
    step = v2.RandomRotation(40, BILINEAR, fill={Image.Image: 200, "others": 0})
    assert_same_on_images(step, 5)


def test_a_damaged_file_raises_after_the_draws():
    file = io.BytesIO()
    Image.fromarray(noise(60, 60, 3)).save(file, "JPEG")
    step = transforms.TrivialAugmentWide(interpolation=BILINEAR)

    def opening(transform):
        return lambda _: transform(Image.open(io.BytesIO(file.getvalue()[:1500]))).copy()

    for seed in range(5):
        assert_same_outcome(opening(fuse(step)), opening(step), any_image(0), seed)


@pytest.mark.parametrize(
    "step",
    [transforms.RandomRotation(9), v2.RandomAffine(9), auto_augment.auto_augment_transform("3a")],
)
def test_steps_that_cannot_gain_run_as_they_are(step):
    assert "no bilinear or bicubic warp" in repr(fuse(step))
